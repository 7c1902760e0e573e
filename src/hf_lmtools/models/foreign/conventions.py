"""How a diffusion LM is meant to be run: what its weights alone do not say."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig

FULL, BLOCK = "full", "block"
CONFIG_FIELD = "diffusion"


class Stated(NamedTuple):
    """What the user says of a model, if anything. See `log_likelihood`."""

    attention: str | None = None
    block_size: int | None = None
    mask_token_id: int | None = None
    shift_logits: bool | None = None
    keep_mask_logit: bool | None = None


UNSTATED = Stated()


@dataclass(frozen=True)
class Conventions:
    """`None` stands for what a checkpoint leaves open.

    Attributes:
        attention: `"full"`, or `"block"` if a token sees its own block and the earlier ones.
        block_size: of that attention.
        mask_token_id: what stands in for a hidden token.
        shift_logits: whether a token's logits come out at the position before it.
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
        recorded = getattr(config, CONFIG_FIELD, None)
        return cls(**recorded, mask_token_id=config.mask_token_id) if isinstance(recorded, dict) else None

    def record_in(self, config: PreTrainedConfig) -> None:
        recorded = asdict(self)
        config.update({"mask_token_id": recorded.pop("mask_token_id"), CONFIG_FIELD: recorded})

    def completed(self, stated: Stated, usual_mask_id: int | None = None) -> Self:
        """Fills what is open from `stated`, which must not contradict the rest."""
        if stated.attention not in (None, FULL, BLOCK):
            raise ValueError(f"`attention` is {stated.attention!r}. Use {FULL!r} or {BLOCK!r}.")
        if (attention := self._agreed("attention", stated)) is None:
            raise ValueError(
                f"This checkpoint does not say how it attends. Pass `attention={FULL!r}` if it was trained as MDLM, or "
                f"`attention={BLOCK!r}` and its `block_size` if as BD3-LM."
            )
        block_size = self._attention_block_size(stated.block_size) if attention == BLOCK else None
        shift_logits = bool(self._agreed("shift_logits", stated))
        if shift_logits and attention == BLOCK:
            raise ValueError("With shifted logits, a block's first token has none in its block. Drop `shift_logits`.")
        if (mask_id := self._agreed("mask_token_id", stated)) is None and (mask_id := usual_mask_id) is None:
            raise ValueError(
                "A masked model needs its mask token. Pass `mask_token_id=`, or a `tokenizer=` that has one."
            )
        return replace(
            self,
            attention=attention,
            block_size=block_size,
            mask_token_id=mask_id,
            shift_logits=shift_logits,
            keep_mask_logit=self.keep_mask_logit if stated.keep_mask_logit is None else stated.keep_mask_logit,
        )

    def _agreed(self, name: str, stated: Stated) -> Any:
        own, given = getattr(self, name), getattr(stated, name)
        if None not in (own, given) and own != given:
            raise ValueError(f"`{name}` is {given!r}, but this model's is {own!r}. Leave it out.")
        return given if own is None else own

    def _attention_block_size(self, given: int | None) -> int:
        if (size := self.block_size or given) is None or size < 1:
            raise ValueError("This checkpoint does not say how long its blocks are. Pass its training's `block_size`.")
        if given not in (None, size):
            raise ValueError(
                f"`block_size` is {given}, but this model attends in blocks of {size}, and other blocks would score "
                "another model. Leave `block_size` out."
            )
        return size
