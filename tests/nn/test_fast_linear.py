import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from hf_lmtools.nn import fast_linear


@pytest.mark.parametrize("layer", [nn.Linear(13, 7), nn.Linear(13, 7, bias=False), Conv1D(7, 13)], ids=str)
def test_layers_give_the_same_through_onednn_and_keep_their_gradients(layer, monkeypatch):
    if not isinstance(context := fast_linear.fast_linear(torch.device("cpu")), fast_linear._OneDNNLinear):
        pytest.skip("needs oneDNN on x86")
    states, calls, linear = torch.randn(3, 31, 13), [], fast_linear.onednn_linear
    monkeypatch.setattr(fast_linear, "onednn_linear", lambda *args: calls.append(1) or linear(*args))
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
        with fast_linear.fast_linear(states.device):
            assert_close(layer(states), expected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_for_a_gpu_a_layer_of_odd_width_is_computed_wider(has_bias):
    layer, states = nn.Linear(16, 13, has_bias), torch.randn(2, 300, 16)
    with fast_linear.fast_linear(torch.device("cuda")):
        found = layer(states)
    assert_close(found, layer(states))
    assert found.stride(1) == 16
