"""Ties and unties a trained model's head, and explains its predictions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .configuration_lmtools import LMToolsConfig
from .modeling_lmtools import LMToolsWithHead


def untie_head[Model: LMToolsWithHead](model: Model) -> Model:
    """Gives the head a weight of its own, with any correction folded in. The model's outputs do not change.

    Args:
        model: a causal, masked or block diffusion model of the small family. It is changed in place.

    Returns:
        The same model.
    """
    model.lm_head.fold_correction()
    return _record_head(model, tied=False, rank=0)


@torch.no_grad()
def tie_head[Model: LMToolsWithHead](model: Model, rank: int = 0) -> Model:
    """Ties the head to the input embeddings, and keeps the difference as a low-rank correction.

    The correction is the least-squares approximation of that difference at the given rank. At a rank of `hidden_size`,
    the model's outputs do not change.

    Args:
        model: a causal, masked or block diffusion model of the small family. It is changed in place.
        rank: the rank of the correction, or 0 for none.

    Returns:
        The same model.

    Raises:
        ValueError: if `rank` is negative, or larger than `hidden_size` or `vocab_size`.

    Example:
        ```python
        from hf_lmtools import LMToolsConfig, LMToolsForCausalLM, tie_head

        shape = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LMToolsForCausalLM(LMToolsConfig(**shape, tie_word_embeddings=False))
        before = model.num_parameters()
        tie_head(model, rank=8)
        print(before - model.num_parameters())  # 1000 * 64 - 8 * (1000 + 64) = 55488
        ```
    """
    table = model.get_input_embeddings().weight
    if not 0 <= rank <= min(table.shape):
        raise ValueError(f"`rank` is {rank}. Pass one between 0 and {min(table.shape)}.")
    difference = model.lm_head.rows().float() - table.float()
    # The singular values go into `up` alone, so that a correction of zero still gets a gradient.
    down = torch.linalg.svd(difference, full_matrices=False).Vh[:rank]
    model.lm_head.set_correction((difference @ down.T).to(table.dtype), down.to(table.dtype))
    model.lm_head.weight = table
    return _record_head(model, tied=True, rank=rank)


def _record_head[Model: LMToolsWithHead](model: Model, tied: bool, rank: int) -> Model:
    model.config.tie_word_embeddings, model.config.head_correction_rank = tied, rank
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys()
    return model


def parameters_saved_by_tying(config: LMToolsConfig) -> int:
    """Counts how many fewer parameters a tied model has than an untied one.

    Args:
        config: the model's configuration. The parameters of its head's correction reduce the saving.

    Returns:
        `vocab_size * hidden_size - head_correction_rank * (vocab_size + hidden_size)`.
    """
    vocabulary, width = config.vocab_size, config.hidden_size
    return vocabulary * width - config.head_correction_rank * (vocabulary + width)


@dataclass
class PredictionReport:
    """Lists the likeliest tokens at one position, and factors each logit as `row_norm * state_norm * cosine`.

    Attributes:
        token_ids: the tokens, likeliest first.
        probabilities: each token's probability.
        logits: each token's logit.
        row_norms: the norm of each token's row in the head.
        cosines: the cosine between each of those rows and the hidden state.
        state_norm: the norm of the hidden state.
        parameters_saved: the parameters that tying saves this model, or 0 if its head is untied.
    """

    token_ids: list[int]
    probabilities: list[float]
    logits: list[float]
    row_norms: list[float]
    cosines: list[float]
    state_norm: float
    parameters_saved: int

    def table(self, tokenizer: Any = None) -> str:
        """Formats the report as a table. With a tokenizer, it shows tokens in place of their ids."""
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
    """Factors the largest logits at one position into the norms of two vectors and the cosine between them.

    Args:
        model: a causal, masked or block diffusion model of the small family.
        input_ids: the token ids of one text.
        position: the position to explain. A causal model's logits there are for the next token.
        top_k: the number of tokens to list.

    Returns:
        A `PredictionReport`. Print it, or call its `table(tokenizer)`.

    Raises:
        ValueError: if `input_ids` holds several texts.
    """
    ids = torch.atleast_2d(torch.as_tensor(input_ids, device=model.device))
    if len(ids) != 1:
        raise ValueError(f"`input_ids` holds {len(ids)} texts. Pass one.")
    was_training = model.training
    try:
        state = model.eval().model(ids).last_hidden_state[0, position]
    finally:
        model.train(was_training)
    logits = model.lm_head(state).float()
    best = logits.topk(min(top_k, len(logits) - (model.lm_head.suppressed_id is not None)))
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
