import functools
import json
from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hf_lmtools import LMToolsConfig, PackedText, ShuffledPasses, read_documents, tokenizer_for
from hf_lmtools.data.documents import hold_out
from tests.models.lmtools.helpers import OBJECTIVES
from tests.tiny import ENGLISH, GERMAN

TEXTS = st.lists(st.text("ab c\n", min_size=1, max_size=40).map(str.strip).filter(bool), min_size=1, max_size=30)


@functools.cache
def trained(objective, kind="bpe"):
    tokenizer = tokenizer_for(objective, ENGLISH, kind, 280)
    return tokenizer, LMToolsConfig.for_tokenizer(tokenizer, objective=objective, block_size=4)


def targets(rows):
    return [label for row in rows for label in row["labels"].tolist() if label != -100]


@given(st.sampled_from(OBJECTIVES), TEXTS, st.sampled_from([4, 8, 32]))
def test_each_token_is_a_target_once_a_pass_and_sees_only_its_document(objective, documents, length):
    tokenizer, config = trained(objective)
    text, end = PackedText(documents, tokenizer, config, length), tokenizer.eos_token_id
    tokens = [[*ids, end] for ids in tokenizer(documents, add_special_tokens=False)["input_ids"]]
    filled = [token for ids in tokens for token in ids + [end] * (-len(ids) % 4 * (objective == "block_diffusion"))]
    assert targets(text) == filled and text.num_tokens == sum(map(len, tokens))

    passes = list(ShuffledPasses(text, 2 * len(text)))
    assert sorted(targets(passes[: len(text)])) == sorted(filled) == sorted(targets(passes[len(text) :]))
    for row in [*text, *passes]:
        ids, positions = row["input_ids"], row["position_ids"]
        assert positions[0] == 0 and len(ids) == length
        starts_anew = (ids[:-1] == end) & (ids[1:] != end)
        assert (positions[1:][starts_anew] == (objective == "causal"))[row["labels"][1:][starts_anew] != -100].all()


def test_passes_differ_and_a_seed_repeats_them():
    text = PackedText(ENGLISH * 4, *trained("causal"), 16)
    first, again = (torch.stack([row["input_ids"] for row in ShuffledPasses(text, 2 * len(text))]) for _ in range(2))
    one, two = ({tuple(row) for row in rows.tolist()} for rows in first.chunk(2))
    assert torch.equal(first, again) and one != two


@pytest.mark.parametrize("kind", ["bpe", "word"])
def test_a_special_token_in_the_text_is_not_obeyed(kind):
    tokenizer, config = trained("masked", kind)
    labels = targets(PackedText(["A <mask> dog <eos> <pad> runs."], tokenizer, config, 64))
    assert labels.count(tokenizer.eos_token_id) == 1 and not {tokenizer.mask_token_id, tokenizer.pad_token_id} & {
        *labels
    }


def test_bpe_loses_nothing_and_a_causal_prompt_starts_as_documents_do(tmp_path):
    trained("causal")[0].save_pretrained(tmp_path)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), f"{GERMAN[1]}\n  日本語 , 🙂"
    ids = tokenizer(text)["input_ids"]
    assert ids[0] == tokenizer.bos_token_id and tokenizer.decode(ids[1:]) == text


def test_a_word_vocabulary_has_no_gaps_and_keeps_line_breaks():
    tokenizer = tokenizer_for("masked", ["b <unk> a a\nb a c <unk>\n"], "word", 7)
    assert sorted(tokenizer.get_vocab().values()) == list(range(7))
    assert tokenizer.convert_ids_to_tokens(tokenizer("a  c\nb")["input_ids"]) == ["a", "<unk>", "\n", "b"]


@pytest.mark.parametrize("name", ["gpt2", "xlmr"])
@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_a_reused_tokenizer_gives_prompts_the_form_of_its_training_text(backbones, tmp_path, name, objective):
    tokenizer_for(objective, name=backbones[name]).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    config = LMToolsConfig.for_tokenizer(tokenizer, objective=objective)
    row, prompt = PackedText(ENGLISH[:1], tokenizer, config, 32)[0], tokenizer(ENGLISH[0])["input_ids"]
    assert row["input_ids"][: len(prompt)].tolist() == prompt and targets([row]).count(tokenizer.eos_token_id) == 1
    assert objective == "causal" or config.required_mask_token_id() < config.vocab_size


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("document", "expected"),
    [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["\na\nb\n \n\nc\n\n"])],
)
def test_a_text_files_documents(tmp_path, newline, document, expected):
    (tmp_path / "a.txt").write_text("\na\nb\n \n\nc\n\n", encoding="utf-8-sig", newline=newline)
    assert read_documents(tmp_path / "a.txt", document) == read_documents(tmp_path, document) == expected


def test_code_keeps_its_indentation(tmp_path):
    (tmp_path / "a.txt").write_text("if a:\n    b\n")
    assert read_documents(tmp_path, "file") == ["if a:\n    b\n"]


def test_tables_and_data_sets(tmp_path, monkeypatch):
    rows = [{"Text": "a, b\nc"}, {"Text": ""}, {"Text": None}, {"Text": "007"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.csv").write_text('id;TEXT\n1;"a, b\nc"\n2;\n3;007\n')
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    builders = {("a/b", "c"): Mock(as_dataset={"test": rows}.get), ("a/huge",): Mock()}
    builders["a/b", "c"].info.dataset_size, builders["a/huge",].info.dataset_size = None, 2**40
    monkeypatch.setattr("datasets.load_dataset_builder", lambda *name: builders[name])
    with pytest.raises(ValueError, match="larger than the limit"):
        read_documents("hub:a/huge")
    assert not builders["a/huge",].download_and_prepare.called
    for source in (*tmp_path.glob("a.*"), Dataset.from_list(rows), ["a, b\nc", " ", "007"], "hub:a/b:c@test"):
        assert read_documents(source) == ["a, b\nc", "007"]
    with pytest.raises(ValueError, match=r"Set `text_column` to one of \['Text'\]"):
        read_documents(rows, text_column="body")
    with pytest.raises(ValueError, match="row 5"):
        read_documents([*rows, {"body": "It would be lost."}])


@given(TEXTS, st.integers(1, 20))
def test_holding_out_loses_nothing_and_leaves_most_to_train_on(documents, copies):
    documents = [" ".join([document] * copies) for document in documents]
    kept, held_out = hold_out(documents)
    assert "".join("".join(kept + held_out).split()) == "".join("".join(documents).split()) and all(kept + held_out)
    assert sum(map(len, held_out)) <= 0.1 * sum(map(len, documents))


@pytest.mark.parametrize("documents", [["word " * 999 + "end"], ["字" * 5000], ENGLISH * 50, ["字" * 5000] * 3])
def test_enough_text_gets_some_held_out(documents):
    assert 0.01 < sum(map(len, hold_out(documents)[1])) / sum(map(len, documents)) < 0.05
