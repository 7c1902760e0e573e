"""Tests that the models follow the conventions of Transformers, and that a checkpoint carries only plain code."""

import re

import pytest
import torch
from torch.testing import assert_close

from hf_lmtools.models.lmtools.executor import LMToolsExecutor
from hf_lmtools.runtime.lmtools import FastLMToolsExecutor
from tests import reference
from tests.models.lmtools.helpers import OBJECTIVES, POSITIONS, make_model, random_ids
from tests.tiny import ENGLISH, FRENCH, GERMAN, batch_of, gradients

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": GERMAN[0]}]


def test_a_checkpoint_carries_few_files_and_nothing_of_the_runtime(backbones, tmp_path):
    for folder, parts, most in ((tmp_path / "bridge", backbones.bridge(), 20), (tmp_path / "lm", [make_model()], 10)):
        for part in parts:
            part.save_pretrained(folder)
        code = [path.read_text() for path in folder.glob("*.py")]
        assert len(code) <= most
        assert not re.search(
            r"torch(\.\w+)*\._|torch\.ops|torch\.compile\(|CUDAGraph|\._(modules|parameters)", "".join(code)
        )


def test_masks_hold_0_and_1_and_ids_are_token_ids(backbones):
    _, processor = backbones.bridge()
    texts = [[" ".join(side[:2]), side[2]] for side in (GERMAN, ENGLISH, FRENCH)]
    batch = processor(
        texts[0], "de", "fr", english=texts[1], text_target=texts[2], context=[CHAT[:1], None], task="answer"
    )
    assert batch["sentence_ids"].max() == batch["english_segments"].max() == 2
    assert all(set(batch[name].unique().tolist()) <= {0, 1} for name in batch if name.endswith("mask"))
    assert all(batch[name].min() >= 0 for name in ("input_ids", "prompt_ids", "english_ids"))


@pytest.mark.parametrize("setup", [{}, {"translator": "t5"}, {"translator": None, "encoder": "xlmr"}], ids=str)
def test_the_encoder_and_the_decoder_are_the_modules_that_run(backbones, setup):
    model, processor = backbones.bridge(**setup)
    inputs = processor(GERMAN[0], "de")
    assert_close(model.get_encoder()(inputs.input_ids)[0], model.encode(inputs.input_ids, inputs.attention_mask))
    used = model.cross_attention if model.config.has_decoder else model.llm.model
    assert set(used.parameters()) <= set(model.get_decoder().parameters())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_forward_returns_logits_and_hidden_states_on_request(backbones, stage):
    model, processor = backbones.bridge()
    batch = batch_of(processor)
    (logits, states, _), is_answer = reference.llm_pass(model, batch), batch["shift_labels"] != -100
    plain, output = model.set_stage(stage)(**batch), model(**batch, output_hidden_states=True)
    assert plain.logits is None and model(**batch, skip_logits=False).hidden_states is None
    assert_close(output.loss, plain.loss)
    assert_close(output.logits[is_answer], torch.cat(logits), atol=1e-4, rtol=1e-4)
    assert_close(output.hidden_states[-2][is_answer], torch.cat(states), atol=1e-4, rtol=1e-4)
    if stage != 2:
        assert_close(
            torch.nn.functional.cross_entropy(output.decoder_logits.mT, batch["target_ids"]), plain.decoder_loss
        )


def test_without_labels_the_logits_are_those_of_the_answers_first_token(backbones):
    model, processor = backbones.bridge()
    inputs = processor(GERMAN, "de")
    first = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True).english_sequences
    assert torch.equal(model(**inputs).logits.argmax(-1), first)


@pytest.mark.parametrize(("side", "stage"), [("encoder", 2), ("decoder", 3)])
def test_one_side_of_stage_1_trains_as_that_sides_own_stage_does(backbones, side, stage):
    model, processor = backbones.bridge()
    expected = gradients(model.set_stage(stage), model(**batch_of(processor)).loss)
    assert_close(gradients(model.set_stage(1, side), model(**batch_of(processor)).loss), expected)
    with pytest.raises(ValueError, match="has no side"):
        model.set_stage(5 - stage, side)


def test_a_chat_template_gives_the_prompt_or_the_models_inputs(backbones):
    model, processor = backbones.bridge()
    prompt, other = processor.apply_chat_template([CHAT, CHAT[1:]])
    assert prompt == processor.apply_chat_template(CHAT) == other.replace("English.", "English.\nBe brief.")
    assert prompt.endswith(f"user\n{{source}}\n{GERMAN[0]}<|im_end|>\n<|im_start|>assistant\n")
    inputs = processor.apply_chat_template(
        CHAT, tokenize=True, add_generation_prompt=True, src_lang="de", tgt_lang="fr"
    )
    assert_close(dict(inputs), dict(processor(GERMAN[0], "de", "fr", context=[CHAT[:1]], task="answer")))
    assert len(model.generate(**inputs, max_new_tokens=2)) == 1
    for chat in ([], CHAT[:1], "Hallo"):
        with pytest.raises(ValueError, match="must end with"):
            processor.apply_chat_template(chat)


@pytest.mark.parametrize("positions", POSITIONS)
def test_the_causal_model_exports_and_compiles_whole_with_a_mask(positions):
    model, ids = make_model("causal", positions), random_ids(2, 9)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    program = torch.export.export(model, (), inputs).module()
    inputs["attention_mask"][0, :3] = 0
    assert_close(program(**inputs).logits, model(**inputs).logits)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids, inputs["attention_mask"]).logits, model(**inputs).logits)
    found, expected = (gradients(model, each.train()(**inputs, labels=ids).loss) for each in (compiled, model))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_small_models_own_code_gives_what_the_runtime_does(objective):
    model, ids, results = make_model(objective, head="corrected"), random_ids(3, 40), []
    mask, settings = (
        (torch.arange(40) >= torch.tensor([[0], [3], [6]])).long(),
        {"max_new_tokens": 14, "do_sample": False},
    )
    for model.model.executor in (FastLMToolsExecutor(), LMToolsExecutor()):
        torch.manual_seed(0)
        results.append(gradients(model, model(ids, mask, labels=ids).loss))
        for use_cache in () if objective == "masked" else (True, False):
            results[-1][use_cache] = model.generate(ids, attention_mask=mask, **settings, use_cache=use_cache)
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_hidden_states_and_attentions_get_gradients_from_the_logits():
    model = make_model()
    model.set_attn_implementation("eager")
    output = model(random_ids(1, 5), output_hidden_states=True, output_attentions=True)
    assert all(
        each.any()
        for each in torch.autograd.grad(output.logits[0, -1, 0], (output.hidden_states[0], output.attentions[0]))
    )
