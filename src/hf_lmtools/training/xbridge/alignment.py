"""Aligns each token of a source sentence with the English token that means the same."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from ...data.corpus import Corpus
from ...models.common.padding import length_mask, pad_ids
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...models.xbridge.vocabularies import EncoderVocabulary, Vocabulary
from ...runtime.batching import batches_by_length
from ...text.languages import ENGLISH

MAX_LINKS = 32  # Without a limit per token, memory would grow with the square of the sentence length.
TEMPERATURE = 0.1
SENTENCES_PER_BATCH = 128
NO_TOKEN = -1


class Alignment(NamedTuple):
    """Holds each encoder token id of one language, and the LLM token id that it is aligned with or `NO_TOKEN`."""

    ids: Tensor
    llm_ids: Tensor


def token_counts(processor: XBridgeProcessor, corpus: Corpus) -> Tensor:
    """Counts the encoder's tokens in each text. The shape is `(languages, sentences)`, with English first."""
    sides, sources = {ENGLISH: corpus.english, **corpus.sources}, processor.encoder_vocabulary.sources
    return torch.tensor([list(map(len, sources(texts, [tag] * len(texts)))) for tag, texts in sides.items()])


@torch.no_grad()
def align_corpus(model: Bridge, processor: XBridgeProcessor, corpus: Corpus) -> tuple[Tensor, dict[str, Alignment]]:
    """Returns the encoder's hidden states for all languages, concatenated with English first, and each alignment."""
    vocabulary = processor.encoder_vocabulary
    sides = {ENGLISH: corpus.english, **corpus.sources}
    # The states are written straight into one tensor, since concatenating them would need twice the memory.
    *starts, total = [0, *token_counts(processor, corpus).sum(1).cumsum(0).tolist()]
    next_offset, all_states = dict(zip(sides, starts, strict=True)), torch.empty(0)
    parts: dict[str, list[tuple[Tensor, ...]]] = {language: [] for language in sides}
    for batch in tqdm(batches_by_length(corpus.english, SENTENCES_PER_BATCH), desc="Aligning", unit=" batches"):
        english = [corpus.english[index] for index in batch]
        english_ids, english_mask = send_to_device(pad_ids(processor.llm_vocabulary.encode(english), 0), model.device)
        for language, texts in sides.items():
            sources = vocabulary.sources([texts[index] for index in batch], [language] * len(batch))
            ids, mask = send_to_device(pad_ids(sources, vocabulary.pad_id), model.device)
            states, mask = model.encode(ids, mask), mask.bool()
            prefix, suffix = map(len, vocabulary.source_frame(language))
            is_text = F.pad(length_mask(mask.sum(1) - suffix), (0, suffix)) & (mask.cumsum(1) > prefix)
            centred = states.float() - states[is_text].float().mean(0)  # The mean encodes the language, not the word.
            if language == ENGLISH:
                pooled = pool_onto_llm_tokens(english, centred, vocabulary, processor.llm_vocabulary)
            cosines = F.normalize(centred, dim=-1) @ F.normalize(pooled, dim=-1).mT
            links = candidate_links(cosines, ids, is_text, english_ids, english_mask.bool())
            parts[language].append(send_to_device((ids[mask], is_text[mask], *links), "cpu"))
            if not len(all_states):
                all_states = states.new_empty(total, states.shape[-1])
            start, next_offset[language] = next_offset[language], next_offset[language] + int(mask.sum())
            all_states[start : next_offset[language]] = states[mask]

    alignments = {}
    for language in sides:
        columns = zip(*parts.pop(language), strict=True)
        ids, is_text, is_first_link, source_id, english_id, cosine = map(torch.cat, columns)
        chosen = best_links(is_first_link.cumsum(0) - 1, source_id, english_id, cosine)
        llm_ids = torch.full(is_text.shape, NO_TOKEN).masked_scatter(is_text, chosen)
        alignments[language] = Alignment(ids.to(model.device), llm_ids.to(model.device))
    return all_states, alignments


def pool_onto_llm_tokens(english: Sequence[str], states: Tensor, encoder: EncoderVocabulary, llm: Vocabulary) -> Tensor:
    """Averages the encoder's `states` onto the LLM's tokens, weighted by the characters that they share.

    The result is `(batch, LLM tokens, hidden)`, with zeros for padding and for tokens that overlap no encoder token.
    """
    prefix = [(0, 0)] * len(encoder.source_frame(ENGLISH)[0])
    encoder_start, encoder_end = _padded_spans([prefix + spans for spans in encoder.spans(english)])
    llm_start, llm_end = _padded_spans(llm.spans(english))
    overlap = llm_end[..., None].minimum(encoder_end[:, None]) - llm_start[..., None].maximum(encoder_start[:, None])
    weights = F.normalize(overlap.clamp(min=0).float(), p=1, dim=-1).to(states.device)
    return weights @ states[:, : weights.shape[-1]].float()


def _padded_spans(rows: list[list[tuple[int, int]]]) -> tuple[Tensor, Tensor]:
    starts, _ = pad_ids([[start for start, _ in spans] for spans in rows], 0)
    ends, _ = pad_ids([[end for _, end in spans] for spans in rows], 0)
    return starts, ends


def candidate_links(
    cosines: Tensor, source_ids: Tensor, source_mask: Tensor, english_ids: Tensor, english_mask: Tensor
) -> tuple[Tensor, ...]:
    """Links each source token to its nearest English tokens, given `cosines` of shape `(batch, source, English)`.

    Returns four flat tensors with one entry per link: whether it is the first link of its source token, the source id,
    the English id and the cosine.
    """
    nearest = cosines.masked_fill(~english_mask[:, None], -torch.inf).topk(min(MAX_LINKS, cosines.shape[-1]))
    linked = source_mask[..., None] & nearest.values.isfinite()
    row, source, rank = linked.nonzero().unbind(1)
    return rank == 0, source_ids[row, source], english_ids[row, nearest.indices[linked]], nearest.values[linked]


def best_links(token: Tensor, source_id: Tensor, english_id: Tensor, cosine: Tensor, rounds: int = 2) -> Tensor:
    """Chooses an English id for each source token, from candidate links given as four flat tensors.

    Cosines alone misalign rare words, and most words if the encoder keeps languages apart. So they serve as the prior
    of IBM Model 1 (Brown et al., 1993), which learns over the whole corpus which ids occur together.
    """
    prior = (cosine / TEMPERATURE).exp()
    vocabulary_size = int(english_id.max()) + 1
    pairs, pair = torch.unique(source_id * vocabulary_size + english_id, return_inverse=True)
    pair_english = pairs % vocabulary_size
    score = prior
    for _ in range(rounds):
        counts = pair.bincount(score / token.bincount(score)[token])
        # Add-one smoothing keeps a rare English token from attracting every source token near it.
        score = prior * (counts / (pair_english.bincount(counts)[pair_english] + 1))[pair]
    top = score.new_zeros(int(token[-1]) + 1).scatter_reduce(0, token, score, "amax")
    chosen = score == top[token]
    return torch.zeros_like(top, dtype=torch.long).scatter_reduce(0, token[chosen], english_id[chosen], "amax")
