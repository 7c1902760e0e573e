import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from hf_lmtools.runtime import onednn
from hf_lmtools.runtime.onednn import runs_onednn, with_blocked_weights

pytestmark = pytest.mark.skipif(not runs_onednn(torch.device("cpu")), reason="needs oneDNN on x86")


@pytest.fixture
def model():
    torch.manual_seed(0)
    with torch.no_grad():
        yield nn.Sequential(nn.Linear(300, 257), nn.Linear(257, 300, bias=False), nn.Linear(300, 4))


@pytest.mark.parametrize("shape", [(1, 300), (3, 1, 300), (2, 70, 300)])
def test_the_view_computes_the_same_from_one_copy_of_the_large_weights(model, shape):
    view, states = with_blocked_weights(model), torch.randn(shape)
    assert_close(view(states), model(states))
    assert view[0].forward.keywords["weight"] is with_blocked_weights(model)[0].forward.keywords["weight"]
    assert view[2] is model[2] and type(copy.deepcopy(model)[0]) is nn.Linear


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data[100, 100].add_(0.01),
        lambda model: model[1].weight.data.copy_(model[1].weight.roll(64, 1)),
        lambda model: model[0].bias.data.zero_(),
        lambda model: model.bfloat16(),
    ],
    ids=["one weight", "the columns' order", "a bias", "the type"],
)
def test_a_change_to_the_weights_is_followed(model, change):
    with_blocked_weights(model)
    change(model)
    states = torch.randn(3, 300).to(model[0].weight)
    assert_close(with_blocked_weights(model)(states), model(states), atol=2 * torch.finfo(states.dtype).eps, rtol=1e-4)


def test_the_copy_goes_with_the_model():
    gc.collect()
    before, model = len(onednn._copies), nn.Sequential(nn.Linear(256, 256))
    with_blocked_weights(model)
    assert len(onednn._copies) == before + 1
    del model
    assert len(onednn._copies) == before


@pytest.mark.parametrize("obstacle", ["hook", "patch", "autocast", "size", "float64", "switched off"])
def test_what_a_view_would_change_gets_the_model_itself(model, obstacle, monkeypatch):
    if obstacle == "hook":
        model[0].register_forward_hook(lambda *arguments: None)
    elif obstacle == "patch":
        model.forward = model[0].forward
    elif obstacle == "size":
        monkeypatch.setattr(onednn, "MAX_COPY_BYTES", model[0].weight.nbytes)
    elif obstacle == "float64":
        model.double()
    elif obstacle == "switched off":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.autocast("cpu", enabled=obstacle == "autocast"):
        assert with_blocked_weights(model) is model


@pytest.mark.parametrize("layer", [nn.Linear(13, 7), nn.Linear(13, 7, bias=False), Conv1D(7, 13)], ids=str)
def test_layers_give_the_same_through_onednn_and_keep_their_gradients(layer, monkeypatch):
    context = onednn.fast_linear(torch.device("cpu"))
    states, calls, linear = torch.randn(3, 31, 13), [], onednn.onednn_linear
    monkeypatch.setattr(onednn, "onednn_linear", lambda *args: calls.append(1) or linear(*args))
    expected = layer(states)
    with context:
        assert layer(states).requires_grad and not calls
        with torch.no_grad():
            assert_close(layer(states), expected)
    assert len(calls) == 1


def test_a_strided_input_is_read_rightly():
    layer, states = nn.Linear(13, 7), torch.randn(33, 3, 26).transpose(0, 1)[..., ::2]
    with torch.no_grad():
        expected = layer(states)
        with onednn.fast_linear(states.device):
            assert_close(layer(states), expected)
