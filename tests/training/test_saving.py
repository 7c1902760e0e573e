"""Kills during a save, the best checkpoint, and evaluation with generation."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_lmtools import LMTrainer, LMTrainingArguments, XBridgeCollator
from tests import tiny
from tests.models.lmtools.helpers import make_model
from tests.tiny import batch_of, trained, weights
from tests.training.helpers import AfterStep
from tests.training.lm.helpers import ROWS
from tests.training.xbridge.helpers import make_trainer


class Killed(BaseException):
    pass


def lm_trainer(folder):
    options = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 2}
    args = LMTrainingArguments(folder, **options, bf16=False, use_cpu=True, disable_tqdm=True)
    return LMTrainer(make_model(), args, train_dataset=ROWS)


def test_a_kill_while_a_checkpoint_is_written_resumes_from_the_one_before(tmp_path):
    whole, killed = lm_trainer(tmp_path / "whole"), lm_trainer(tmp_path / "killed")
    whole.train()

    def kill(folder):
        raise Killed

    killed.add_callback(AfterStep(2, lambda: setattr(killed, "_save_rng_state", kill)))
    with pytest.raises(Killed):
        killed.train()
    assert sorted(path.name for path in (tmp_path / "killed").iterdir()) == ["checkpoint-1", "checkpoint-2"]
    (resumed := lm_trainer(tmp_path / "killed")).train(resume_from_checkpoint=True)
    assert_close(weights(resumed.model), weights(whole.model), atol=0, rtol=0)


def test_the_best_bridge_by_a_generated_score_is_loaded_at_the_end(backbones, tmp_path):
    (model, processor), seen, scores = backbones.bridge(), [], iter([1.0, 3.0, 2.0])

    def compute_metrics(prediction):
        expected = model.generate(**batch_of(processor), max_new_tokens=3, num_beams=2)
        assert processor.batch_decode(prediction.predictions, True) == processor.batch_decode(expected, True)
        assert processor.batch_decode(prediction.label_ids, True) == [row["target"] for row in tiny.ROWS]
        seen.append({name: weight.clone() for name, weight in trained(model).items()})
        return {"score": next(scores)}

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "activation_checkpointing": True}
    options |= {"predict_with_generate": True, "generation_max_length": 3, "generation_num_beams": 2, "scored_rows": 0}
    trainer = make_trainer(model, processor, tmp_path, **options)
    trainer.compute_metrics = compute_metrics
    trainer.train()
    assert_close(trained(model), seen[1], atol=0, rtol=0)
    assert not torch.equal(*(each["encoder_mapping.boundary"] for each in seen[1:]))


def test_seq2seq_trainer_does_not_shorten_later_answers(backbones, tmp_path):
    """Trap: after its first batch, it fills the model's generation config with defaults, such as 20 tokens."""
    model, processor = backbones.bridge(use_decoder=False)
    args = Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, remove_unused_columns=False, use_cpu=True)
    inputs = batch_of(processor, tiny.ROWS[:1])
    model.config.text_config.max_position_embeddings = inputs["prompt_ids"].shape[1] + 24
    Seq2SeqTrainer(model, args, XBridgeCollator(processor), processing_class=processor).predict(tiny.ROWS[:1])
    assert model.generate(**inputs, min_new_tokens=24).shape[1] == 24


@pytest.mark.parametrize("has_targets", [True, False])
def test_compute_metrics_gets_labels_that_the_processor_decodes(backbones, tmp_path, has_targets):
    (model, processor), seen = backbones.bridge(), []
    rows = [{name: cell for name, cell in row.items() if has_targets or name[0] != "t"} for row in tiny.ROWS]

    def compute_metrics(prediction):
        seen.append(processor.batch_decode(prediction.label_ids, skip_special_tokens=True))
        return {}

    options = {"predict_with_generate": True, "generation_max_length": 3}
    trainers = [
        make_trainer(model.set_stage(1 if has_targets else 2), processor, tmp_path, rows, scored_rows=0, **options)
    ]
    if has_targets:
        args = Seq2SeqTrainingArguments(tmp_path, **options, remove_unused_columns=False, use_cpu=True)
        trainers.append(Seq2SeqTrainer(model, args, XBridgeCollator(processor), processing_class=processor))
    for trainer in trainers:
        trainer.compute_metrics = compute_metrics
        trainer.evaluate(rows)
    assert seen == [[row["target" if has_targets else "english"] for row in rows]] * len(trainers)


def test_a_trainer_resumes_from_the_checkpoint_in_its_arguments(tmp_path):
    (whole := lm_trainer(tmp_path)).train()
    resumed = lm_trainer(tmp_path / "other")
    resumed.args.resume_from_checkpoint = str(tmp_path / "checkpoint-3")
    resumed.add_callback(AfterStep(1, pytest.fail))
    resumed.train()
    assert_close(weights(resumed.model), weights(whole.model), atol=0, rtol=0)
