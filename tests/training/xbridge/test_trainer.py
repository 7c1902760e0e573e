import json

import datasets
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transformers import AutoModel, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

from examples import accelerate_xbridge
from hf_lmtools import Corpus, XBridgeCollator, XBridgeTrainer, complete_corpus
from hf_lmtools.training.xbridge import trainer as trainer_module
from tests import reference
from tests.tiny import ENGLISH, GERMAN, ROWS, batch_of, trained, weights, write_corpus
from tests.training.helpers import AfterStep, interrupt, run_on_two_processes
from tests.training.xbridge.helpers import PLAIN_SGD, after_reference_steps, make_trainer

PARTS = {
    1: {"encoder_mapping", "decoder_mapping", "cross_attention"},
    2: {"encoder_mapping"},
    3: {"decoder_mapping", "cross_attention"},
}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_step_is_the_reference_step_however_it_is_split(backbones, tmp_path, stage, accumulation):
    """Trap: Trainer has one token count, and the bridge has three losses."""
    model, processor = backbones.bridge()
    expected = reference.stage_losses(model, batch_of(processor), stage)
    split = {"per_device_train_batch_size": len(ROWS) // accumulation, "gradient_accumulation_steps": accumulation}
    trainer = make_trainer(model, processor, tmp_path, stage=stage, logging_steps=1, **split)
    trainer.train()
    assert_close(trained(model), after_reference_steps(backbones, stage))
    logged = {name: value for name, value in trainer.state.log_history[0].items() if name.endswith("loss")}
    assert logged == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-5)


@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_a_long_run_is_compiled_from_its_first_step_and_takes_the_same_one(
    backbones, tmp_path, monkeypatch, activation_checkpointing
):
    monkeypatch.setattr("hf_lmtools.runtime.compiling.CPU_BREAK_EVEN_FLOPS_PER_THREAD", 1.0)
    monkeypatch.setattr("hf_lmtools.runtime.compiling.Compiling.add_work", lambda *arguments: None)
    monkeypatch.setattr("hf_lmtools.runtime.packing.MIN_ROW_LENGTH", 0)
    (model, processor), counter = backbones.bridge(), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        make_trainer(model, processor, tmp_path, activation_checkpointing=activation_checkpointing).train()
    assert counter.frame_count and not model.compiling.is_on(model.device)
    assert_close(trained(model), after_reference_steps(backbones, 1))


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one(backbones, tmp_path):
    backbones.bridge()
    run_on_two_processes("-m", "tests.training.xbridge.two_processes", backbones.root, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert_close(first, second, atol=0, rtol=0)
    runs = {1: (1, 1), 2: (2, 1), 3: (3, 1), "kept": (3, 3), "loop": (1, 1)}
    for name, (stage, steps) in (runs | {"sharded": (1, 2), "sharded and kept": (3, 3)}).items():
        assert_close(first[name], after_reference_steps(backbones, stage, steps))
    saved = AutoModel.from_pretrained(tmp_path / "checkpoint-3")
    assert_close(trained(saved), first["sharded and kept"], atol=0, rtol=0)
    assert not saved.config.backbones["llm"]["bundled"]

    # They also shared the synthesis of eight shards, and each got all of it.
    assert [len(list((tmp_path / f"cache{rank}").rglob("*.json"))) for rank in (0, 1)] == [4, 4]
    expected = complete_corpus(Corpus(ENGLISH), ["de", "fr"], *backbones.bridge()).sources
    assert [json.loads((tmp_path / f"corpus{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("translator", ["nllb", "t5"])
def test_only_the_stages_parts_change_and_the_translator_stays_intact(backbones, tmp_path, stage, translator):
    model, processor = backbones.bridge(translator)

    def translate():
        return model.translate(
            **processor.translator_vocabulary.translation_inputs(GERMAN, ["de"] * 8, ["fr"] * 8), max_new_tokens=9
        ).tolist()

    before, translations = weights(model), translate()
    make_trainer(model, processor, tmp_path, stage=stage, optim="adamw_torch", weight_decay=0.1, max_steps=2).train()
    changed = {name for name, weight in weights(model).items() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if name.partition(".")[0] in PARTS[stage]}
    assert translate() == translations


def stock_trainer(model, processor, folder, **options):
    args = TrainingArguments(str(folder), **PLAIN_SGD | {"remove_unused_columns": False} | options)
    return Trainer(model, args, XBridgeCollator(processor), ROWS, ROWS, processing_class=processor)


@pytest.mark.parametrize(("stage", "accumulation"), [(1, 1), (2, 1), (3, 1), (2, 4)])
def test_the_stock_trainer_takes_the_reference_step(backbones, tmp_path, stage, accumulation):
    """Trap: going by the class's name, Trainer would not count each row's first label."""
    model, processor = backbones.bridge()
    split = {"per_device_train_batch_size": len(ROWS) // accumulation, "gradient_accumulation_steps": accumulation}
    trainer = stock_trainer(model.set_stage(stage), processor, tmp_path, **split)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(**batch_of(processor)).loss.item())
    trainer.train()
    assert_close(trained(model), after_reference_steps(backbones, stage))


def test_the_stock_trainer_weights_accumulated_batches_by_their_english_tokens(backbones, tmp_path):
    model, processor = backbones.bridge()
    halves = [batch_of(processor, ROWS[:4]), batch_of(processor, ROWS[4:])]
    sizes = [int((half["shift_labels"] != -100).sum()) for half in halves]
    expected = sum(model(**half).loss.item() * size / sum(sizes) for half, size in zip(halves, sizes, strict=True))
    split = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    assert stock_trainer(model, processor, tmp_path, **split).train().training_loss == pytest.approx(expected)


def test_the_stock_trainer_is_told_to_keep_the_text_columns(backbones, tmp_path):
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        stock_trainer(*backbones.bridge(), tmp_path, remove_unused_columns=True).train()


def test_seq2seq_trainer_predicts_with_generate(backbones, tmp_path):
    model, processor = backbones.bridge()
    args = Seq2SeqTrainingArguments(
        str(tmp_path), predict_with_generate=True, remove_unused_columns=False, use_cpu=True
    )
    trainer = Seq2SeqTrainer(model, args, XBridgeCollator(processor), processing_class=processor)
    predicted = processor.batch_decode(trainer.predict(ROWS, max_new_tokens=4).predictions, skip_special_tokens=True)
    assert predicted == processor.batch_decode(model.generate(**batch_of(processor), max_new_tokens=4), True)


def test_plain_training_arguments_and_a_dataset_work_too(backbones, tmp_path):
    model, processor = backbones.bridge()
    rows = datasets.Dataset.from_list(ROWS)
    XBridgeTrainer(
        model, TrainingArguments(str(tmp_path), **PLAIN_SGD), train_dataset=rows, processing_class=processor
    ).train()
    assert_close(trained(model), after_reference_steps(backbones, 1))


def test_the_accelerate_example_runs(backbones, tmp_path):
    flags = {"translator": backbones["nllb"], "llm": backbones["llama"], "data": write_corpus(tmp_path)}
    accelerate_xbridge.main(
        [*(f"--{k}={v}" for k, v in flags.items()), f"--output_dir={tmp_path}/out", "--languages", "de"]
    )
    assert AutoModel.from_pretrained(tmp_path / "out").encoder_mapping.prompt_offsets.any()


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("stop_after", [4, 5, 9])
def test_an_interrupted_run_resumes_to_the_same_weights(backbones, tmp_path, stage, stop_after):
    options = {"stage": stage, "optim": "adamw_torch", "lr_scheduler_type": "linear", "max_steps": 11}
    options |= {"per_device_train_batch_size": 3, "state_buffer_rows": 6, "decoder_warm_start_steps": 2}
    whole, processor = backbones.bridge(dtype=torch.bfloat16)
    make_trainer(whole, processor, tmp_path / "whole", **options).train()

    options |= {"save_strategy": "steps", "save_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        stopper = [AfterStep(stop_after, interrupt)]
        make_trainer(*backbones.bridge(dtype=torch.bfloat16), tmp_path, callbacks=stopper, **options).train()
    resumed, _ = backbones.bridge(dtype=torch.bfloat16)
    make_trainer(resumed, processor, tmp_path, **options).train(resume_from_checkpoint=True)
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def count_llm_rows(model, monkeypatch):
    seen, original = [], model.answer_states

    def counting(*args, **batch):
        seen.append(len(args[0] if args else batch["labels"]))
        return original(*args, **batch)

    monkeypatch.setattr(model, "answer_states", counting)
    return seen


def test_kept_states_give_the_same_steps_with_one_llm_pass(backbones, tmp_path, monkeypatch):
    model, processor = backbones.bridge()
    seen = count_llm_rows(model, monkeypatch)
    make_trainer(model, processor, tmp_path, stage=3, max_steps=-1, num_train_epochs=3).train()
    assert sum(seen) == len(ROWS)
    assert_close(trained(model), after_reference_steps(backbones, 3, steps=3))


def test_the_buffer_is_bounded_and_refilled(backbones, tmp_path, monkeypatch):
    model, processor = backbones.bridge()
    seen, sizes = count_llm_rows(model, monkeypatch), []
    watch = [AfterStep(step, lambda: sizes.append(len(trainer.kept_states.rows))) for step in range(1, 13)]
    options = {"per_device_train_batch_size": 2, "state_buffer_rows": 4, "max_steps": -1, "num_train_epochs": 3}
    trainer = make_trainer(model, processor, tmp_path, callbacks=watch, stage=3, **options)
    trainer.train()
    assert sizes == [4] * 12 and sum(seen) == len(ROWS)


def test_the_buffer_is_bounded_in_bytes_and_the_warm_start_reads_it_without_a_copy(backbones, tmp_path, monkeypatch):
    (model, processor), sizes, most = backbones.bridge(), [], 40 * (32 + 16) * 4  # A state and its target, 40 times.
    watch = [AfterStep(step, lambda: sizes.append(len(trainer.kept_states.states))) for step in range(1, 13)]
    options = {"per_device_train_batch_size": 2, "state_buffer_gib": most / 2**30, "decoder_warm_start_steps": 1}
    trainer = make_trainer(model, processor, tmp_path, callbacks=watch, stage=3, max_steps=12, **options)
    shared = []
    monkeypatch.setattr(
        trainer_module, "warm_start_decoder", lambda *given: shared.append(given[3] is trainer.kept_states.states)
    )
    trainer.train()
    assert 0 < max(sizes) <= 40 < len(model.answer_states(**batch_of(processor))) and shared == [True]


@pytest.mark.parametrize("changed", ["mapping", "llm", "llm through .data", "data", "prompt"])
def test_kept_states_are_never_used_after_a_change(backbones, tmp_path, changed):
    model, processor = backbones.bridge()
    rows = [dict(row) for row in ROWS]
    change = {
        "mapping": lambda: model.encoder_mapping.block.down.weight[-1].add_(1),
        "llm": lambda: model.llm.model.layers[0].mlp.up_proj.weight[-1].add_(1),
        "llm through .data": lambda: model.llm.model.layers[0].mlp.up_proj.weight.data.mul_(2),
        "data": lambda: rows[2].update(source="Etwas anderes."),
        "prompt": lambda: processor.prompts.update(translate="Say {source}"),
    }[changed]
    trainer = make_trainer(model, processor, tmp_path, rows, [AfterStep(1, change)], stage=3, max_steps=2)
    trainer.train()
    assert_close(trainer.kept_states.gather(rows), model.answer_states(**batch_of(processor, rows)))


def test_evaluation_scores_and_shows_generated_answers(backbones, tmp_path, capsys):
    metrics = make_trainer(*backbones.bridge(), tmp_path).evaluate()
    assert {"eval_loss", "eval_english_bleu", "eval_english_chrf", "eval_target_bleu", "eval_target_chrf"} <= set(
        metrics
    )
    assert f"{ROWS[0]['source']!r} -> " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"source": " "}, "is empty"),
        ({"target": "a b " * 80}, "too long"),
        ({"src_lang": "xho_Latn"}, "Unknown language"),
    ],
)
def test_a_bad_row_stops_training_before_the_first_step(backbones, tmp_path, fault, message):
    trainer = make_trainer(*backbones.bridge(), tmp_path, [*ROWS * 50, ROWS[0] | fault], per_device_train_batch_size=1)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.slow
def test_a_persistent_dataloader_worker_gives_the_same_steps(backbones, tmp_path):
    """Workers start by forkserver or spawn, so the rows, the collator and its processor must be picklable."""
    model, processor = backbones.bridge()
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "max_steps": 2}
    trainer = make_trainer(model, processor, tmp_path, **options)
    trainer.train()
    assert_close(trained(model), after_reference_steps(backbones, 1, steps=2))
    assert trainer.get_train_dataloader().persistent_workers
