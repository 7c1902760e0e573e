"""A fast path that fails or disagrees on its first use gives one warning, and the plain path's result."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from hf_lmtools import log_likelihood
from hf_lmtools.runtime import compiling, fallback, kv_cache, lmtools, onednn, packing, xbridge
from tests.models.lmtools.helpers import make_model, random_ids
from tests.tiny import GERMAN, batch_of, gradients


@pytest.fixture
def warned(monkeypatch):
    messages = []
    monkeypatch.setattr(fallback.logger, "warning", messages.append)
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(packing, "MIN_ROW_LENGTH", 0)
    yield messages
    fallback.turned_off.clear()


def bridge_training(backbones):
    model, processor = backbones.bridge()
    return lambda: gradients(model, model(**batch_of(processor)).loss)


def bridge_generation(backbones):
    model, processor = backbones.bridge()
    return lambda: model.generate(
        **processor(GERMAN[:3], "de", "fr"), max_new_tokens=6, decoder_kwargs={"max_new_tokens": 6}
    )


def small_generation(objective, backbones):
    settings = {"max_new_tokens": 12, "do_sample": False} | ({} if objective == "causal" else {"order": "confidence"})
    return partial(make_model(objective).generate, random_ids(2, 5), **settings)


def scoring(backbones):
    model, ids = make_model("causal", bos_token_id=0), random_ids(8, 12)
    return lambda: log_likelihood(model, ids).lower


# The job, what is broken, and the paths that should be turned off for it.
FAULTS = {
    "packed attention": (bridge_training, packing, "row_attention", 1),
    "packed layers": (bridge_training, xbridge.FastXBridgeExecutor, "_run_packed", 2),
    "a bridge's loops": (bridge_generation, kv_cache.DecodeRunner, "__call__", 2),
    "the causal loop": (partial(small_generation, "causal"), kv_cache.DecodeRunner, "__call__", 1),
    "the block cache": (partial(small_generation, "block_diffusion"), lmtools.FastBlockDecoder, "read", 1),
    "blocked weights": (bridge_generation, onednn, "onednn_linear", 1),
    "oneDNN in scoring": (scoring, onednn, "onednn_linear", 1),
}


def negated(output):
    return tuple(map(negated, output)) if isinstance(output, tuple) else -output


@pytest.mark.parametrize("how", ["fails", "disagrees"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_path_is_left_with_one_warning(backbones, monkeypatch, warned, fault, how):
    make_job, owner, name, paths = FAULTS[fault]
    if owner is onednn and not onednn.runs_onednn(torch.device("cpu")):
        pytest.skip("needs oneDNN on x86")
    job, original = make_job(backbones), getattr(owner, name)
    expected = job()
    monkeypatch.setattr(fallback, "_passed", set())
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: negated(original(*args, **kwargs)) if how == "disagrees" else 1 / 0
    )
    for _ in range(2):
        assert_close(job(), expected, atol=1e-3, rtol=1e-3)
    assert len(warned) == len(set(warned)) == paths
    assert all(("ZeroDivisionError" if how == "fails" else "off by") in message for message in warned)


@pytest.mark.parametrize("how", ["fails", "disagrees"])
def test_a_broken_compiler_is_left_with_one_warning(backbones, monkeypatch, warned, how):
    def backend(graph, inputs):
        if how == "fails":
            raise FileNotFoundError("gcc")
        return lambda *args: negated(graph(*args))

    model, processor = backbones.bridge()
    expected, model.compiling.enabled = model(**batch_of(processor)).loss, True
    monkeypatch.setattr(fallback, "_passed", {each for each in fallback._passed if each[0] != compiling.COMPILING})
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        assert_close(model(**batch_of(processor)).loss, expected)
    torch.compiler.reset()
    assert len(warned) == 1 and "torch.compile" in warned[0] and not model.compiling.is_on(model.device)


def test_the_check_draws_no_random_number_and_takes_dropout_for_no_fault(warned):
    torch.manual_seed(0)
    expected, draw = torch.rand(3), partial(torch.rand, 50)
    torch.manual_seed(0)
    assert fallback.works("Drawing", None, draw, draw) and torch.equal(torch.rand(3), expected) and not warned


def test_a_mistake_in_the_input_is_raised_and_blames_no_fast_path(warned, monkeypatch):
    monkeypatch.setattr(fallback, "_passed", set())
    with pytest.raises(IndexError):
        make_model().generate(torch.tensor([[10**6]]), max_new_tokens=2)
    assert not warned


def test_flex_attention_passes_its_check(monkeypatch, warned):
    monkeypatch.setattr(fallback, "_passed", set())
    places = make_model().model.locate(random_ids(2, 9), None, torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]] * 2))
    with torch.compiler.set_stance("force_eager"):
        assert lmtools._flex_works(lmtools.AttentionPattern(places, 2, None, None, False))
    assert ("FlexAttention", None) in fallback._passed
