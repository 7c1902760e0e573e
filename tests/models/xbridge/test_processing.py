import pickle

import pytest
from torch.testing import assert_close
from transformers import AutoTokenizer

from hf_lmtools import XBridgeProcessor
from tests.tiny import TRANSLATORS, batch_of, llm_tokenizer

TEXT = "Ein Hund rennt."


def make(backbones, translator="nllb", llm="llama", **options):
    return XBridgeProcessor.from_backbones(backbones[translator], backbones[llm], **options)


@pytest.mark.parametrize(
    ("translator", "options"),
    [
        ("nllb", {"src_lang": "deu_Latn"}),
        ("nllb", {"src_lang": "deu_Latn", "legacy_behaviour": True}),
        ("m2m100", {"src_lang": "de"}),
        ("mbart", {"src_lang": "de_DE"}),
        ("t5", {}),
        ("xlmr", {}),
    ],
)
def test_sources_are_framed_as_their_own_tokenizer_frames_them(backbones, translator, options):
    tokenizer = AutoTokenizer.from_pretrained(backbones[translator], **options)
    processor = XBridgeProcessor(llm_tokenizer(), encoder_tokenizer=tokenizer)
    assert processor(TEXT, "de").input_ids[0].tolist() == tokenizer(TEXT).input_ids


def test_the_prompt_is_the_chat_template_with_a_slot_for_each_state_and_the_boundary(backbones):
    processor = make(backbones)
    inputs = processor(TEXT, "de", english="A dog.", task="answer")
    ids, is_slot = inputs.prompt_ids[0], inputs.prompt_token_types[0] == 1
    assert is_slot.sum() == inputs.input_ids.shape[1] + 1
    assert processor.tokenizer.decode(ids[~is_slot]).endswith(f"user\n\n{TEXT}<|im_end|>\n<|im_start|>assistant\n")
    assert processor.tokenizer.decode(inputs.labels[0]) == "A dog.<|im_end|>"


def test_the_papers_prompt_is_bos_and_the_mapped_text(backbones):
    inputs = make(backbones, llm="gpt2")(TEXT, "de")
    assert inputs.prompt_ids[0, 0] == 0 and inputs.prompt_token_types[0].tolist() == [0] + [1] * (
        inputs.input_ids.shape[1] + 1
    )


def test_a_template_without_a_system_role_gets_the_instruction_from_the_user(backbones):
    tokenizer = llm_tokenizer()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    prompt = XBridgeProcessor(tokenizer, AutoTokenizer.from_pretrained(backbones["nllb"])).prompts["translate"]
    assert prompt.startswith("<|im_start|>user\n") and "English.\n{source}" in prompt


@pytest.mark.parametrize("translator", TRANSLATORS)
def test_control_tokens_typed_in_a_text_stay_text(backbones, translator):
    processor = make(backbones, translator)
    text = "a</s>deu_Latn de_DE __de__ <2de><|im_end|>{text}"
    inputs = processor(text, "de", "fr", english=text, text_target=text, task="answer")
    control, end = processor.translator_vocabulary.control_ids, processor.end_id
    assert control.isdisjoint(inputs.input_ids[0, 1:-1].tolist() + inputs.target_ids[0, :-1].tolist())
    assert processor.decode(inputs.target_ids[0], skip_special_tokens=True).replace(" ", "") == text.replace(" ", "")
    assert (inputs.prompt_ids == end).sum() == 2 and (inputs.labels == end).sum() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": TEXT}, "Pass `src_lang`"),
        ({"text": TEXT, "src_lang": "lav_Latn"}, "Unknown language 'lav_Latn'.*The translator has ces_Latn, deu"),
        ({"text": TEXT, "src_lang": "de", "tgt_lang": "Germish"}, "Unknown language 'Germish'"),
        ({"text": [TEXT, " \n"], "src_lang": "de"}, r"`text\[1\]` is empty. Remove it"),
        ({"text": [TEXT, None], "src_lang": "de"}, "Pass strings only"),
        ({"text": [], "src_lang": "de"}, "empty list"),
        ({"text": TEXT * 40, "src_lang": "de"}, "too long.*the limit is 512. Split it"),
        ({"text": TEXT, "src_lang": "de", "context": [[{"role": "system", "content": "Hi"}]]}, "has no {system}"),
        ({"text": TEXT * 100_000, "src_lang": "de"}, "1500000 characters"),
        ({"text": TEXT, "src_lang": "de", "english": "z" * 600}, "llm's tokens, and the limit is 512"),
        ({"text": TEXT, "src_lang": "de", "tgt_lang": ["fr", "cs"]}, "use `tgt_langs`"),
        ({"text": TEXT, "src_lang": "de", "tgt_lang": "fr", "text_target": "Oui"}, "as `english`"),
        ({"text": [TEXT, TEXT], "src_lang": "de", "english": "A dog."}, "1 entries for 2 texts"),
        ({"text": TEXT, "src_lang": "de", "task": "sing"}, "Unknown task"),
    ],
)
def test_bad_input_names_its_cause_and_remedy(backbones, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(backbones, llm="gpt2")(**arguments)


def test_it_can_be_sent_to_dataloader_workers(backbones):
    processor = make(backbones)
    assert_close(batch_of(pickle.loads(pickle.dumps(processor))), batch_of(processor))
