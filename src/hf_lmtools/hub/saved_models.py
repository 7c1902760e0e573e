"""Prepares a saved model for the Hub, and reloads the prepared files to check that they hold the same model."""

import gc
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ..models.common.loading import weight_checksum
from ..models.lmtools import modeling_lmtools
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..text.languages import ENGLISH
from .publishing import prepare
from .release import Release

PROBE_TEXT, PROBE_TOKENS = "A dog runs.", 4
OUTPUT_TOLERANCE = 0.05  # This leaves room for bf16's rounding over many layers.


class Fingerprint(NamedTuple):
    """A model's weight checksums, and its token ids and output for one probe text."""

    weights: dict[str, str]
    tokens: dict[str, list]
    output: Tensor

    def difference(self, other: "Fingerprint") -> str | None:
        """Returns what differs, if anything. Outputs need only be close, as CPU rounding depends on memory layout."""
        if self.weights != other.weights or self.tokens != other.tokens:
            return "tokens" if self.weights == other.weights else "weights"
        own, found = (each.output.nan_to_num(neginf=0) for each in (self, other))
        return "outputs" if (own - found).norm() > OUTPUT_TOLERANCE * own.norm() else None


def prepare_folder(folder: str | Path, repo_id: str, backbones: dict[str, Any], **options: Any) -> Release:
    """Loads the model in `folder`, prepares it for upload, and checks the result.

    `backbones` maps roles to Hub ids that replace the checkpoint's local paths. `options` are passed to `prepare`.
    """
    folder = Path(folder)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no model. Pass a folder with a config.json, such as a finished run's.")
    scores = folder / "validation.json"
    validation = json.loads(scores.read_bytes()) if scores.is_file() else None
    model, processor = _load(folder, backbones)
    release = prepare(model, repo_id, processor=processor, validation=validation, **options)
    expected = _fingerprint(model, processor, folder)
    del model
    gc.collect()  # This keeps only one copy of the LLM in memory.
    found = _fingerprint(*_load(release.folder, {}), folder)
    if different := expected.difference(found):
        raise ValueError(f"Saving and reloading {folder} changed its {different}, so nothing was uploaded.")
    return release


def _load(folder: Path, backbones: dict[str, Any]) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if isinstance(config, XBridgeConfig):
        # The saved dtypes are kept even if this machine is slow at them, or else the upload would record others.
        dtypes = {role: getattr(torch, record["dtype"]) for role, record in config.backbones.items()}
        options: dict[str, Any] = backbones | {"dtype": dtypes.get("translator", dtypes.get("encoder"))}
        options["llm_kwargs"] = {"dtype": dtypes["llm"]}
        processor = XBridgeProcessor.from_pretrained(folder)
        return XBridgeForConditionalGeneration.from_pretrained(folder, **options), processor
    if not isinstance(config, LMToolsConfig):
        raise ValueError(f"{folder} holds a {config.model_type!r} model, not one of ours. Upload it with `hf upload`.")
    if backbones:
        raise ValueError(f"{folder} is not a bridge, so it has no {next(iter(backbones))}. Leave that option out.")
    tokenizer = AutoTokenizer.from_pretrained(folder) if (folder / "tokenizer_config.json").is_file() else None
    return getattr(modeling_lmtools, config.architectures[0]).from_pretrained(folder), tokenizer


@torch.no_grad()
def _fingerprint(model: Any, processor: Any, folder: Path) -> Fingerprint:
    if isinstance(model.config, LMToolsConfig):
        ids = [0] if processor is None else processor(PROBE_TEXT)["input_ids"]
        inputs = {"input_ids": torch.tensor([ids[: model.config.max_position_embeddings]])}
        outputs = [model(**inputs)[0]]
    else:
        inputs = processor(PROBE_TEXT, ENGLISH, ENGLISH if model.config.has_decoder else None)
        settings = {"max_new_tokens": PROBE_TOKENS, "do_sample": False, "return_dict_in_generate": True}
        generated = model.generate(**inputs, **settings)
        outputs = [*generated.values(), model.answer_states(**inputs, labels=inputs["end_ids"][:, None])[None]]
    if any(each.isnan().any() for each in (*model.parameters(), *outputs)):
        raise ValueError(f"The model in {folder} has NaN in its weights or outputs. Publish one that did not diverge.")
    weights = {name: weight_checksum(part) for name, part in model.named_children()}
    return Fingerprint(weights, {name: ids.tolist() for name, ids in inputs.items()}, outputs[-1].float())
