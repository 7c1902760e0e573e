"""`convert_checkpoint`, the one function behind `hf-lmtools convert`."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..likelihood.loading import load_tokenizer, start_as_the_tokenizer_does
from ..models.foreign.checkpoint import ForeignCheckpoint, config_fields, needing_fields
from ..models.foreign.conventions import FULL, Stated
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
    """Writes a diffusion LM as an ordinary checkpoint, or the XBridge authors' checkpoint as a bridge.

    Args:
        source: a model id or a folder.
        output_dir: a folder that holds no model yet.
        dtype: float32, bfloat16, or auto for a diffusion LM's own and for that of a bridge's LLM.
        translator: for XBridge, the id or folder of the translator that it was trained with.
        llm: for XBridge, that of its LLM.
        task: for XBridge, the default prompt: translate, answer or math. By default translate only after stage 1.
        tokenizer: for a diffusion LM, the id or folder of one to save in place of its own.
        attention: full or block, for a checkpoint that does not say whether it was trained as MDLM or as BD3-LM.
        block_size: of block attention, for a checkpoint that does not say.
        mask_token_id: by default the config's or the tokenizer's.
        shift_logits: whether a position's logits are of the next token, for a checkpoint that does not say.
    """
    if dtype not in DTYPES:
        raise ValueError(f"`dtype` is {dtype!r}. Use one of {DTYPES}.")
    source, stated = str(source), Stated(attention, block_size, mask_token_id, shift_logits)
    folder = ModelFolder(output_dir)
    with folder.locked():
        if (folder.path / CONFIG_FILE).exists():
            raise FileExistsError(f"{output_dir} already holds a model. Pass another `output_dir`.")
        folder.check_is_free()
        parts: tuple[Any, Any]
        if is_released_bridge(fields := config_fields(source)):
            _refuse(f"{source} is a bridge", tokenizer=tokenizer, **stated._asdict())
            with needing_fields(source):
                parts = convert_bridge(source, fields, translator, llm, task, dtype)
        elif checkpoint := ForeignCheckpoint.find(source):
            _refuse(f"{source} is a diffusion LM", translator=translator, llm=llm, task=task)
            parts = _convert_diffusion_lm(checkpoint, stated, tokenizer, dtype)
        else:
            found = f"is a {fields.get('model_type')!r} model" if fields else "has no config.json"
            raise ValueError(f"{source} {found}. Pass an unconverted checkpoint of XBridge, {FAMILY_NAMES}.")
        folder.replace_model(lambda staged: [part.save_pretrained(staged) for part in parts if part is not None])
    return folder.path


def _convert_diffusion_lm(
    checkpoint: ForeignCheckpoint, stated: Stated, tokenizer_name: str | None, dtype: str
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    tokenizer = checkpoint.tokenizer() if tokenizer_name is None else load_tokenizer(tokenizer_name)
    if (conventions := checkpoint.conventions(stated, tokenizer)).attention == FULL:
        _refuse(f"{checkpoint.source} attends to the whole text", block_size=stated.block_size)
    model = checkpoint.model(conventions, dtype)
    start_as_the_tokenizer_does(model, tokenizer)
    return model, tokenizer


def _refuse(reason: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` is {value!r}, but {reason}. Leave it out.")
