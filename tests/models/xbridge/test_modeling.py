import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hf_lmtools import XBridgeConfig, XBridgeForConditionalGeneration
from tests import reference
from tests.tiny import ENGLISH, FRENCH, GERMAN, LLMS, ROWS, TRANSLATORS, batch_of, gradients

PAPER = {"embedding_scale": 1.0, "num_prompt_offsets": 0, "decoder_reads_tokens": False}
SETUPS = [
    *({"llm": llm} for llm in LLMS),
    *({"translator": translator} for translator in TRANSLATORS[1:]),
    {"encoder": "xlmr"},
    {"encoder": "mt5", "translator": "t5"},
    {"llm_layer": -1},
    PAPER,
]


def assert_matches_reference(model, batch, stage):
    output, expected = model(**batch), reference.stage_losses(model, batch, stage)
    assert_close(dict(output), expected)
    found, wanted = gradients(model, output.loss), gradients(model, expected["loss"])
    for name, gradient in wanted.items():
        assert_close(found[name], gradient, rtol=0, atol=1e-6 + 1e-4 * float(gradient.abs().max()), msg=name)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_losses_and_gradients_equal_the_reference_in_every_stage(backbones, executor, setup):
    model, processor = backbones.bridge(**setup)
    for stage in (1, 2, 3):
        assert_matches_reference(model.set_stage(stage).train(), batch_of(processor, ROWS[:4]), stage)


@pytest.mark.parametrize("template", ["{source}", "Q: {text}\n{source}", "<|im_start|>{source} says {text}."])
def test_prompts_with_no_shared_start_or_with_the_typed_text(backbones, template):
    model, processor = backbones.bridge()
    processor.prompts["translate"] = template
    assert_matches_reference(model, batch_of(processor, ROWS[:4]), 1)


@pytest.mark.parametrize("setup", [{"use_decoder": False}, {"translator": None, "encoder": "xlmr"}], ids=str)
def test_a_bridge_without_a_decoder_has_only_the_english_loss(backbones, setup):
    model, processor = backbones.bridge(**setup)
    assert_matches_reference(model, batch_of(processor), 1)
    with pytest.raises(ValueError, match="has none"):
        model.set_stage(3)


def test_an_llm_whose_head_we_do_not_know_keeps_its_own(backbones, monkeypatch):
    monkeypatch.setattr("hf_lmtools.runtime.heads.head_of", lambda llm: llm.lm_head)
    model, processor = backbones.bridge(llm="granite")
    assert not model.executor.head_is_separable
    assert_matches_reference(model, batch_of(processor), 1)


def test_an_unfrozen_llm_gets_the_reference_gradient(backbones):
    model, processor = backbones.bridge()
    model.llm.requires_grad_()
    assert_matches_reference(model, batch_of(processor), 1)


def test_the_fused_attention_that_gpus_and_long_rows_use(backbones, monkeypatch):
    monkeypatch.setattr("hf_lmtools.runtime.packing.MIN_ROW_LENGTH", 10**4)
    monkeypatch.setattr("hf_lmtools.runtime.attention.MAX_MATMUL_LENGTH", 0)
    model, processor = backbones.bridge()
    assert_matches_reference(model, batch_of(processor), 1)


@pytest.mark.parametrize("length", [10**4, 0], ids=["all rows at once", "row by row"])
def test_both_cpu_attention_paths(backbones, monkeypatch, length):
    monkeypatch.setattr("hf_lmtools.runtime.packing.MIN_ROW_LENGTH", length)
    monkeypatch.setattr("hf_lmtools.runtime.row_attention.TILE_LENGTH", 4)
    model, processor = backbones.bridge()
    assert_matches_reference(model, batch_of(processor), 1)


def test_compiled_layers_give_the_same_losses_and_text_from_graphs_that_fit_all_sizes(backbones, monkeypatch):
    monkeypatch.setattr("hf_lmtools.runtime.onednn.MIN_WEIGHTS", 0)
    model, processor = backbones.bridge()
    inputs = processor(GERMAN[:3], "de", "fr")
    expected, model.compiling.enabled = model.generate(**inputs, max_new_tokens=20), True
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        for rows in (ROWS, ROWS[:5]):
            assert_matches_reference(model, batch_of(processor, rows), 1)
        assert torch.equal(model.generate(**inputs, max_new_tokens=20), expected)
        graphs = counters["stats"]["unique_graphs"]
        assert_matches_reference(model, batch_of(processor, ROWS[2:]), 1)
        assert counters["stats"]["unique_graphs"] == graphs > 0


def test_the_translators_layers_see_no_padding(backbones):
    model, processor = backbones.bridge()
    batch, stacks = batch_of(processor), model.translator.model
    read, written = (record_inputs(stack.layers[0].fc1) for stack in (stacks.encoder, stacks.decoder))
    model(**batch)
    assert [shape.numel() for shape in read] == [batch[f"{side}attention_mask"].sum() for side in ("", "english_")]
    assert [shape.numel() for shape in written] == [(batch["target_ids"] != -100).sum() + len(ROWS)]


def test_a_one_token_answer_in_a_batch_of_one(backbones):
    model, processor = backbones.bridge()
    assert_matches_reference(model, batch_of(processor, [ROWS[0] | {"english": "A", "target": "U"}]), 1)


def record_inputs(module):
    shapes = []
    module.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape[:-1]))
    return shapes


@pytest.mark.parametrize("llm", ["llama", "qwen2", "gemma3", "gpt2"])
def test_the_llm_sees_no_padding_and_the_head_only_labelled_positions(backbones, llm):
    model, processor = backbones.bridge(llm=llm)
    batch = batch_of(processor)
    mlp = next(module for name, module in model.llm.named_modules() if name.endswith(".mlp"))
    body, head = record_inputs(mlp), record_inputs(model.llm.lm_head)
    model(**batch)
    labelled = int((batch["shift_labels"] != -100).sum())
    shared = int(batch["prompt_token_types"][0][batch["prompt_attention_mask"][0] == 1].nonzero()[0])
    tokens = int(batch["prompt_attention_mask"].sum()) + labelled - len(ROWS)
    assert body == [(1, tokens - shared * (len(ROWS) - 1))]
    assert head == [(1, labelled)]


def test_stage_3_runs_neither_the_last_layer_nor_the_head_nor_backward_through_the_llm(backbones):
    model, processor = backbones.bridge()
    calls = [record_inputs(module) for module in (model.llm.model.layers[-1], model.llm.lm_head)]
    tracked = []
    model.llm.model.layers[0].register_forward_hook(lambda module, args, output: tracked.append(output.requires_grad))
    model.set_stage(3)(**batch_of(processor)).loss.backward()
    assert calls == [[], []]
    assert tracked == [False]


@pytest.mark.parametrize("translator", ["nllb", "mbart", "t5"])
def test_bf16_backbones_give_nearly_the_fp32_loss_and_fp32_gradients(backbones, translator):
    exact, processor = backbones.bridge(translator)
    model, _ = backbones.bridge(translator, dtype=torch.bfloat16)
    loss = model(**batch_of(processor)).loss
    assert_close(loss, exact(**batch_of(processor)).loss, rtol=0.02, atol=0)
    assert {gradient.dtype for gradient in gradients(model, loss).values()} == {torch.float32}


def test_frozen_parts_stay_in_eval_mode(backbones):
    model, processor = backbones.bridge()
    model.train()
    assert model.training and not model.llm.training and not model.translator.training
    assert model(**batch_of(processor)).loss == model(**batch_of(processor)).loss


@pytest.mark.parametrize("llm_name", ["llama", "bloom"])
def test_a_live_llm_stays_causal(backbones, llm_name):
    """A composite config resets the attention implementation of the configs that it is given."""
    llm = AutoModelForCausalLM.from_pretrained(backbones[llm_name])
    translator = AutoModelForSeq2SeqLM.from_pretrained(backbones["nllb"])
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    before = llm(ids).logits
    XBridgeConfig(text_config=llm.config, translator_config=translator.config)
    model = XBridgeForConditionalGeneration.from_backbones(translator=translator, llm=llm)
    after = model.llm(ids).logits
    assert_close(after, before)
    assert_close(after[0, :-1], after[1, :-1])


def test_mistakes_name_their_remedy(backbones):
    model, processor = backbones.bridge()
    with pytest.raises(ValueError, match="english="):
        model.train()(**processor(GERMAN, "de", "fr"))
    with pytest.raises(ValueError, match=r"text_target=.*set_stage\(2\)"):
        model(**processor(GERMAN, "de", english=ENGLISH))
    with pytest.raises(ValueError, match="1, 2 or 3"):
        model.set_stage(4)
    batch = processor(GERMAN, "de", "fr", english=ENGLISH, text_target=FRENCH)
    with pytest.raises(ValueError, match="for stage 3"):
        model(**batch, llm_states=model.answer_states(**batch))


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"translator": "mt5"}, "pass it as `encoder=`"),
        ({"llm": "nllb"}, "cannot be the LLM"),
        ({"translator": None}, "`translator=` or an `encoder=`"),
        ({"llm_layer": -9}, "-3 to -1"),
        ({"transport_weight": 1}, "transport_weight"),
    ],
)
def test_unfit_backbones_and_options_are_refused(backbones, setup, message):
    with pytest.raises(ValueError, match=message):
        backbones.bridge(**setup)
