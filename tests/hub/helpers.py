import tarfile
from pathlib import Path

import torch

from hf_lmtools import LMToolsForSequenceClassification, XBridgeForConditionalGeneration, XBridgeProcessor
from tests.hub.outputs import BRIDGE
from tests.models.lmtools.helpers import make_config, make_model

HOSTED = {"translator": "makers/translator", "llm": "makers/llm"}


def small_models(**fields):
    """One of each class, with each kind of head and of positions among them."""
    torch.manual_seed(0)
    models = [
        LMToolsForSequenceClassification(make_config(**fields)).eval(),
        make_model("causal", "rotary", "corrected", **fields),
        make_model("masked", "learned", "untied", **fields),
        make_model("block_diffusion", "sinusoidal", "tied", **fields),
        make_model("block_diffusion", **fields).model,
    ]
    return {type(model).__name__: (model,) for model in models}


def hosted_bridge(backbones):
    """The tests' usual bridge, on the loopback Hub's copies of its backbones."""
    model = XBridgeForConditionalGeneration.from_backbones(**HOSTED, dtype=torch.float32, languages=["de", "fra_Latn"])
    model.load_state_dict(backbones.bridge()[0].state_dict())
    return model, XBridgeProcessor.from_backbones(**HOSTED)


def first_release_code(family):
    """Returns the Python files that the first release put into an `xbridge` or `lmtools` checkpoint, by name."""
    with tarfile.open(Path(__file__).with_name("first_release_code.tar.xz")) as archive:
        members = [member for member in archive if member.name.startswith(family)]
        return {Path(member.name).name: archive.extractfile(member).read() for member in members}


def every_model(backbones):
    return {BRIDGE: hosted_bridge(backbones), **small_models()}
