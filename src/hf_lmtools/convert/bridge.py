"""The XBridge checkpoints of Bu and Feng (arXiv 2603.17512), which hold both backbones, as a bridge that names them."""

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
    """Holds the named backbones, each as it is published, and reads the checkpoint one tensor at a time."""
    check_required(source, fields, REQUIRED)
    if translator is None or llm is None:
        folders = " and ".join(repr(PurePosixPath(fields[name]).name) for name in ("mt_path", "llm_path"))
        raise ValueError(
            f"{source} knows its backbones only as its authors' folders {folders}. Pass their ids or folders as "
            "`translator` and `llm`."
        )
    stage = _stage(fields)
    processor = _processor(fields, translator, llm, task or ("translate" if stage == 1 else "answer"))
    settings = {
        "stage": stage,
        "decoder_loss_weight": fields["dec_lambda"],
        "transport_loss_weight": fields["ot_lambda"],
    }
    stored = StoredWeights(source)
    bridge = Bridge.from_backbones(
        translator, llm, dtype=torch.float32, llm_kwargs={"dtype": "auto"}, **AS_IN_THE_PAPER | settings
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
    return 3 if fields["freeze_mapping_enc2llm"] else 2 if fields["freeze_mapping_llm2dec"] else 1


def _processor(fields: Fields, translator: str, llm: str, task: str) -> XBridgeProcessor:
    processor = XBridgeProcessor.from_backbones(translator, llm, use_chat_template=False, split_sentences=False)
    ids = [fields["llm_bos_token_id"], fields["llm_eos_token_id"]]
    if not all(each in range(len(processor.tokenizer)) for each in ids):
        raise ValueError(f"The LLM {llm!r} lacks the bridge's start and end ids {ids}. Pass its own `llm`.")
    start, processor.end_token = processor.tokenizer.convert_ids_to_tokens(ids)
    # The authors tokenise a prompt whole, and Llama 3 has one token for a question mark and the blank line after it.
    prompts = {name: start + each.replace(TEXT, JOINED_TEXT) for name, each in PLAIN_PROMPTS["prompts"].items()}
    processor.prompts = prompts | {"math": prompts["answer"].rstrip() + MATH_CUE}
    processor.template(task)
    processor.task = task
    return processor


def _cross_attention_names(bridge: Bridge) -> dict[str, str]:
    """For each weight of the bridge's cross-attention, its name in the translator, where the authors train it."""
    places = cross_attention_names(bridge.translator)
    return {
        f"cross_attention.{number}.{name}": f"{place}.{name}"
        for number, place in enumerate(places)
        for name in bridge.cross_attention[number].state_dict()
    }


def _trained_weights(stored: StoredWeights, bridge: Bridge, in_translator: dict[str, str]) -> dict[str, Tensor]:
    weights = {"encoder_mapping.boundary": stored.take(BOUNDARY, 1, 1, *bridge.encoder_mapping.boundary.shape)[0, 0]}
    for name, own in bridge.state_dict().items():
        if name in in_translator:
            weights[name] = stored.take(f"{PREFIXES['translator']}.{in_translator[name]}", *own.shape)
        elif (theirs := renamed(name, MAPPING_NAMES)).startswith("mapping_"):
            weights[name] = stored.take(theirs, *own.shape)
    return weights


def _drop_backbone(stored: StoredWeights, role: str, named: PreTrainedModel, trained: Collection[str] = ()) -> None:
    """Takes out a backbone's frozen weights, which must equal the `named` model's."""
    aliases = defaultdict(list)  # a tied weight is stored under any of its names
    for name, weight in named.named_parameters(remove_duplicate=False):
        if name not in trained:
            aliases[weight].append(f"{PREFIXES[role]}.{name}")
    remedy = f"Pass as `{role}` the very model that the bridge was trained with."
    for weight, names in tqdm(aliases.items(), f"Checking the {role}", unit=" tensors", disable=None):
        for name in [name for name in names if name in stored] or names[:1]:
            if not _is_copy(stored.take(name, *weight.shape, remedy=remedy), weight):
                raise ValueError(f"{name!r} in {stored.source} differs from that of {named.name_or_path!r}. {remedy}")


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """A run in half precision rounds the weights that it freezes too."""
    dtypes = (original.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(copy, original.to(dtype).to(copy.dtype)) for dtype in dtypes)
