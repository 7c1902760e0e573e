"""Fits each mapping by regression before the real losses are used. A step costs a hundredth of one through the LLM."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange
from transformers import get_linear_schedule_with_warmup

from ...data.collator import pick
from ...data.corpus import Corpus, Row
from ...models.common.loading import autocast_to
from ...models.common.padding import pad_ids
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...models.xbridge.translators import Translator
from ...text.languages import ENGLISH
from .alignment import NO_TOKEN, SENTENCES_PER_BATCH, gloss, on_device, pool_onto_llm_tokens, token_counts
from .kept_states import STATE_BUFFER_GIB

ENCODER_TOKENS_PER_STEP = 1024
DECODER_TOKENS_PER_STEP = 512
LEARNING_RATE_TIMES_WIDTH = 4.0
WARMUP_STEPS = 20
MAX_AVERAGED_LANGUAGES = 8


def warm_start_encoder(
    model: Bridge,
    processor: XBridgeProcessor,
    corpus: Corpus,
    steps: int = 2000,
    seed: int = 0,
    max_gib: float = STATE_BUFFER_GIB,
) -> None:
    """Teaches the encoder mapping to turn each source token into the LLM's embedding of its English counterpart.

    The LLM then reads a word-for-word gloss from the first step. The encoder's states for `corpus` are held in memory,
    so only a sample of it is used if they would take more than `max_gib`.
    """
    reader = model.translator if model.encoder is None else model.encoder
    most_tokens = max_gib * 2**30 / (reader.config.hidden_size * reader.dtype.itemsize)
    if (tokens := token_counts(processor, corpus).sum(0)).sum() > most_tokens:
        order = torch.randperm(len(corpus), generator=torch.Generator().manual_seed(seed))
        corpus = corpus.select(order[: max(1, int((tokens[order].cumsum(0) <= most_tokens).sum()))].tolist())
    states, sides = gloss(model, processor, corpus)
    token_ids = torch.cat([side.llm_ids for side in sides.values()])
    embedding, mapping = model.llm.get_input_embeddings(), model.encoder_mapping

    def loss(picks: Tensor) -> Tensor:
        ids = token_ids[picks]
        wanted = embedding(ids.clamp(min=0)).detach().float() * (ids != NO_TOKEN)[:, None] / mapping.scale
        with autocast_to(model.llm.dtype, states.device):
            return F.mse_loss(mapping.block(states[picks]).float(), wanted)

    width = mapping.block.up.out_features
    _regress(mapping.block, width, loss, len(states), ENCODER_TOKENS_PER_STEP, steps, seed, "encoder")
    model.note_training(encoder_side=True)


def warm_start_decoder(
    model: Bridge, processor: XBridgeProcessor, rows: Sequence[Row], llm_states: Tensor, steps: int, seed: int = 0
) -> None:
    """Teaches the decoder mapping to give the translator's own states for the English answer.

    The decoder already writes all its languages from those, so languages that were never trained gain as much.
    """
    vocabulary, answer_ids, filled = processor.translator_vocabulary, [], 0
    all_targets = llm_states.new_empty(len(llm_states), model.translator.config.d_model, dtype=model.translator.dtype)
    translator = Translator(model.translator, model.executor)
    # T5's states depend on the target language, and their mean serves all languages far better than any one does.
    languages = list(dict.fromkeys(pick(row["tgt_lang"], 0) for row in rows))
    languages = languages[: 1 if translator.family.marker_is_forced else MAX_AVERAGED_LANGUAGES]
    for start in range(0, len(rows), SENTENCES_PER_BATCH):
        english = [row["english"].strip() for row in rows[start : start + SENTENCES_PER_BATCH]]
        ids, mask = on_device(model, pad_ids(vocabulary.sources(english, [ENGLISH] * len(english)), vocabulary.pad_id))
        markers = (on_device(model, vocabulary.padded_markers([language] * len(english))) for language in languages)
        states = torch.stack([translator.own_memory(ids, mask, *marker) for marker in markers]).mean(0)
        pooled = F.pad(pool_onto_llm_tokens(english, states, vocabulary, processor.llm_vocabulary), (0, 0, 0, 1))
        answers = [[*answer, processor.end_id] for answer in processor.llm_vocabulary.encode(english)]
        llm_ids, llm_mask = on_device(model, pad_ids(answers, 0))
        batch = torch.arange(len(english), device=model.device)
        pooled[batch, llm_mask.sum(1) - 1] = states[batch, mask.sum(1) - 1].float()  # one end token for the other
        answer_ids.append(llm_ids[llm_mask.bool()])
        all_targets[filled : filled + len(answer_ids[-1])] = pooled[llm_mask.bool()]
        filled += len(answer_ids[-1])
    all_ids = torch.cat(answer_ids)

    def loss(picks: Tensor) -> Tensor:
        with model.autocast():
            return F.mse_loss(model.map_states(llm_states[picks], all_ids[picks]).float(), all_targets[picks].float())

    width = model.decoder_mapping.first.up.out_features
    _regress(model.decoder_mapping, width, loss, len(all_ids), DECODER_TOKENS_PER_STEP, steps, seed, "decoder")
    model.note_training(encoder_side=False)


def _regress(
    module: nn.Module,
    width: int,
    loss: Callable[[Tensor], Tensor],
    num_tokens: int,
    tokens_per_step: int,
    steps: int,
    seed: int,
    side: str,
) -> None:
    was_trained = next(module.parameters()).requires_grad
    parameters = list(module.requires_grad_().parameters())
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE_TIMES_WIDTH / width, betas=(0.9, 0.98), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, min(WARMUP_STEPS, steps // 2), steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in trange(steps, desc=f"Warm-starting the {side} mapping"):
        loss(torch.randint(num_tokens, (tokens_per_step,), generator=generator).to(parameters[0].device)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    module.requires_grad_(was_trained)
