"""The baseline: a bridge's weights run the plain way, on padded rows with stock attention, logits and `generate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from hf_lmtools.models.xbridge.generation_xbridge import Prompt
from hf_lmtools.models.xbridge.modeling_xbridge import transport_cost
from hf_lmtools.models.xbridge.translators import with_cross_attention
from hf_lmtools.runtime.attention import attention_for_any_shape


@contextmanager
def stock_attention(model: Any) -> Iterator[None]:
    own = {backbone: backbone.config._attn_implementation for _, backbone in model.named_backbones()}
    for backbone in own:
        backbone.set_attn_implementation("sdpa")
    with attention_for_any_shape():
        yield
    for backbone, name in own.items():
        backbone.set_attn_implementation(name)


def loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    trains, labels = model.config.trains, batch["labels"]
    is_answer, answer, total = labels != -100, labels.clamp(min=0), torch.zeros((), device=labels.device)
    with torch.set_grad_enabled(trains("encoder")):
        ids, mask = (
            torch.cat([batch["prompt_ids"], answer], 1),
            torch.cat([batch["prompt_attention_mask"], is_answer], 1),
        )
        types = F.pad(batch["prompt_token_types"], (0, answer.shape[1]))
        embeds = model.embed(Prompt(ids, mask, types, batch["input_ids"], batch["attention_mask"], None)).embeds
        inputs = {"inputs_embeds": embeds, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        output = model.llm(**inputs, output_hidden_states=True, use_cache=False)
    predicting = slice(-labels.shape[1] - 1, -1)
    if trains("encoder"):
        total = total + F.cross_entropy(output.logits[:, predicting].flatten(0, 1).float(), labels.flatten())
    if trains("decoder"):
        with model.autocast():
            memory = model.map_states(output.hidden_states[-2][:, predicting], answer)
            inputs = {"encoder_outputs": (memory,), "attention_mask": is_answer, "labels": batch["target_ids"]}
            total = (
                total + with_cross_attention(model.translator, model.cross_attention)(**inputs, use_cache=False).loss
            )
        english_mask = batch["english_attention_mask"]
        english = model.encode(batch["english_ids"], english_mask)
        total = total + 6 * transport_cost(english, english_mask.bool(), memory, is_answer).mean()
    return total


@torch.no_grad()
def generate(model: Any, batch: dict[str, torch.Tensor], max_new_tokens: int, decoder: dict[str, Any]) -> torch.Tensor:
    embeds = model.embed(Prompt.pop_from(dict(batch))).embeds
    options = {"max_new_tokens": max_new_tokens, "output_hidden_states": True, "return_dict_in_generate": True}
    if "end_ids" in batch:
        options |= dict.fromkeys(("eos_token_id", "pad_token_id"), int(batch["end_ids"][0]))
    english = model.llm.generate(inputs_embeds=embeds, attention_mask=batch["prompt_attention_mask"], **options)
    is_end = (english.sequences == options.get("eos_token_id", -1)).long()
    with model.autocast():
        states = torch.stack([layers[-2][:, -1] for layers in english.hidden_states], dim=1)
        memory = model.map_states(states, english.sequences)
        starts = F.pad(batch["tgt_lang_ids"], (1, 0), value=model.translator.config.eos_token_id).unbind(1)
        write = partial(
            with_cross_attention(model.translator, model.cross_attention).generate,
            attention_mask=is_end.cumsum(1) == is_end,
            **decoder,
        )
        rows = [row for ids in starts for row in write(encoder_outputs=BaseModelOutput(memory), decoder_input_ids=ids)]
    return pad_sequence(rows, batch_first=True, padding_value=model.translator.config.pad_token_id)
