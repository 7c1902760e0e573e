"""Describes how a diffusion LM is meant to be run, which its weights alone do not say."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig

FULL, BLOCK = "full", "block"
CONFIG_FIELD = "diffusion"


class Overrides(NamedTuple):
    """Holds the conventions that the user passed, with `None` for the rest. `log_likelihood` describes each one."""

    attention: str | None = None
    block_size: int | None = None
    mask_token_id: int | None = None
    shift_logits: bool | None = None
    keep_mask_logit: bool | None = None


NO_OVERRIDES = Overrides()


@dataclass(frozen=True)
class Conventions:
    """Describes how to run a diffusion LM. A field is `None` if the checkpoint does not specify it.

    Attributes:
        attention: `"full"`, or `"block"` if a token sees only its own block and the earlier ones.
        block_size: the number of tokens per block of block attention.
        mask_token_id: the id that replaces a masked token.
        shift_logits: whether the logits at each position predict the next token.
        keep_mask_logit: whether the mask token stays in the softmax.
        starts_with_bos: whether a text needs a start token, even if its tokenizer adds none.
    """

    attention: str | None = FULL
    block_size: int | None = None
    mask_token_id: int | None = None
    shift_logits: bool | None = None
    keep_mask_logit: bool = False
    starts_with_bos: bool = False

    @classmethod
    def recorded_in(cls, config: Any) -> Self | None:
        """Returns the conventions that `record_in` stored in a config, or `None` if it has none."""
        recorded = getattr(config, CONFIG_FIELD, None)
        return cls(**recorded, mask_token_id=config.mask_token_id) if isinstance(recorded, dict) else None

    def record_in(self, config: PreTrainedConfig) -> None:
        recorded = asdict(self)
        config.update({"mask_token_id": recorded.pop("mask_token_id"), CONFIG_FIELD: recorded})

    def completed(self, overrides: Overrides, default_mask_id: int | None = None) -> Self:
        """Fills the unspecified fields from `overrides`, and raises if one is still missing or is contradicted."""
        if overrides.attention not in (None, FULL, BLOCK):
            raise ValueError(f"`attention` is {overrides.attention!r}. Use {FULL!r} or {BLOCK!r}.")
        if (attention := self._resolve("attention", overrides)) is None:
            raise ValueError(
                f"This checkpoint does not say how it attends. Pass `attention={FULL!r}` if it was trained as MDLM, or "
                f"`attention={BLOCK!r}` and its `block_size` if it was trained as BD3-LM."
            )
        block_size = self._attention_block_size(overrides.block_size) if attention == BLOCK else None
        shift_logits = bool(self._resolve("shift_logits", overrides))
        if shift_logits and attention == BLOCK:
            raise ValueError("With block attention, shifted logits miss each block's first token. Drop `shift_logits`.")
        if (mask_id := self._resolve("mask_token_id", overrides)) is None and (mask_id := default_mask_id) is None:
            raise ValueError("This model needs its mask token. Pass `mask_token_id=`, or a `tokenizer=` that has one.")
        return replace(
            self,
            attention=attention,
            block_size=block_size,
            mask_token_id=mask_id,
            shift_logits=shift_logits,
            keep_mask_logit=self.keep_mask_logit if overrides.keep_mask_logit is None else overrides.keep_mask_logit,
        )

    def _resolve(self, name: str, overrides: Overrides) -> Any:
        own, given = getattr(self, name), getattr(overrides, name)
        if None not in (own, given) and own != given:
            raise ValueError(f"`{name}` is {given!r}, but this model's is {own!r}. Leave it out.")
        return given if own is None else own

    def _attention_block_size(self, given: int | None) -> int:
        if (size := self.block_size or given) is None or size < 1:
            raise ValueError("The checkpoint does not say how long its blocks are. Pass the trained `block_size`.")
        if given not in (None, size):
            raise ValueError(
                f"`block_size` is {given}, but this model attends in blocks of {size}, and any other size would "
                "score a different model. Leave `block_size` out."
            )
        return size
