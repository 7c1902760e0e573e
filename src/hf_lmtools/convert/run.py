"""Implements `convert_checkpoint`, the one function behind `hf-lmtools convert`."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..likelihood.loading import adopt_tokenizer_bos, load_tokenizer
from ..models.foreign.checkpoint import ForeignCheckpoint, config_fields, reporting_missing_fields
from ..models.foreign.conventions import FULL, Overrides
from ..models.foreign.families import FAMILY_NAMES, is_released_bridge
from ..storage.model_folder import CONFIG_FILE, ModelFolder
from .bridge import convert_bridge

DTYPES = ("auto", "float32", "bfloat16")


def convert_checkpoint(
    source: str | Path,
    output_dir: str | Path,
    *,
    dtype: str = "auto",
    translator: str | None = None,
    llm: str | None = None,
    task: str | None = None,
    tokenizer: str | None = None,
    attention: str | None = None,
    block_size: int | None = None,
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
) -> Path:
    """Converts a diffusion LM to an ordinary checkpoint, or the XBridge authors' checkpoint to a bridge.

    Args:
        source: the id or folder of the checkpoint to convert.
        output_dir: the folder to write to. It must not hold a model yet.
        dtype: `float32`, `bfloat16` or `auto`. With `auto`, a diffusion LM keeps its dtype, and a bridge is saved in
            bf16 if its LLM is.
        translator: for XBridge, the id or folder of the translator that it was trained with.
        llm: for XBridge, the id or folder of the LLM that it was trained with.
        task: for XBridge, the default prompt, which is `translate`, `answer` or `math`. The default is `translate` for
            a checkpoint from stage 1, and otherwise `answer`.
        tokenizer: for a diffusion LM, the id or folder of a tokenizer to save in place of its own.
        attention: `full` if the model was trained as MDLM, or `block` if as BD3-LM. It is needed only if the checkpoint
            does not say.
        block_size: the number of tokens per block of block attention, if the checkpoint does not say.
        mask_token_id: the id of the mask token. The default comes from the config or the tokenizer.
        shift_logits: whether the logits at each position predict the next token, if the checkpoint does not say.

    Returns:
        The path of the output folder.

    Raises:
        FileExistsError: if `output_dir` already holds a model.
        ValueError: if the checkpoint is not supported, if its tensors do not fit, or if an option is missing, does not
            apply or contradicts the checkpoint.
        OSError: if the weights are damaged or are not safetensors.
    """
    if dtype not in DTYPES:
        raise ValueError(f"`dtype` is {dtype!r}. Use one of {DTYPES}.")
    source, overrides = str(source), Overrides(attention, block_size, mask_token_id, shift_logits)
    folder = ModelFolder(output_dir)
    with folder.locked():
        if (folder.path / CONFIG_FILE).exists():
            raise FileExistsError(f"{output_dir} already holds a model. Pass another `output_dir`.")
        folder.check_is_free()
        parts: tuple[Any, Any]
        if is_released_bridge(fields := config_fields(source)):
            _refuse(f"{source} is a bridge", tokenizer=tokenizer, **overrides._asdict())
            with reporting_missing_fields(source):
                parts = convert_bridge(source, fields, translator, llm, task, dtype)
        elif checkpoint := ForeignCheckpoint.find(source):
            _refuse(f"{source} is a diffusion LM", translator=translator, llm=llm, task=task)
            parts = _convert_diffusion_lm(checkpoint, overrides, tokenizer, dtype)
        else:
            found = f"is a {fields.get('model_type')!r} model" if fields else "has no config.json"
            raise ValueError(f"{source} {found}. Pass an unconverted checkpoint of XBridge, {FAMILY_NAMES}.")
        folder.replace_model(lambda staged: [part.save_pretrained(staged) for part in parts if part is not None])
    return folder.path


def _convert_diffusion_lm(
    checkpoint: ForeignCheckpoint, overrides: Overrides, tokenizer_name: str | None, dtype: str
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    tokenizer = checkpoint.tokenizer() if tokenizer_name is None else load_tokenizer(tokenizer_name)
    if (conventions := checkpoint.conventions(overrides, tokenizer)).attention == FULL:
        _refuse(f"{checkpoint.source} attends to the whole text", block_size=overrides.block_size)
    model = checkpoint.model(conventions, dtype)
    adopt_tokenizer_bos(model, tokenizer)
    return model, tokenizer


def _refuse(reason: str, **options: Any) -> None:
    """Raises if any of `options` is set, giving `reason` for why it does not apply."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` is {value!r}, but {reason}. Leave it out.")
