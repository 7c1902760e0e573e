import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor

from hf_lmtools import Phase, Recipe, WarmStart, XBridgeForConditionalGeneration, XBridgeTrainer, train_bridge
from hf_lmtools.data import task_synthesis
from tests.tiny import ENGLISH, ROWS, weights, write_corpus
from tests.training.helpers import interrupt_at

PHASES = ("stage1", "stage1_decoder", "stage2", "stage3")


@pytest.fixture
def recipe(backbones, tmp_path):
    def make(folder="out", **options):
        phase = Phase(learning_rate=1e-3, batch_size=4, device_batch_size=2, max_steps=4, state_passes=2, save_steps=1)
        defaults = {
            "output_dir": str(tmp_path / folder),
            "llm": backbones["llama"],
            "translator": backbones["nllb"],
            "languages": ["de", "fr"],
            "data": write_corpus(tmp_path),
            "warm_start": WarmStart(encoder_steps=3, decoder_steps=3),
            "training": {"disable_tqdm": True, "scored_rows": 0},
            "route_rows": 0,
        }
        return Recipe(**defaults | dict.fromkeys(PHASES, phase) | options)

    return make


@pytest.mark.parametrize(
    ("options", "phases", "task"),
    [
        ({}, PHASES[:2], "translate"),
        ({"joint": True, "task_data": ROWS * 2}, ("stage1", "stage2", "stage3"), "answer"),
        ({"bridge": {"use_decoder": False}, "task_data": ROWS * 2}, ("stage1", "stage2"), "answer"),
    ],
    ids=["default", "joint with tasks", "no decoder"],
)
def test_a_recipe_runs_its_phases_and_saves_a_bridge_that_reloads(recipe, tmp_path, options, phases, task):
    result = train_bridge(recipe(**options, training={"scored_rows": 1}))
    assert tuple(json.loads((tmp_path / "out/validation.json").read_text())) == phases
    assert all("english_chrf" in scores for scores in result.scores.values())
    assert_close(weights(AutoModel.from_pretrained(tmp_path / "out")), weights(result.model), atol=0, rtol=0)
    assert AutoProcessor.from_pretrained(tmp_path / "out").task == task
    assert not (tmp_path / "out/unfinished").exists()


@pytest.mark.parametrize("translator", ["m2m100", "mbart", "madlad"])
def test_other_translators_run_the_default_recipe(recipe, backbones, translator):
    scores = train_bridge(
        recipe(translator=backbones[translator], encoder=backbones["xlmr"] if translator == "madlad" else None)
    ).scores
    assert torch.tensor(scores["stage1_decoder"]["loss"]).isfinite()


def test_english_task_data_continues_a_bridge_with_a_lora_and_ends_in_stored_routes(recipe, tmp_path, monkeypatch):
    def copy(model, processor, texts, **options):  # random weights would never end an answer
        written = (text if isinstance(text, str) else "Yes" for text in texts)
        return [[{"generated_text": text, "truncated": False, "warnings": []}] for text in written]

    monkeypatch.setattr(task_synthesis, "answer_texts", copy)
    first = train_bridge(recipe("first"))
    options = dict.fromkeys(("llm", "translator", "data")) | {"languages": [], "unseen_languages": ["cs"]}
    options |= {"task_data": [f"{text} {number}" for text in ENGLISH for number in range(3)], "route_rows": 2}
    result = train_bridge(recipe(start_from=str(tmp_path / "first"), lora={"r": 2}, instruction="Be brief.", **options))

    model, processor = AutoModel.from_pretrained(tmp_path / "out"), AutoProcessor.from_pretrained(tmp_path / "out")
    assert list(result.scores)[:2] == ["stage2", "stage3"] and model.config.languages == ["de", "fr"]
    assert (processor.task, processor.instruction) == ("answer", "Be brief.")
    assert [set(side) for side in model.config.routes["answer"].values()] == [{"de", "fr", "cs"}] * 2
    assert_close(weights(model), weights(result.model), atol=0, rtol=0)
    assert_close(weights(model.llm), weights(first.model.llm), atol=0, rtol=0)
    assert any(weight.any() for name, weight in model.llm_lora.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("call", [1, 6, 14])
def test_an_interrupted_run_resumes_to_the_same_weights(recipe, tmp_path, monkeypatch, call):
    whole = train_bridge(recipe("whole"))
    calls = interrupt_at(monkeypatch, XBridgeTrainer, call)
    with pytest.raises(KeyboardInterrupt):
        train_bridge(recipe())
    for state in tmp_path.glob("out/unfinished/*/checkpoint-2/trainer_state.json"):
        state.write_text('{"cut off')  # as a kill during the last save would leave it
    resumed = train_bridge(recipe())
    assert_close(weights(resumed.model), weights(whole.model), atol=0, rtol=0)
    assert resumed.scores == whole.scores
    assert len(calls) <= 16 + 4


def test_earlier_runs_are_not_overwritten_unasked(recipe, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, XBridgeTrainer, 3)
    with pytest.raises(KeyboardInterrupt):
        train_bridge(recipe())
    other = recipe()
    (tmp_path / "train.de").write_text("Etwas anderes.\n" * 24)
    with pytest.raises(ValueError, match="interrupted run whose data differed"):
        train_bridge(other)
    train_bridge(recipe(seed=1, overwrite=True))
    with pytest.raises(FileExistsError, match="already holds a model"):
        train_bridge(recipe())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"languages": ["de", "xho_Latn"]}, "Unknown language 'xho_Latn'.*deu_Latn"),
        ({"languages": ["en"]}, "No language besides English"),
        ({"data": {"en": ["A dog.", ""], "de": ["Ein Hund.", "Ja."]}}, "row 2: 'en' is empty.*Fill it in"),
        ({"data": {"en": ["A dog."], "de": ["Ein Hund. " * 400]}}, "too long.*Split it"),
        ({"data": {"en": ["A dog. " * 400]}}, "too long.*Split it"),
        ({"task_data": [{"source": "Ja", "english": "Yes"}]}, "lacks the column 'src_lang'"),
        ({"training": {"learningrate": 1}}, "no option 'learningrate'"),
        ({"lora": {"rank": 1}}, "rank"),
    ],
)
def test_mistakes_show_before_any_model_loads(recipe, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr(XBridgeForConditionalGeneration.__mro__[1], "from_backbones")
    with pytest.raises(ValueError, match=message):
        train_bridge(recipe(**options))
    assert not (tmp_path / "out").exists()
