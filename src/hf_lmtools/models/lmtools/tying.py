"""Tying and untying a trained model's head, and seeing what a head does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .configuration_lmtools import LMToolsConfig
from .modeling_lmtools import LMToolsWithHead


def untie_head[Model: LMToolsWithHead](model: Model) -> Model:
    """Gives the head a table of its own, with any correction folded in. Works in place, and changes no output."""
    model.lm_head.fold_correction()
    return _record_head(model, tied=False, rank=0)


@torch.no_grad()
def tie_head[Model: LMToolsWithHead](model: Model, rank: int = 0) -> Model:
    """Makes the embedding table the head, in place, plus the correction of this rank that is nearest to the old head.

    Nearest is in the least-squares sense. At a rank of `hidden_size`, no output changes.
    """
    table = model.get_input_embeddings().weight
    if not 0 <= rank <= min(table.shape):
        raise ValueError(f"`rank` is {rank}. Pass one between 0 and {min(table.shape)}.")
    difference = model.lm_head.rows().float() - table.float()
    # `down` gets the unit vectors, so that a correction of zero can still learn.
    down = torch.linalg.svd(difference, full_matrices=False).Vh[:rank]
    model.lm_head.set_correction((difference @ down.T).to(table.dtype), down.to(table.dtype))
    model.lm_head.weight = table
    return _record_head(model, tied=True, rank=rank)


def _record_head[Model: LMToolsWithHead](model: Model, tied: bool, rank: int) -> Model:
    model.config.tie_word_embeddings, model.config.head_correction_rank = tied, rank
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys()
    return model


def parameters_saved_by_tying(config: LMToolsConfig) -> int:
    """An untied model's parameters minus a tied one's, with the config's correction if it has one."""
    vocabulary, width = config.vocab_size, config.hidden_size
    return vocabulary * width - config.head_correction_rank * (vocabulary + width)


@dataclass
class PredictionReport:
    """The likeliest tokens at one position, each with `logit = row_norm * state_norm * cosine`."""

    token_ids: list[int]
    probabilities: list[float]
    logits: list[float]
    row_norms: list[float]
    cosines: list[float]
    state_norm: float
    parameters_saved: int
    """By this model's tying: 0 if its head is untied."""

    def table(self, tokenizer: Any = None) -> str:
        tokens = tokenizer.convert_ids_to_tokens(self.token_ids) if tokenizer is not None else self.token_ids
        columns = zip(tokens, self.probabilities, self.logits, self.row_norms, self.cosines, strict=True)
        lines = [
            f"{token!r:>16} {probability:6.1%}  {logit:7.3f} = {norm:6.3f} x {self.state_norm:.3f} x {cosine:6.3f}"
            for token, probability, logit, norm, cosine in columns
        ]
        header = f"{'token':>16} {'p':>6}  {'logit':>7} = |e| x |h| x cos"
        return "\n".join([header, *lines, f"Tying saves this model {self.parameters_saved:,} parameters."])

    def __str__(self) -> str:
        return self.table()


@torch.no_grad()
def explain_prediction(
    model: LMToolsWithHead, input_ids: Tensor | list[int], position: int = -1, top_k: int = 5
) -> PredictionReport:
    """Splits the logits that one text gives at `position`. A causal model predicts the token after it there."""
    ids = torch.atleast_2d(torch.as_tensor(input_ids, device=model.device))
    if len(ids) != 1:
        raise ValueError(f"`input_ids` holds {len(ids)} texts. Pass one.")
    was_training = model.training
    try:
        state = model.eval().model(ids).last_hidden_state[0, position]
    finally:
        model.train(was_training)
    logits = model.lm_head(state).float()
    best = logits.topk(min(top_k, len(logits) - (model.lm_head.barred_id is not None)))
    rows, state = model.lm_head.rows()[best.indices].float(), state.float()
    return PredictionReport(
        token_ids=best.indices.tolist(),
        probabilities=logits.softmax(-1)[best.indices].tolist(),
        logits=best.values.tolist(),
        row_norms=rows.norm(dim=-1).tolist(),
        cosines=torch.cosine_similarity(rows, state[None]).tolist(),
        state_norm=float(state.norm()),
        parameters_saved=parameters_saved_by_tying(model.config) if model.config.tie_word_embeddings else 0,
    )
