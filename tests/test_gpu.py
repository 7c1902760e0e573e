"""The paths that only a GPU takes, each against the plain one."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, pipeline

from hf_lmtools import LMRecipe, Phase, Recipe, WarmStart, log_likelihood, train_bridge, train_lm
from hf_lmtools.models.common.loading import weight_checksum
from hf_lmtools.models.common.padding import pad_ids
from hf_lmtools.runtime import fallback
from hf_lmtools.runtime.cuda_graphs import CUDA_GRAPHS, Replay
from tests import reference
from tests.models.lmtools.helpers import OBJECTIVES, POSITIONS, make_model, random_ids
from tests.tiny import ENGLISH, GERMAN, LLMS, TRANSLATORS, batch_of, gradients, write_corpus

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
# `scripts/check_gpu --cpu` runs most of these on a CPU, which shows that they still fit the package.
pytestmark = [] if os.environ.get("BENCHMARK_TINY") else needs_gpu


def on_gpu(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def relative_error(found, expected):
    found, expected = (
        torch.cat([each.flatten().float().cpu() for each in side.values()]) for side in (found, expected)
    )
    return float((found - expected).norm() / expected.norm())


@pytest.fixture
def captures(monkeypatch):
    calls, capture = [], Replay._capture
    monkeypatch.setattr(Replay, "_capture", lambda *arguments: calls.append(capture(*arguments)))
    return calls


@pytest.mark.parametrize("translator", ["nllb", "mbart", "t5"])
def test_a_bridges_gradients_in_fp32(backbones, translator):
    model, processor = backbones.bridge(translator)
    expected = gradients(model, reference.stage_losses(model, batch_of(processor), 1)["loss"])
    assert relative_error(gradients(model.to(DEVICE), model(**on_gpu(batch_of(processor))).loss), expected) < 1e-3


@pytest.mark.parametrize("compile", [False, True])
def test_flash_attention_on_packed_rows_is_as_exact_as_padded_bf16(backbones, compile):
    model, processor = backbones.bridge()
    expected = gradients(model, reference.stage_losses(model, batch_of(processor), 1)["loss"])
    model, batch = backbones.bridge(dtype=torch.bfloat16)[0].to(DEVICE), on_gpu(batch_of(processor))
    model.compiling.enabled = compile
    packed = relative_error(gradients(model, model(**batch).loss), expected)
    for backbone in (model.llm, model.translator):
        backbone.set_attn_implementation("sdpa")
    model.compiling.enabled = False
    padded = relative_error(gradients(model, model(**batch).loss), expected)
    assert packed < 2 * padded < 0.5, (packed, padded)


@pytest.mark.parametrize(("llm", "compile"), [*((name, False) for name in LLMS), ("llama", True), ("gemma3", True)])
def test_a_bridge_generates_what_it_does_on_a_cpu(backbones, monkeypatch, captures, llm, compile):
    monkeypatch.setattr("hf_lmtools.runtime.kv_cache.MAX_ROOM", 8)
    model, processor = backbones.bridge(llm=llm)
    inputs = processor(GERMAN[:3], "de", tgt_langs=["fr", "de"])
    settings = {"max_new_tokens": 30, "return_dict_in_generate": True, "decoder_kwargs": {"max_new_tokens": 10}}
    expected = model.generate(**inputs, **settings)
    model.compiling.enabled = compile
    found = model.to(DEVICE).generate(**on_gpu(inputs), **settings)
    assert_close(dict(found), dict(expected), atol=5e-3, rtol=1e-3, check_device=False)
    assert len(captures) >= (3 if llm in ("llama", "qwen2", "gemma3") else 1) * ON_GPU


@pytest.mark.parametrize("translator", TRANSLATORS)
def test_translation_equals_the_stock_loop_while_rows_leave(backbones, monkeypatch, translator):
    monkeypatch.setattr("hf_lmtools.runtime.decoding.FREE_GPU_ROWS", 1)
    model, processor = backbones.bridge(translator)
    inputs = on_gpu(processor.translator_vocabulary.translation_inputs(GERMAN, ["de"] * 8, ["fr"] * 8))
    assert torch.equal(
        model.to(DEVICE).translate(**inputs), model.translate(**inputs, return_dict_in_generate=True).sequences
    )


@needs_gpu
def test_a_function_that_waits_for_the_gpu_is_not_captured(captures):
    replay = partial(Replay(), lambda value: value * value.item())
    assert [float(replay(torch.tensor(float(n), device="cuda"))) for n in range(6)] == [n * n for n in range(6)]
    assert not captures


def test_threads_generate_at_once_and_memory_does_not_grow(backbones):
    model, processor = backbones.bridge()
    model.to(DEVICE)

    def answer(text):
        return model.generate(**on_gpu(processor([text], "de", "fr")), max_new_tokens=12).tolist()

    expected, reserved = [answer(text) for text in GERMAN], torch.cuda.memory_reserved()
    assert [answer(text) for text in GERMAN] == expected and torch.cuda.memory_reserved() <= reserved + 2**22
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(answer, GERMAN)) == expected


@needs_gpu
def test_default_batches_grow_with_the_cards_memory_and_give_the_same_answers(backbones, monkeypatch):
    model, processor = backbones.bridge()
    pipe, sizes = pipeline("xbridge", model=model.to(DEVICE), processor=processor), set()
    model.llm.lm_head.register_forward_hook(lambda module, inputs, logits: sizes.add(len(logits)))
    options = {"src_lang": "de", "tgt_lang": "fr", "route": "mappings", "task": "answer", "max_new_tokens": 4}
    answers = pipe(GERMAN * 80, **options)
    assert max(sizes) == 512
    sizes.clear()
    monkeypatch.setattr("hf_lmtools.runtime.batching.GPU_MEMORY_SHARE", 1e-6)
    assert pipe(GERMAN * 80, **options) == answers and max(sizes) == 32


def test_a_bridge_trains_and_answers_with_default_settings(backbones, tmp_path):
    phase, folder = Phase(batch_size=4, max_steps=4, state_passes=2), str(tmp_path / "out")
    brief = {"stage1": phase, "stage1_decoder": phase, "warm_start": WarmStart(encoder_steps=3, decoder_steps=3)}
    recipe = Recipe(folder, backbones["llama"], ["de", "fr"], backbones["nllb"], data=write_corpus(tmp_path), **brief)
    assert train_bridge(recipe).model.llm.device.type == DEVICE
    answers = pipeline("xbridge", model=folder)(GERMAN, src_lang="de", tgt_lang="fr", max_new_tokens=8)
    assert len(answers) == len(GERMAN) and all(answer["generated_text"] for answer in answers)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_compiled_layers_with_flex_attention_give_the_plain_gradients(objective):
    model, ids, found = make_model(objective, head="corrected").to(DEVICE).train(), random_ids(2, 300).to(DEVICE), []
    positions = torch.cat([torch.arange(length) for length in (130, 7, 163)]).to(DEVICE).expand(2, -1)
    for model.model.compiling.enabled in (False, True):
        torch.manual_seed(0)
        found.append(gradients(model, model(ids, position_ids=positions, labels=ids).loss))
    assert relative_error(*found) < 1e-3


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(("objective", "block"), [("causal", 4), ("block_diffusion", 4), ("block_diffusion", None)])
@pytest.mark.parametrize("lengths", [(3, 6), (1, 2), (9, 1)])
def test_a_small_model_generates_what_it_does_on_a_cpu(monkeypatch, captures, objective, block, positions, lengths):
    monkeypatch.setattr("hf_lmtools.runtime.kv_cache.MAX_ROOM", 8)
    model = make_model(objective, positions, block_size=block)
    ids, mask = pad_ids([random_ids(length) for length in lengths], 0, left=True)
    settings = {"max_new_tokens": 30, "do_sample": False} | ({} if objective == "causal" else {"order": "confidence"})
    expected = model.generate(ids, attention_mask=mask, **settings)
    assert torch.equal(
        model.to(DEVICE).generate(ids.to(DEVICE), attention_mask=mask.to(DEVICE), **settings).cpu(), expected
    )
    assert captures or not ON_GPU


def test_a_checksum_is_what_it_is_on_a_cpu():
    layer = torch.nn.Linear(3000, 3000)
    layer.weight.data.abs_()  # so that the sums overflow
    assert weight_checksum(layer) == weight_checksum(layer.to(DEVICE))


def test_a_users_hook_sees_every_step():
    model, calls = make_model().to(DEVICE), []
    model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    model.generate(random_ids(1, 3).to(DEVICE), max_new_tokens=10)
    assert len(calls) == 10


def test_a_small_model_learns_with_default_settings(tmp_path):
    result = train_lm(LMRecipe(str(tmp_path), ENGLISH * 50, vocab_size=300, sequence_length=32, max_steps=40))
    assert result.model.device.type == DEVICE and result.scores["perplexity"] < 3
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("budget", "compile"), [(128, False), (255, False), (255, True)])
def test_a_likelihood_is_what_it_is_on_a_cpu(objective, budget, compile):
    model, texts = make_model(objective, block_size=8, bos_token_id=0), [random_ids(length) for length in (3, 70)]
    expected, model.model.compiling.enabled = log_likelihood(model, texts, block_size=8, budget=budget), compile
    found = log_likelihood(model.to(DEVICE), texts, block_size=8, budget=budget)
    assert [found.lower, found.upper] == pytest.approx([expected.lower, expected.upper], abs=1e-4 * 73)


@needs_gpu
def test_a_bridge_trains_and_answers_in_float16(backbones, tmp_path):
    phase, folder = Phase(batch_size=4, max_steps=12, state_passes=2), str(tmp_path / "out")
    brief = {"stage1": phase, "stage1_decoder": phase, "warm_start": WarmStart(encoder_steps=3, decoder_steps=3)}
    sources = {"llm": backbones["llama"], "translator": backbones["nllb"], "data": write_corpus(tmp_path)}
    result = train_bridge(Recipe(folder, languages=["de"], dtype="float16", route_rows=0, **sources, **brief))
    assert result.model.llm.dtype == torch.float16 and result.model.encoder_mapping.boundary.any()
    assert pipeline("xbridge", model=folder)(GERMAN[0], src_lang="de", route="mappings")[0]["generated_text"]


def test_a_bridge_trains_in_bf16_where_torch_has_no_flash_kernel(backbones, monkeypatch):
    model, processor = backbones.bridge(dtype=torch.bfloat16)
    batch = on_gpu(batch_of(processor))
    expected = model.to(DEVICE)(**batch).loss.item()
    monkeypatch.setattr("hf_lmtools.runtime.packing.HAS_FLASH_KERNEL", False)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", None)
    assert model(**batch).loss.item() == pytest.approx(expected, rel=0.05)


def test_an_mdlm_fills_its_canvases_as_on_a_cpu():
    model, ids = make_model("block_diffusion", block_size=None, canvas_length=8), random_ids(2, 3)
    settings = {"max_new_tokens": 12, "do_sample": False, "order": "confidence"}
    expected = model.generate(ids, **settings)
    assert torch.equal(model.to(DEVICE).generate(ids.to(DEVICE), **settings).cpu(), expected)


@needs_gpu
def test_a_capture_that_fails_falls_back_to_plain_steps(monkeypatch):
    model, ids = make_model().to(DEVICE), random_ids(2, 3).to(DEVICE)
    expected = model.generate(ids, max_new_tokens=10)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert torch.equal(model.generate(ids, max_new_tokens=10), expected)
    fallback.turned_off.remove(CUDA_GRAPHS)
