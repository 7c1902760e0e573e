"""On a CPU, a stand-in takes the place of CUDA's graphs. `scripts/check_gpu` runs these with the real ones."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from hf_lmtools.runtime import stack_graphs
from tests.tiny import ENGLISH, FRENCH, GERMAN, gradients


class RerunningPool:
    """Like a graph, it leaves each result where the first one was."""

    def __init__(self, device):
        pass

    def capture(self, function):
        output, grad_mode = function(), torch.is_grad_enabled()

        def replay():
            with torch.set_grad_enabled(grad_mode):
                results = function()
            for target, source in zip(tree_leaves(output), tree_leaves(results), strict=True):
                target.data.copy_(source)

        return replay, output


@pytest.fixture
def replays(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(stack_graphs, "DEVICES", ("cpu",))
        monkeypatch.setattr(stack_graphs, "GraphPool", RerunningPool)
        monkeypatch.setattr("hf_lmtools.runtime.compiling.compiled", lambda function, *_: function)
        monkeypatch.setattr("hf_lmtools.runtime.cross_entropy.compiled", lambda function, **_: function)
    monkeypatch.setattr(stack_graphs, "TOKEN_STEP", 31)
    calls, run = [], stack_graphs._Passes.run_forward
    monkeypatch.setattr(stack_graphs._Passes, "run_forward", lambda *arguments: calls.append(run(*arguments)))
    return calls


@pytest.fixture
def model_and_batches(backbones):
    model, processor = backbones.bridge()
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    parts = slice(0, 3), slice(2, None, -1), slice(0, 8), slice(5, 6)
    batches = (processor(GERMAN[part], "de", "fr", english=ENGLISH[part], text_target=FRENCH[part]) for part in parts)
    return model, [batch.to(model.device) for batch in batches]


def one_at_a_time(model, batches):
    for batch in batches[:-1]:
        model(**batch).loss.backward()
    return model(**batches[-1]).loss


def all_forward_passes_first(model, batches):
    return sum((index + 1) * model(**batch).loss for index, batch in enumerate(batches))


def backward_twice(model, batches):
    (loss := model(**batches[0]).loss).backward(retain_graph=True)
    return loss


def after_the_weights_change(model, batches):
    model(**batches[0]).loss.backward()
    for weight in model.cross_attention.parameters():
        weight.data = -weight.data
    loss = model(**batches[0]).loss
    loss.backward()
    for weight in model.cross_attention.parameters():
        weight.data.neg_()
    return model(**batches[0]).loss


@pytest.mark.parametrize("loop", [one_at_a_time, all_forward_passes_first, backward_twice, after_the_weights_change])
def test_replayed_layers_give_the_plain_gradients(model_and_batches, replays, loop):
    (model, batches), found = model_and_batches, []
    model.set_stage(3)
    for model.compiling.enabled in (False, True):
        model.zero_grad()
        loop(model, batches).backward()
        found.append({name: each.grad for name, each in model.named_parameters() if each.requires_grad})
    assert replays
    assert_close(*found, atol=1e-4, rtol=1e-3)


def test_a_users_hook_turns_the_graphs_off(model_and_batches, replays):
    (model, batches), calls = model_and_batches, []
    model.set_stage(2).compiling.enabled = True
    model.get_encoder().layers[0].register_forward_hook(lambda *_: calls.append(1))
    gradients(model, model(**batches[0]).loss)
    assert calls == [1] and not replays
