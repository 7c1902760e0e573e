"""Prepares a saved model for the Hub, and proves by loading the prepared files that they give its outputs."""

import gc
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ..models.lmtools import modeling_lmtools
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..text.languages import ENGLISH
from .publishing import prepare
from .release import Release

PROBE_TEXT, PROBE_TOKENS = "A dog runs.", 4


def prepare_folder(folder: str | Path, repo_id: str, backbones: dict[str, Any], **options: Any) -> Release:
    """`backbones` are Hub ids by role, in place of the checkpoint's names. `options` are those of `prepare`."""
    folder = Path(folder)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no model. Pass a folder with a config.json, such as a finished run's.")
    scores = folder / "validation.json"
    validation = json.loads(scores.read_bytes()) if scores.is_file() else None
    model, processor = _load(folder, backbones)
    release = prepare(model, repo_id, processor=processor, validation=validation, **options)
    expected = _outputs(model, processor)
    del model
    gc.collect()  # one copy of the LLM at a time
    if not all(map(torch.equal, expected, _outputs(*_load(release.folder, {})))):
        raise ValueError(f"The files made from {folder} do not give its outputs again. Check its weights for NaN.")
    return release


def _load(folder: Path, backbones: dict[str, Any]) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if isinstance(config, XBridgeConfig):
        # In the saved types, even where this machine is slow at them, or the upload would record other ones.
        dtypes = {role: getattr(torch, record["dtype"]) for role, record in config.backbones.items()}
        options: dict[str, Any] = backbones | {"dtype": dtypes.get("translator", dtypes.get("encoder"))}
        options["llm_kwargs"] = {"dtype": dtypes["llm"]}
        processor = XBridgeProcessor.from_pretrained(folder)
        return XBridgeForConditionalGeneration.from_pretrained(folder, **options), processor
    if not isinstance(config, LMToolsConfig):
        raise ValueError(f"{folder} holds a {config.model_type!r} model, not one of ours. Upload it with `hf upload`.")
    if backbones:
        raise ValueError(f"{folder} is no bridge, and has no {next(iter(backbones))}. Leave that option out.")
    tokenizer = AutoTokenizer.from_pretrained(folder) if (folder / "tokenizer_config.json").is_file() else None
    return getattr(modeling_lmtools, config.architectures[0]).from_pretrained(folder), tokenizer


@torch.no_grad()
def _outputs(model: Any, processor: Any) -> list[Tensor]:
    if isinstance(model.config, LMToolsConfig):
        ids = [0] if processor is None else processor(PROBE_TEXT)["input_ids"]
        return [model(torch.tensor([ids[: model.config.max_position_embeddings]]))[0]]
    inputs = processor(PROBE_TEXT, ENGLISH, ENGLISH if model.config.has_decoder else None)
    settings = {"max_new_tokens": PROBE_TOKENS, "do_sample": False, "return_dict_in_generate": True}
    return list(model.generate(**inputs, **settings).values())
