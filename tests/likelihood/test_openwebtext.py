"""The recipe for the TUBE paper's table, on a tiny BD3-LM."""

import pytest
import study_openwebtext
from transformers import AutoTokenizer

from hf_lmtools import log_likelihood
from tests.models.foreign.helpers import FIXTURES, dit_tokenizer


def test_windows_run_across_documents_but_not_across_groups(monkeypatch):
    monkeypatch.setattr(study_openwebtext, "DOCUMENTS_PER_GROUP", 2)
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "xbridge/llama")
    windows = study_openwebtext.cut_into_windows(["ab", "cdefg", "hij"], tokenizer, 4)
    assert tokenizer.batch_decode(windows) == ["ab<|end_of_text|>c", "defg", "hij<|end_of_text|>"]


def test_the_table_leaves_each_windows_first_token_unscored(tmp_path, capsys):
    (data := tmp_path / "documents.txt").write_text("the cat ate.\nno dog runs so far.\nwe sing all day and sleep.")
    model, tokenizer = FIXTURES / "bd3lm", dit_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    study_openwebtext.main([f"--models={model}", f"--tokenizer={tmp_path}", f"--data={data}", "--windows=2"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]

    windows = study_openwebtext.cut_into_windows(data.read_text().splitlines(), tokenizer, 16)[[0, -1]]
    texts = {"texts": windows[:, 1:], "prompts": windows[:, :1], "mask_token_id": 34}
    results = [log_likelihood(model, **texts, steps=steps) for steps in (None, 4, 2, 1)]
    wanted = [4, 30, *(result.perplexity_upper for result in results), results[0].perplexity(results[0].elbo)]
    assert list(map(float, cells)) == pytest.approx(wanted, abs=0.006)
