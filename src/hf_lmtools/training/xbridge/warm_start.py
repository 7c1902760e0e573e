"""Initialises each mapping by regression, whose steps cost about a hundredth of a step through the LLM."""

from collections.abc import Callable, Sequence

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange
from transformers import get_linear_schedule_with_warmup

from ...data.collator import pick_target
from ...data.corpus import Corpus, Row
from ...models.common.loading import autocast_to
from ...models.common.padding import pad_ids
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...models.xbridge.translators import Translator
from ...text.languages import ENGLISH
from .alignment import NO_TOKEN, SENTENCES_PER_BATCH, align_corpus, pool_onto_llm_tokens, token_counts
from .kept_states import STATE_BUFFER_GIB

TOKENS_PER_STEP = {"encoder": 1024, "decoder": 512}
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
    """Fits the encoder mapping to turn each source token into the LLM's embedding of the aligned English token.

    The LLM then reads a word-for-word translation from the first training step. Its layers do not run here.

    Args:
        model: the bridge, which is changed in place.
        processor: the bridge's processor.
        corpus: the parallel text to align and fit on.
        steps: the number of regression steps.
        seed: the seed for sampling sentences and tokens.
        max_gib: the memory budget for the encoder's hidden states. If the corpus needs more, a sample of it is used.
    """
    encoder = model.translator if model.encoder is None else model.encoder
    max_tokens = max_gib * 2**30 / (encoder.config.hidden_size * encoder.dtype.itemsize)
    if (tokens := token_counts(processor, corpus).sum(0)).sum() > max_tokens:
        order = torch.randperm(len(corpus), generator=torch.Generator().manual_seed(seed))
        corpus = corpus.select(order[: max(1, int((tokens[order].cumsum(0) <= max_tokens).sum()))].tolist())
    states, alignments = align_corpus(model, processor, corpus)
    token_ids = torch.cat([alignment.llm_ids for alignment in alignments.values()])
    embedding, mapping = model.llm.get_input_embeddings(), model.encoder_mapping

    def loss(indices: Tensor) -> Tensor:
        ids = token_ids[indices]
        targets = embedding(ids.clamp(min=0)).detach().float() * (ids != NO_TOKEN)[:, None] / mapping.scale
        with autocast_to(model.llm.dtype, states.device):
            return F.mse_loss(mapping.block(states[indices]).float(), targets)

    _regress("encoder", mapping.block, mapping.block.up.out_features, loss, len(states), steps, seed)
    model.note_training(encoder_side=True)


def warm_start_decoder(
    model: Bridge, processor: XBridgeProcessor, rows: Sequence[Row], llm_states: Tensor, steps: int, seed: int = 0
) -> None:
    """Fits the decoder mapping to reproduce the translator's own encoder states for the English answer.

    The decoder can already write all its languages from those states, so languages outside the training data benefit
    too. `llm_states` holds the LLM's hidden states for the answers of `rows`, concatenated.
    """
    vocabulary, answer_ids, filled = processor.translator_vocabulary, [], 0
    all_targets = llm_states.new_empty(len(llm_states), model.translator.config.d_model, dtype=model.translator.dtype)
    translator = Translator(model.translator, model.executor)
    # T5's states depend on the target language, and their mean serves all languages far better than any one does.
    languages = list(dict.fromkeys(pick_target(row["tgt_lang"], 0) for row in rows))
    languages = languages[: 1 if translator.family.marker_is_forced else MAX_AVERAGED_LANGUAGES]
    for start in range(0, len(rows), SENTENCES_PER_BATCH):
        english = [row["english"].strip() for row in rows[start : start + SENTENCES_PER_BATCH]]
        sources = vocabulary.sources(english, [ENGLISH] * len(english))
        ids, mask = send_to_device(pad_ids(sources, vocabulary.pad_id), model.device)
        markers = send_to_device([vocabulary.padded_markers([tag] * len(english)) for tag in languages], model.device)
        states = torch.stack([translator.encoder_memory(ids, mask, *marker) for marker in markers]).mean(0)
        pooled = F.pad(pool_onto_llm_tokens(english, states, vocabulary, processor.llm_vocabulary), (0, 0, 0, 1))
        answers = [[*answer, processor.end_id] for answer in processor.llm_vocabulary.encode(english)]
        llm_ids, llm_mask = send_to_device(pad_ids(answers, 0), model.device)
        batch = torch.arange(len(english), device=model.device)
        pooled[batch, llm_mask.sum(1) - 1] = states[batch, mask.sum(1) - 1].float()  # This aligns the two end tokens.
        answer_ids.append(llm_ids[llm_mask.bool()])
        all_targets[filled : filled + len(answer_ids[-1])] = pooled[llm_mask.bool()]
        filled += len(answer_ids[-1])
    all_ids = torch.cat(answer_ids)

    def loss(indices: Tensor) -> Tensor:
        with model.autocast():
            mapped = model.map_states(llm_states[indices], all_ids[indices])
            return F.mse_loss(mapped.float(), all_targets[indices].float())

    width = model.decoder_mapping.first.up.out_features
    _regress("decoder", model.decoder_mapping, width, loss, len(all_ids), steps, seed)
    model.note_training(encoder_side=False)


def _regress(
    side: str, module: nn.Module, width: int, loss: Callable[[Tensor], Tensor], num_tokens: int, steps: int, seed: int
) -> None:
    """Minimises `loss` over the module's weights with Adam, on random batches of token indices."""
    was_trained = next(module.parameters()).requires_grad
    parameters = list(module.requires_grad_().parameters())
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE_TIMES_WIDTH / width, betas=(0.9, 0.98), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, min(WARMUP_STEPS, steps // 2), steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in trange(steps, desc=f"Warm-starting the {side} mapping"):
        indices = torch.randint(num_tokens, (TOKENS_PER_STEP[side],), generator=generator)
        loss(indices.to(parameters[0].device)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    module.requires_grad_(was_trained)
