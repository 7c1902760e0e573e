"""Converts the XBridge checkpoints of Bu and Feng (arXiv 2603.17512), which embed both backbones, to bridges."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..models.foreign.families import Fields, check_required
from ..models.foreign.stored_weights import StoredWeights, renamed
from ..models.xbridge.modeling_xbridge import NORM_EPS
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.prompts import JOINED_TEXT, PLAIN_PROMPTS, TEXT
from ..models.xbridge.translators import cross_attention_names

PREFIXES = {"llm": "model_llm", "translator": "model_mt"}
MAPPING_NAMES = {
    "encoder_mapping.block": "mapping_enc2llm.layers.0",
    "decoder_mapping.first": "mapping_llm2dec.layers.0",
    "decoder_mapping.second": "mapping_llm2dec.layers.1",
    ".norm.": ".input_layernorm.",
    ".up.": ".linear1.",
    ".down.": ".linear2.",
}
BOUNDARY, UNUSED_BOUNDARY = "mapping_enc2llm.end_boundary", "mapping_llm2dec.end_boundary"
REQUIRED = {"hidden_act": "silu", "rms_norm_eps": NORM_EPS}
AS_IN_THE_PAPER: Fields = {
    "embedding_scale": 1.0,
    "num_prompt_offsets": 0,
    "decoder_reads_tokens": False,
    "scores_language": True,
    "default_route": "mappings",
}
MATH_CUE = " Let's think step by step."


def convert_bridge(
    source: str, fields: Fields, translator: str | None, llm: str | None, task: str | None, dtype: str
) -> tuple[Bridge, XBridgeProcessor]:
    """Returns the bridge and its processor. The bridge refers to its backbones by name instead of storing them.

    The named backbones are loaded in memory, and the checkpoint is read one tensor at a time.
    """
    check_required(source, fields, REQUIRED)
    if translator is None or llm is None:
        folders = " and ".join(repr(PurePosixPath(fields[name]).name) for name in ("mt_path", "llm_path"))
        raise ValueError(
            f"{source} names its backbones only by the authors' local folders {folders}. Pass their ids or folders as "
            "`translator` and `llm`."
        )
    stage = _stage(fields)
    processor = _processor(fields, translator, llm, task or ("translate" if stage == 1 else "answer"))
    settings = {"decoder_loss_weight": fields["dec_lambda"], "transport_loss_weight": fields["ot_lambda"]}
    stored = StoredWeights(source)
    bridge = Bridge.from_backbones(
        translator, llm, dtype=torch.float32, llm_kwargs={"dtype": "auto"}, stage=stage, **AS_IN_THE_PAPER | settings
    )
    in_translator = _cross_attention_names(bridge)
    _drop_backbone(stored, "translator", bridge.translator, trained=in_translator.values())
    _drop_backbone(stored, "llm", bridge.llm)
    bridge.load_state_dict(_trained_weights(stored, bridge, in_translator))
    stored.discard(UNUSED_BOUNDARY)
    stored.check_none_left()
    # Under a bf16 LLM the mappings compute in bf16 anyway.
    if dtype == "bfloat16" or (dtype == "auto" and bridge.llm.dtype == torch.bfloat16):
        bridge.bfloat16()
    return bridge, processor


def _stage(fields: Fields) -> int:
    """Infers the training stage from which mappings the authors' config freezes."""
    return 3 if fields["freeze_mapping_enc2llm"] else 2 if fields["freeze_mapping_llm2dec"] else 1


def _processor(fields: Fields, translator: str, llm: str, task: str) -> XBridgeProcessor:
    """Builds a processor that reproduces the authors' prompts and special tokens."""
    processor = XBridgeProcessor.from_backbones(translator, llm, use_chat_template=False, split_sentences=False)
    ids = [fields["llm_bos_token_id"], fields["llm_eos_token_id"]]
    if not all(each in range(len(processor.tokenizer)) for each in ids):
        raise ValueError(f"The LLM {llm!r} lacks the bridge's start and end ids {ids}. Pass the original `llm`.")
    start, processor.end_token = processor.tokenizer.convert_ids_to_tokens(ids)
    # The authors tokenise a prompt whole, and Llama 3 has one token for a question mark and the blank line after it.
    prompts = {name: start + each.replace(TEXT, JOINED_TEXT) for name, each in PLAIN_PROMPTS["prompts"].items()}
    processor.prompts = prompts | {"math": prompts["answer"].rstrip() + MATH_CUE}
    processor.template(task)
    processor.task = task
    return processor


def _cross_attention_names(bridge: Bridge) -> dict[str, str]:
    """Maps each cross-attention weight of the bridge to its name in the translator, where the authors store it."""
    paths = cross_attention_names(bridge.translator)
    return {
        f"cross_attention.{number}.{name}": f"{path}.{name}"
        for number, path in enumerate(paths)
        for name in bridge.cross_attention[number].state_dict()
    }


def _trained_weights(stored: StoredWeights, bridge: Bridge, in_translator: dict[str, str]) -> dict[str, Tensor]:
    weights = {"encoder_mapping.boundary": stored.take(BOUNDARY, 1, 1, *bridge.encoder_mapping.boundary.shape)[0, 0]}
    for name, own in bridge.state_dict().items():
        if name in in_translator:
            weights[name] = stored.take(f"{PREFIXES['translator']}.{in_translator[name]}", *own.shape)
        elif (stored_name := renamed(name, MAPPING_NAMES)).startswith("mapping_"):
            weights[name] = stored.take(stored_name, *own.shape)
    return weights


def _drop_backbone(stored: StoredWeights, role: str, backbone: PreTrainedModel, trained: Collection[str] = ()) -> None:
    """Removes a backbone's frozen weights from `stored`, after checking that they equal those of `backbone`."""
    aliases = defaultdict(list)  # A tied weight may be stored under any of its names.
    for name, weight in backbone.named_parameters(remove_duplicate=False):
        if name not in trained:
            aliases[weight].append(f"{PREFIXES[role]}.{name}")
    remedy = f"Pass as `{role}` the exact model that the bridge was trained with."
    for weight, names in tqdm(aliases.items(), f"Checking the {role}", unit=" tensors", disable=None):
        for name in [name for name in names if name in stored] or names[:1]:
            if not _is_copy(stored.take(name, *weight.shape, remedy=remedy), weight):
                raise ValueError(f"{name!r} in {stored.source} differs from {backbone.name_or_path!r}. {remedy}")


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """Returns whether `copy` equals `original`, allowing for a half-precision run that rounded its frozen weights."""
    dtypes = (original.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(copy, original.to(dtype).to(copy.dtype)) for dtype in dtypes)
