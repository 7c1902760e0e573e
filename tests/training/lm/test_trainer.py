import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from hf_lmtools import LMToolsConfig, LMTrainer, LMTrainingArguments, MuonAdamW, tokenizer_for
from hf_lmtools.models.lmtools.modeling_lmtools import model_for
from hf_lmtools.training.lm import muon
from tests.models.lmtools.helpers import HEADS, OBJECTIVES, SHAPE, make_model, random_ids
from tests.tiny import ENGLISH, weights
from tests.training.helpers import launch_settings, run_on_two_processes
from tests.training.lm.helpers import ROWS, after_a_recipe, after_muon_steps, after_one_step

BRIEF = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "max_steps": 4}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_gradient_accumulation_changes_nothing(tmp_path, objective):
    whole = after_one_step(tmp_path, objective, per_device_train_batch_size=8)
    split = after_one_step(tmp_path, objective, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert_close(split, whole)
    assert not torch.equal(whole["lm_head.weight"], make_model(objective, head="corrected").lm_head.weight)


def test_label_smoothing_shifts_a_causal_models_labels_and_cannot_skip_the_noise(tmp_path):
    assert_close(after_one_step(tmp_path, label_smoothing_factor=1e-9), after_one_step(tmp_path))
    with pytest.raises(ValueError, match="Leave out `label_smoothing_factor`"):
        after_one_step(tmp_path, "block_diffusion", label_smoothing_factor=0.1)


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    run_on_two_processes("-m", "tests.training.lm.two_processes", folder := tmp_path_factory.mktemp("two"))
    return folder


@pytest.mark.slow
def test_two_processes_take_the_one_process_step_under_every_head(two_processes, tmp_path):
    expected = {head: after_one_step(tmp_path, head=head, per_device_train_batch_size=8) for head in HEADS}
    for rank in (0, 1):
        assert_close(torch.load(two_processes / f"rank{rank}.pt"), expected | {"loop": expected["corrected"]})


@pytest.mark.slow
def test_fsdp2_takes_muons_one_process_steps_resumes_and_saves_ordinary_models(two_processes, tmp_path, monkeypatch):
    monkeypatch.setattr(muon, "fast_dtype", lambda device: torch.float32)  # bf16 would round the two apart
    expected = {head: after_muon_steps(tmp_path / head, head, 8) for head in HEADS}
    expected |= {"resumed": expected["corrected"], "recipe": after_a_recipe(tmp_path / "recipe")}
    expected["sgd"] = after_one_step(tmp_path, per_device_train_batch_size=8)  # Muon would hide a gradient's scale
    for rank in (0, 1):
        assert_close(torch.load(two_processes / f"sharded{rank}.pt"), expected, atol=1e-4, rtol=1e-4)
    assert (two_processes / "tied/checkpoint-2/pytorch_model_fsdp.bin").exists()
    for name in ("tied/checkpoint-2", "recipe"):
        sharded, plain = (AutoModelForCausalLM.from_pretrained(root / name) for root in (two_processes, tmp_path))
        assert_close(weights(sharded), weights(plain), atol=1e-4, rtol=1e-4)
        assert sharded.lm_head.weight is sharded.model.embed_tokens.weight


def test_a_recomputed_layer_has_the_same_choice_of_kernels(monkeypatch):
    model, choices = make_model().train(), []
    model.activation_checkpointing_enable()
    attend = torch.nn.functional.scaled_dot_product_attention

    def record(*args, **kwargs):
        choices.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    model(random_ids(2, 7), labels=random_ids(2, 7)).loss.backward()
    assert choices == [False] * 4 and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_ddp_config_launches_several_gpus():
    args, environment = launch_settings("ddp")
    assert args.multi_gpu and args.nproc_per_node == "2" and "ACCELERATE_USE_FSDP" not in environment


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_stock_collator_and_trainer_teach_every_objective(tmp_path, objective):
    tokenizer = tokenizer_for(objective, ENGLISH, "word")
    torch.manual_seed(0)
    model = model_for(LMToolsConfig.for_tokenizer(tokenizer, objective=objective, block_size=4, **SHAPE))
    rows = [tokenizer(text) for text in ENGLISH * 4]
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=objective == "masked")
    args = TrainingArguments(tmp_path, learning_rate=0.01, per_device_train_batch_size=32, **BRIEF | {"max_steps": 40})
    trainer = Trainer(model, args, collator, rows, rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.6 * before


def test_evaluations_repeat_and_leave_training_as_it_is(tmp_path):
    results = []
    for evaluation in ({}, {"eval_strategy": "steps", "eval_steps": 1}):
        model = make_model("block_diffusion")
        trainer = LMTrainer(model, LMTrainingArguments(tmp_path, **BRIEF, **evaluation), None, ROWS, ROWS)
        trainer.train()
        results.append(weights(model))
    assert_close(*results, atol=0, rtol=0)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    assert trainer.predict(ROWS).predictions.shape == (8, 12, 23)


@pytest.mark.parametrize(("options", "kind"), [({}, MuonAdamW), ({"muon": False}, torch.optim.AdamW)])
def test_muon_is_the_default(tmp_path, options, kind):
    assert type(LMTrainer(make_model(), LMTrainingArguments(tmp_path, **BRIEF, **options)).create_optimizer()) is kind


def exact_newton_schulz(matrix):
    """The iteration keeps the singular vectors, and puts each singular value through a polynomial five times."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.rounding
def test_the_optimiser_equals_torchs_muon_and_adamw(cpu_has_bf16, monkeypatch):
    """Torch always iterates in bf16, whose noise in the small singular values grows to 8 to 22% of these updates.

    Without bf16 instructions ours iterates in fp32, and so is held against the exact iteration, far more tightly.
    """
    if not cpu_has_bf16:
        monkeypatch.setattr(
            "torch.optim._muon._zeropower_via_newtonschulz", lambda matrix, *_: exact_newton_schulz(matrix)
        )
    bound = 0.06 if cpu_has_bf16 else 1e-3
    model, ids = make_model(head="corrected"), random_ids(4, 9)
    start, twin = weights(model), copy.deepcopy(model)
    named = dict(twin.named_parameters())
    matrices = [named.pop(name) for name in list(named) if "_proj" in name]
    rest = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in named.values()]
    ours = MuonAdamW(model, lr=0.01, weight_decay=0.1)
    muon = torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest, 0.01, (0.9, 0.95))
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = mine.grad.clone()
        for optimizer in (ours, muon, adamw):
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in weights(model).items():
        expected = twin.state_dict()[name]
        assert (weight - expected).norm() < (bound if "_proj" in name else 1e-4) * (expected - start[name]).norm()


def test_an_overflowed_fp16_step_is_skipped():
    model, ids, scaler = make_model(), random_ids(2, 9), torch.amp.GradScaler("cpu")
    before, optimizer = weights(model), MuonAdamW(model)
    scaler.scale(model(ids, labels=ids).loss * torch.inf).backward()
    scaler.step(optimizer)
    assert_close(weights(model), before, atol=0, rtol=0)


@pytest.mark.parametrize(("break_even", "expected"), [(1.0, True), (1e30, False)])
def test_a_runs_size_decides_from_its_first_step_whether_it_is_compiled(tmp_path, monkeypatch, break_even, expected):
    monkeypatch.setattr("hf_lmtools.runtime.compiling.CPU_BREAK_EVEN_FLOPS_PER_THREAD", break_even)
    model = make_model("causal")
    model.model.compiling.add_work(0 if expected else 1e40)
    with torch.compiler.set_stance("force_eager"):
        LMTrainer(model, LMTrainingArguments(tmp_path, **BRIEF | {"max_steps": 1}), train_dataset=ROWS).train()
    assert model.model.executor.ran_compiled == expected and model.model.compiling.expected_flops is None
