"""Finds, for the tokens of one text, the tokens of another that say the same."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.xbridge.vocabularies import EncoderVocabulary, Vocabulary
from ...nn.ragged import pad_ids
from ...text.languages import ENGLISH

MAX_LINKS = 32  # a token, or memory would grow with the square of the sentences' length
TEMPERATURE = 0.1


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
