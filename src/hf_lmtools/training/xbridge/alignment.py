"""Finds, for the tokens of one text, the tokens of another that say the same."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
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

MAX_LINKS = 32  # a token, or memory would grow with the square of the sentences' length
TEMPERATURE = 0.1
SENTENCES_PER_BATCH = 128
NO_TOKEN = -1


class Gloss(NamedTuple):
    """For every token of one side of a corpus: its id, and the LLM's id that it stands for."""

    ids: Tensor
    llm_ids: Tensor


def token_counts(processor: XBridgeProcessor, corpus: Corpus) -> Tensor:
    """The encoder's tokens in each text, `(sides, sentences)`, with English as the first side."""
    sides, sources = {ENGLISH: corpus.english, **corpus.sources}, processor.encoder_vocabulary.sources
    return torch.tensor([list(map(len, sources(texts, [tag] * len(texts)))) for tag, texts in sides.items()])


@torch.no_grad()
def gloss(model: Bridge, processor: XBridgeProcessor, corpus: Corpus) -> tuple[Tensor, dict[str, Gloss]]:
    """Returns the encoder's states of all sides end to end, and each side's gloss. English is the first side."""
    vocabulary = processor.encoder_vocabulary
    sides = {ENGLISH: corpus.english, **corpus.sources}
    # The states are written straight into one tensor, since joining their parts would hold them twice.
    *starts, total = [0, *token_counts(processor, corpus).sum(1).cumsum(0).tolist()]
    next_place, all_states = dict(zip(sides, starts, strict=True)), torch.empty(0)
    ids_of: dict[str, list[Tensor]] = {language: [] for language in sides}
    is_text_of: dict[str, list[Tensor]] = {language: [] for language in sides}
    links_of: dict[str, list[tuple[Tensor, ...]]] = {language: [] for language in sides}
    for batch in tqdm(batches_by_length(corpus.english, SENTENCES_PER_BATCH), desc="Aligning", unit=" batches"):
        english = [corpus.english[index] for index in batch]
        english_ids, english_mask = on_device(model, pad_ids(processor.llm_vocabulary.encode(english), 0))
        for language, texts in sides.items():
            sources = vocabulary.sources([texts[index] for index in batch], [language] * len(batch))
            ids, mask = on_device(model, pad_ids(sources, vocabulary.pad_id))
            states, mask = model.encode(ids, mask), mask.bool()
            lead, tail = map(len, vocabulary.source_frame(language))
            is_text = F.pad(length_mask(mask.sum(1) - tail), (0, tail)) & (mask.cumsum(1) > lead)
            centred = states.float() - states[is_text].float().mean(0)  # the mean says which language, not which word
            if language == ENGLISH:
                pooled = F.normalize(
                    pool_onto_llm_tokens(english, centred, vocabulary, processor.llm_vocabulary), dim=-1
                )
            cosines = F.normalize(centred, dim=-1) @ pooled.mT
            links = candidate_links(cosines, ids, is_text, english_ids, english_mask.bool())
            links_of[language].append(tuple(tensor.cpu() for tensor in links))
            if not len(all_states):
                all_states = states.new_empty(total, states.shape[-1])
            start, next_place[language] = next_place[language], next_place[language] + int(mask.sum())
            all_states[start : next_place[language]] = states[mask]
            ids_of[language].append(ids[mask])
            is_text_of[language].append(is_text[mask].cpu())

    glosses = {}
    for language in sides:
        is_first_link, source_id, english_id, cosine = (
            torch.cat(parts) for parts in zip(*links_of.pop(language), strict=True)
        )
        is_text = torch.cat(is_text_of[language])
        chosen = best_links(is_first_link.cumsum(0) - 1, source_id, english_id, cosine)
        llm_ids = torch.full(is_text.shape, NO_TOKEN).masked_scatter(is_text, chosen).to(model.device)
        glosses[language] = Gloss(torch.cat(ids_of[language]), llm_ids)
    return all_states, glosses


def on_device(model: Bridge, tensors: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return tensors[0].to(model.device), tensors[1].to(model.device)


def pool_onto_llm_tokens(english: Sequence[str], states: Tensor, encoder: EncoderVocabulary, llm: Vocabulary) -> Tensor:
    """For each of the LLM's tokens, the mean of the encoder's `states` that cover the same characters.

    Returns `(batch, LLM tokens, hidden)`, with zeros for padding and for tokens that nothing covers.
    """
    lead = [(0, 0)] * len(encoder.source_frame(ENGLISH)[0])
    encoder_start, encoder_end = _padded_spans([lead + spans for spans in encoder.spans(english)])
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
    """Links each source token to its nearest English tokens, given `cosines` of `(batch, source, English)`.

    Returns, for each link, whether it is its token's first, the two ids and the cosine.
    """
    nearest = cosines.masked_fill(~english_mask[:, None], -torch.inf).topk(min(MAX_LINKS, cosines.shape[-1]))
    linked = source_mask[..., None] & nearest.values.isfinite()
    row, source, rank = linked.nonzero().unbind(1)
    return rank == 0, source_ids[row, source], english_ids[row, nearest.indices[linked]], nearest.values[linked]


def best_links(token: Tensor, source_id: Tensor, english_id: Tensor, cosine: Tensor, rounds: int = 2) -> Tensor:
    """Chooses an English id for each source token, from candidate links given as four flat tensors.

    Cosines alone mislink rare words, and most words where the encoder keeps languages apart. So they serve as the
    prior of IBM Model 1 (Brown et al., 1993), which learns over the whole corpus which ids occur together.
    """
    prior = (cosine / TEMPERATURE).exp()
    vocabulary_size = int(english_id.max()) + 1
    pairs, pair = torch.unique(source_id * vocabulary_size + english_id, return_inverse=True)
    pair_english = pairs % vocabulary_size
    score = prior
    for _ in range(rounds):
        counts = pair.bincount(score / token.bincount(score)[token])
        # The added one keeps rare English tokens from collecting every source token near them.
        score = prior * (counts / (pair_english.bincount(counts)[pair_english] + 1))[pair]
    top = score.new_zeros(int(token[-1]) + 1).scatter_reduce(0, token, score, "amax")
    chosen = score == top[token]
    return torch.zeros_like(top, dtype=torch.long).scatter_reduce(0, token[chosen], english_id[chosen], "amax")
