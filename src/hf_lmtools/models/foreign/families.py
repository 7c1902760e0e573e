"""Lists the supported families of diffusion LMs, one row each, and the ones that are refused."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils import CHAT_TEMPLATE_FILE

from ..common.loading import find_file
from . import dit, llada
from .conventions import BLOCK, FULL, Conventions
from .stored_weights import StoredWeights, renamed

type Fields = dict[str, Any]
"""These are the contents of a config.json."""

CODE_FIELDS = ("model_type", "architectures", "auto_map", "attn_implementation", "transformers_version")
NO_SLIDING_WINDOW = {"use_sliding_window": False}  # The authors' code ignores it; the native classes do not.
DLLM_ANSWER_MARK = "[/Answer]"
BRIDGE_CLASS = "LlamaForCasualLMWithXBridge"  # The misspelling is the authors' own.


def same_fields(fields: Fields) -> Fields:
    """Returns the config fields unchanged, except for those that describe the authors' code."""
    return {name: value for name, value in fields.items() if name not in CODE_FIELDS}


def as_stored(
    stored: StoredWeights, native: PreTrainedModel, fields: Fields, names: dict[str, str] | None = None
) -> dict[str, Tensor]:
    """Returns the native state dict by copying each tensor. `names` maps parts of native names to stored ones."""
    stored.discard(*native.all_tied_weights_keys)
    wanted = {name: each for name, each in native.state_dict().items() if name not in native.all_tied_weights_keys}
    return {name: stored.take(renamed(name, names or {}), *each.shape) for name, each in wanted.items()}


def has_dllm_chat(source: str, fields: Fields) -> bool:
    """Returns whether the checkpoint has dllm's chat template, which alone tells its ModernBERT from any other."""
    template = find_file(source, CHAT_TEMPLATE_FILE)
    return template is not None and DLLM_ANSWER_MARK.encode() in Path(template).read_bytes()


class Family(NamedTuple):
    """Describes how to load one family of checkpoints into a native Transformers class.

    Attributes:
        name: the family's name in error messages.
        model_types: the values of `model_type` in its config.json.
        native_class: the name of the Transformers class that computes the same function.
        conventions: the conventions that all its checkpoints share.
        config: returns the native config's fields, plus `block_size` and `tokenizer` if the checkpoint implies them.
        weights: returns the native state dict, given the native model on the meta device.
        required: the config values without which the native class would compute something else.
        tokenizer_type: the native tokenizer that replaces its remote one.
        applies: returns whether a checkpoint with one of those model types belongs to this family.
    """

    name: str
    model_types: tuple[str, ...]
    native_class: str
    conventions: Conventions
    config: Callable[[Fields], Fields] = same_fields
    weights: Callable[[StoredWeights, PreTrainedModel, Fields], dict[str, Tensor]] = as_stored
    required: Fields = NO_SLIDING_WINDOW
    tokenizer_type: str | None = None
    applies: Callable[[str, Fields], bool] = lambda source, fields: True


_DIT: Fields = {"config": dit.config, "weights": dit.weights, "required": {"causal": False, "adaln": True}}
_LLADA: Fields = {"config": llada.config, "weights": partial(as_stored, names=llada.NAMES), "required": llada.REQUIRED}
_QWEN: Fields = {"tokenizer_type": "qwen2"}
_removes_mask = partial(Conventions, shift_logits=False, starts_with_bos=True)
_keeps_mask = partial(Conventions, keep_mask_logit=True)

FAMILIES = (
    Family("BD3-LM", ("bd3lm",), "GPTNeoXForCausalLM", _removes_mask(BLOCK), applies=dit.attends_in_blocks, **_DIT),
    Family("MDLM", ("mdlm", "bd3lm"), "GPTNeoXForCausalLM", _removes_mask(FULL), **_DIT),
    Family("LLaDA", ("llada",), "LlamaForCausalLM", _keeps_mask(FULL, shift_logits=False), **_LLADA),
    Family("Dream", ("Dream",), "Qwen2ForCausalLM", _keeps_mask(FULL, shift_logits=True), **_QWEN),
    Family("SDAR", ("sdar",), "Qwen3ForCausalLM", _keeps_mask(BLOCK, shift_logits=False), **_QWEN),
    Family("dllm Qwen2", ("a2d-qwen2",), "Qwen2ForCausalLM", _keeps_mask(attention=None), **_QWEN),
    Family("dllm Qwen3", ("a2d-qwen3",), "Qwen3ForCausalLM", _keeps_mask(attention=None), **_QWEN),
    Family("dllm Llama", ("a2d-llama",), "LlamaForCausalLM", _keeps_mask(attention=None)),
    Family("dllm ModernBERT", ("modernbert",), "ModernBertForMaskedLM", _keeps_mask(FULL), applies=has_dllm_chat),
)

FAMILY_NAMES = ", ".join(family.name for family in FAMILIES)

REFUSED = {
    ("diffusion_gemma", "diffusion_gemma_text"): (
        "it starts from random tokens, resamples them and reads its own earlier logits, so it is not a masked model "
        "and this likelihood does not describe it"
    ),
    ("lladamoe", "llada2_moe", "llada21_moe"): "its mixture of experts is not mapped to a native class",
}


def check_is_native(name: str, model_type: str | None) -> None:
    """Refuses a loaded model that runs on its authors' remote class, since each of those takes different inputs."""
    check_is_scorable(name, {"model_type": model_type})
    if model_type not in CONFIG_MAPPING_NAMES and any(model_type in family.model_types for family in FAMILIES):
        raise ValueError(f"{name} runs on remote code. Pass its id or folder to load it into a native class.")


def check_is_scorable(name: str, fields: Fields) -> None:
    """Refuses a checkpoint that is known to be unsupported, and says why."""
    reason = next((reason for types, reason in REFUSED.items() if fields.get("model_type") in types), None)
    if fields.get("time_conditioning"):
        reason = "it takes the time as input (`time_conditioning`), so its likelihood is not a mean over orders"
    if is_released_bridge(fields):
        reason = "it is a bridge, which can generate after `hf-lmtools convert` but has no likelihood"
    if reason:
        raise ValueError(f"{name} cannot be used: {reason}. Pass a masked LM, or one of {FAMILY_NAMES}.")


def check_required(name: str, fields: Fields, required: Fields) -> None:
    for key, wanted in required.items():
        if fields.get(key, wanted) != wanted:
            raise ValueError(
                f"{name} has `{key}` = {fields[key]!r}, but that architecture is not supported. Pass a checkpoint with "
                f"`{key}` = {wanted!r}."
            )


def is_released_bridge(fields: Fields) -> bool:
    """Returns whether this is the XBridge authors' checkpoint. Its `model_type` does not tell, as it says Llama."""
    return BRIDGE_CLASS in (fields.get("architectures") or ())
