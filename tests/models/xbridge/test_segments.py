from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModel

from hf_lmtools import XBridgeProcessor, count_loss_items
from hf_lmtools.models.xbridge.generation_xbridge import Prompt
from hf_lmtools.models.xbridge.vocabularies import token_range
from tests import reference
from tests.tiny import ENGLISH, FRENCH, GERMAN, ROWS, batch_of, gradients, weights

LONG = {
    "source": f"{GERMAN[0]} {GERMAN[4]}\n- {GERMAN[7]}",
    "src_lang": "de",
    "english": f"{ENGLISH[0]} {ENGLISH[4]}\n\n1. {ENGLISH[7]}\n417",
    "target": f"{FRENCH[0]} {FRENCH[4]}\n\n1. {FRENCH[7]}\n417",
    "tgt_lang": "fr",
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes"},
]


@pytest.mark.parametrize("options", [{}, {"translator": "t5"}, {"encoder": "xlmr"}], ids=str)
def test_each_sentence_is_encoded_as_if_alone(backbones, options):
    model, processor = backbones.bridge(**options)
    inputs = processor([LONG["source"], GERMAN[1]], "de")
    states = model.encode(inputs.input_ids, inputs.attention_mask, inputs.sentence_ids)[inputs.attention_mask == 1]
    alone = (processor(GERMAN[index], "de") for index in (0, 4, 7, 1))
    expected = torch.cat([model.encode(each.input_ids, each.attention_mask)[0] for each in alone])
    assert_close(states, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("translator", ["nllb", "t5"])
def test_losses_over_segments_equal_the_reference(backbones, translator):
    model, processor = backbones.bridge(translator=translator)
    processor.task = "answer"
    batch = batch_of(processor, [ROWS[0], LONG, ROWS[1] | {"context": CHAT}])
    said = [
        processor.tokenizer.decode(batch["shift_labels"][1, start:end]).strip()
        for start, end in batch["segment_spans"][1]
    ]
    assert said == [ENGLISH[0], ENGLISH[4], ENGLISH[7]] and count_loss_items([batch])[2] == 5
    found, expected = model(**batch), reference.stage_losses(model, batch, 1)
    assert_close(dict(found), expected, atol=1e-4, rtol=1e-4)
    assert_close(gradients(model, found.loss), gradients(model, expected["loss"]), atol=2e-3, rtol=2e-3)


def test_the_papers_processor_takes_whole_texts(backbones):
    processor = XBridgeProcessor.from_backbones(backbones["nllb"], backbones["llama"], split_sentences=False)
    batch = batch_of(processor, [LONG])
    assert batch["sentence_ids"].max() == 1 and "segment_spans" not in batch
    with pytest.raises(ValueError, match=r"too long.*the limit is 96\. Split it"):
        processor(GERMAN[0] * 9, "de")


def test_a_lora_changes_only_the_mappings_route_and_is_saved_without_the_llm(backbones, tmp_path):
    model, processor = backbones.bridge()
    batch, before, size = batch_of(processor), weights(model.llm), len(model.state_dict())
    plain = model(**batch).llm_loss
    assert_close(model.add_llm_lora(r=2)(**batch).llm_loss, plain)
    model(**batch).loss.backward()
    torch.optim.SGD(model.llm_lora.parameters(), lr=0.01).step()
    adapted = model(**batch).llm_loss
    assert adapted < plain and len(model.state_dict()) == size + 2 * 7 * 3
    assert_close(weights(model.llm), before, atol=0, rtol=0)
    assert model.llm_for(Prompt.pop_from(dict(processor.for_bare_llm(["Hi"], ["en"], ["en"], "answer")))) is model.llm
    assert not any(weight.requires_grad for weight in model.set_stage(3).llm_lora.parameters())

    model.set_stage(1).save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert not loaded.config.backbones["llm"]["bundled"]
    assert_close(loaded(**batch).llm_loss, adapted, atol=0, rtol=0)
    output = loaded.generate(**batch, max_new_tokens=4, return_dict_in_generate=True)
    answers = output.english_sequences.masked_fill(~output.english_mask, -100)
    forced = model.answer_states(**dict(batch) | {"labels": answers, "shift_labels": answers})
    assert_close(output.llm_states[output.english_mask], forced, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("settings", [{"rank": 2}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}])
def test_lora_settings_that_do_not_fit_are_refused(backbones, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        backbones.bridge()[0].add_llm_lora(**settings)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.integers(0, 9), st.integers(1, 20))
def test_a_range_of_characters_has_the_tokens_that_touch_it(widths, start, length):
    ends, end = list(accumulate(widths)), start + length
    expected = sum(each <= start for each in ends), min(sum(each < end for each in ends) + 1, len(ends))
    assert token_range(len(ends), ends.__getitem__, start, end) == expected
