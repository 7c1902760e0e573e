import json

import pytest

from hf_lmtools import complete_task_rows, read_task_rows
from hf_lmtools.data import task_synthesis
from hf_lmtools.data.collator import as_chat

QUESTION, ANSWER = "What is 2 + 2?", "It is 4."
TURNS = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


@pytest.mark.parametrize(
    "record",
    [
        {"question": QUESTION, "answer": ANSWER},
        {"Query": QUESTION, "Response": ANSWER, "type": "x"},
        {"instruction": QUESTION, "input": "", "output": ANSWER},
        {"text": QUESTION, "summary": ANSWER, "id": 7},
        {"messages": TURNS},
        {"conversations": [{"from": "Human ", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    ],
)
def test_the_usual_shapes_give_the_same_row(tmp_path, record):
    (tmp_path / "rows.jsonl").write_text(json.dumps(record) + "\n")
    (row,) = read_task_rows(tmp_path / "rows.jsonl")
    assert (row["request"], row["english"], row.get("context") or None) == (QUESTION, ANSWER, None)


def test_alpacas_input_and_gsm8ks_markers():
    (row,) = read_task_rows([{"instruction": "Add.", "input": "2 and 2", "output": "2+2=<<2+2=4>>4\n#### 4"}])
    assert row == {"request": "Add.\n\n2 and 2", "english": "2+2=4\nThe answer is 4."}


def test_a_chat_gives_a_row_a_turn_with_what_came_before():
    system, last = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
    first, second = read_task_rows([{"messages": [system, *TURNS, last]}])
    assert first == {"request": QUESTION, "context": [system], "english": ANSWER}
    assert second == {"request": "Why?", "context": [system, *TURNS]}


def test_prompts_alone(tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{QUESTION}\n\nWhy?\n")
    assert read_task_rows(tmp_path / "prompts.txt") == [{"request": QUESTION}, {"request": "Why?"}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": QUESTION, "label": ANSWER}], "is 'label' the answer"),
        ([{"question": QUESTION, "answer": ANSWER}, {"question": QUESTION}], "row 2: 'answer' is empty"),
        ([{"messages": TURNS}, {"messages": TURNS[::-1]}], "row 2: .*in turn"),
        ([{"messages": "Hello"}], "not a list of messages"),
        ([{"frage": QUESTION}], "question and answer"),
    ],
)
def test_a_mistake_names_its_row_and_remedy(rows, message):
    with pytest.raises(ValueError, match=message):
        read_task_rows(rows)


def test_the_llm_answers_prompts_and_the_translator_makes_the_other_sides_once(backbones, monkeypatch):
    calls = []

    def answer_texts(model, processor, texts, tgt_lang, route, **options):
        calls.append(route)
        written = (f"{route}({text}, {language[:2]})" for text, language in zip(texts, tgt_lang, strict=True))
        return [[{"generated_text": text, "truncated": "endless" in text, "warnings": []}] for text in written]

    monkeypatch.setattr(task_synthesis, "answer_texts", answer_texts)
    model, processor = backbones.bridge()
    rows = [{"request": "A", "english": "B"}, {"request": "endless"}, {"request": "C"}]
    rows += [{"source": "Ja", "src_lang": "de", "english": "Yes"}]
    made = complete_task_rows(rows, ["de", "fr", "cs"], model, processor, languages_per_row=2)
    assert [(row["source"], row["english"], row["target"]) for row in made] == [
        ("cascade(A, de)", "B", "cascade(B, de)"),
        ("cascade(A, fr)", "B", "cascade(B, fr)"),
        ("cascade(C, cs)", "direct(C, en)", "cascade(direct(C, en), cs)"),
        ("cascade(C, de)", "direct(C, en)", "cascade(direct(C, en), de)"),
        ("Ja", "Yes", "cascade(Yes, de)"),
    ]
    assert complete_task_rows(rows, ["de", "fr", "cs"], model, processor, 2) == made and len(calls) == 3


def test_a_row_whose_translation_has_a_wrong_number_is_dropped(backbones, monkeypatch):
    def answer_texts(model, processor, texts, **options):
        answer = {"generated_text": "Es sind 30.", "tgt_lang": "de", "truncated": False, "warnings": ["Any."]}
        return [[answer | {"english_text": text}] for text in texts]

    monkeypatch.setattr(task_synthesis, "answer_texts", answer_texts)
    rows = [{"request": "Are there 30?", "english": f"There are {count}."} for count in (30, 45)]
    assert [row["english"] for row in complete_task_rows(rows, ["de"], *backbones.bridge())] == ["There are 30."]


def test_a_rows_context_is_not_translated_again():
    chat = as_chat({"source": "Warum?", "context": TURNS})
    assert [message.get("english_text") for message in chat] == [QUESTION, ANSWER, None]
