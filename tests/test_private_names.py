"""The one list of the other libraries' private names that the source uses. Each may vanish in any release."""

import argparse
import ast
from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from sacrebleu.metrics import CHRF
from torch.nn.parallel import DistributedDataParallel
from transformers import Pipeline, PreTrainedConfig, PreTrainedModel, Trainer

import hf_lmtools

MAX_PRIVATE_NAMES = 15
# Each name has something that should have it, and the reason why no public name serves.
PRIVATE_NAMES = {
    "_attn_implementation": (PreTrainedConfig(), "There is a public setter but no getter."),
    "_push_from_checkpoint": (Trainer, "Trainer's own would upload pickles with local paths and tokens."),
    "_wrap_model": (Trainer, "Accelerate refuses DDP around a sharded LLM."),
    "_hf_hook": (add_hook_to_module(torch.nn.Identity(), ModelHook()), "It alone knows an offloaded layer's device."),
    "_set_params_and_buffers_to_ignore_for_model": (DistributedDataParallel, "DDP must leave out sharded weights."),
    "_forward_hooks": (
        torch.nn.Identity(),
        "A CUDA graph would skip a user's hooks, which cannot be listed otherwise.",
    ),
    "_forward_pre_hooks": (torch.nn.Identity(), "The same."),
    "_version": (torch.ones(1), "It shows any write to a weight, without reading the weight."),
    "_dynamo": (torch, "`torch.compiler.config` lacks the setting that makes graphs check for hooks."),
    "_flash_attention_forward": (torch.ops.aten, "`varlen_attn` takes shared key heads only in newer versions."),
    "_linear_pointwise": (torch.ops.mkldnn, "oneDNN's linear kernel has no public form."),
    "_reorder_linear_weight": (torch.ops.mkldnn, "Nor has its blocked layout."),
    "_extract_corpus_statistics": (CHRF, "A bootstrap needs each sentence's statistics."),
    "_compute_score_from_stats": (CHRF, "The same."),
    "_actions": (argparse.ArgumentParser(), "A parser's flags cannot be listed otherwise."),
}
# Every custom model or pipeline sets these, as Transformers' guides and its own models do.
SUBCLASS_HOOKS = {
    **dict.fromkeys(("_init_weights", "_tied_weights_keys", "_no_split_modules", "_supports_sdpa"), PreTrainedModel),
    **dict.fromkeys(("_can_record_outputs", "_keys_to_ignore_on_load_unexpected"), PreTrainedModel),
    **dict.fromkeys(("_forward", "_sanitize_parameters", "_load_processor", "_load_tokenizer"), Pipeline),
    **dict.fromkeys(("_load_image_processor", "_load_video_processor", "_load_feature_extractor"), Pipeline),
}
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_replace"}


def private_names_in_the_source():
    """Those that it reads without defining them, and those with which it overrides a library's own."""
    read, defined = set(), set()
    for path in Path(hf_lmtools.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.ClassDef(body=body):
                    targets = (
                        target for each in body for target in getattr(each, "targets", [getattr(each, "target", each)])
                    )
                    defined |= {getattr(each, "name", getattr(each, "id", "")) for each in targets}
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                    read.add(name)
                case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                    read.add(name)
                case ast.ImportFrom(module=module, names=names, level=0):
                    read |= {*module.split("."), *(each.name for each in names)}
    inherited = {
        name
        for base in (PreTrainedModel, Trainer, Pipeline, hf_lmtools.XBridgeProcessor.__bases__[-1])
        for name in dir(base)
    }
    names = (read - defined) | (defined & inherited)
    return {name for name in names if name.startswith("_") and not name.startswith("__")} - NAMED_TUPLE_METHODS


def test_the_list_is_whole_and_short():
    assert private_names_in_the_source() == PRIVATE_NAMES.keys() | SUBCLASS_HOOKS.keys()
    assert len(PRIVATE_NAMES) <= MAX_PRIVATE_NAMES


@pytest.mark.parametrize("name", [*PRIVATE_NAMES, *SUBCLASS_HOOKS])
def test_a_private_name_still_exists(name):
    owner = SUBCLASS_HOOKS.get(name) or PRIVATE_NAMES[name][0]
    if owner is torch.ops.mkldnn and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    assert hasattr(owner, name)
