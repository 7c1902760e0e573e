"""Times the small family's training and generation, beside a GPT-2 of the same shape."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from limits import Work, decoding, weights_in
from stand_ins import words
from timing import DEVICE, Case, Measurement, run_command, sized, timed, timed_training
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from hf_lmtools import LMToolsConfig, LMTrainer, LMTrainingArguments
from hf_lmtools.models.common.loading import fast_dtype
from hf_lmtools.models.lmtools.modeling_lmtools import model_for

VOCAB, WIDTH, DEPTH, ROWS, LENGTH = sized((50_257, 768, 12, 32, 1024), (10_000, 256, 4, 16, 256), (300, 64, 1, 2, 64))
WARM_UP_STEPS, STEPS = sized((5, 25), (2, 10), (1, 1))
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": WIDTH // 64}
BLOCK, NEW_TOKENS = 16, sized(128, 128, 16)


def gpt2() -> GPT2LMHeadModel:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    shape = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": DEPTH, "n_head": WIDTH // 64, "n_positions": LENGTH}
    return GPT2LMHeadModel(GPT2Config(**shape, **dropouts, bos_token_id=None, eos_token_id=None))


def ours(objective: str = "causal", block_size: int = BLOCK) -> Any:
    return model_for(
        LMToolsConfig(**SHAPE, vocab_size=VOCAB, objective=objective, mask_token_id=0, block_size=block_size)
    )


def rows(packed: bool) -> list[dict[str, torch.Tensor]]:
    """Packed rows hold documents of 300 tokens on average."""
    random, made = np.random.default_rng(0), []
    for ids in torch.from_numpy(random.integers(1, VOCAB, (ROWS * (WARM_UP_STEPS + STEPS), LENGTH))):
        made.append({"input_ids": ids, "labels": ids})
        if packed:
            starts = np.maximum.accumulate(np.arange(LENGTH) * (random.random(LENGTH) < 1 / 300))
            made[-1]["position_ids"] = torch.from_numpy(np.arange(LENGTH) - starts)
    return made


def flops_per_token(model: Any) -> float:
    """Counts a forward pass without attention. Masked objectives score few tokens, and diffusion reads each twice."""
    config = model.config
    reads, scores = {"masked": (1, 0.15), "block_diffusion": (2, 0.5)}.get(getattr(config, "objective", ""), (1, 1))
    return 2 * (reads * weights_in(model) + scores * VOCAB * WIDTH)


def train(
    make_model: Any, stock: bool = False, packed: bool = False, compile: bool = True, **options: Any
) -> Measurement:
    model, tokens = make_model(), STEPS * ROWS * LENGTH

    def run(shared: dict[str, Any]) -> None:
        shared |= {"per_device_train_batch_size": ROWS, **options}
        if not isinstance(model, GPT2LMHeadModel):
            model.model.compiling.enabled = compile  # as in any run of several minutes
        if stock:
            Trainer(model, TrainingArguments(**shared, bf16=fast_dtype() == torch.bfloat16), None, rows(packed)).train()
        else:
            LMTrainer(model, LMTrainingArguments(**shared), None, rows(packed)).train()

    watch = timed_training(run, WARM_UP_STEPS, STEPS)
    return watch.measurement(tokens, "tokens", Work(3 * flops_per_token(model) * tokens, fast_dtype()))


def train_by_command() -> Measurement:
    """Times the command's steps, on documents of 300 words on average. Reading them counts as warm-up."""
    random, vocabulary = np.random.default_rng(0), np.array(words(VOCAB))

    def run(shared: dict[str, Any]) -> None:
        folder, steps = Path(shared.pop("output_dir")), shared.pop("max_steps")
        lengths = random.geometric(1 / 300, steps * ROWS * LENGTH // 300)
        (folder / "text.txt").write_text("\n".join(" ".join(random.choice(vocabulary, length)) for length in lengths))
        flags = {"data": folder / "text.txt", "output_dir": folder / "out", "max_steps": steps, "model": SHAPE}
        flags |= {"tokenizer": "word", "vocab_size": VOCAB, "sequence_length": LENGTH, "batch_size": ROWS}
        run_command("train", "lm", **flags, training=shared | {"compile_layers": True})

    watch = timed_training(run, WARM_UP_STEPS, STEPS)
    return watch.measurement(STEPS * ROWS * LENGTH, "tokens")


def generate(make_model: Any, batch: int, **settings: Any) -> Measurement:
    model = make_model().to(DEVICE, fast_dtype()).eval()
    prompts = torch.randint(1, VOCAB, (batch, BLOCK), device=DEVICE)
    settings |= {"attention_mask": torch.ones_like(prompts), "do_sample": False, "pad_token_id": 1}
    write = partial(model.generate, prompts, max_new_tokens=NEW_TOKENS, **settings)
    watch = timed(write, write)
    steps, width = (NEW_TOKENS // BLOCK * settings["steps"], BLOCK) if "steps" in settings else (NEW_TOKENS, 1)
    work = decoding(weights_in(model) + VOCAB * WIDTH, batch * width, steps, fast_dtype())
    return watch.measurement(batch * NEW_TOKENS, "tokens", work)


def cases(args: Any) -> Iterator[Case]:
    yield Case(baseline := "train GPT-2, Trainer", partial(train, gpt2, stock=True))
    yield Case(f"{baseline} with torch_compile", partial(train, gpt2, stock=True, torch_compile=True), baseline)
    yield Case("train causal, Trainer", partial(train, ours, stock=True), baseline)
    yield Case("train causal, LMTrainer with AdamW", partial(train, ours, muon=False), baseline)
    yield Case("train causal, LMTrainer", partial(train, ours), baseline)
    yield Case("train causal, LMTrainer, uncompiled", partial(train, ours, compile=False), baseline)
    yield Case(packed := "train causal, LMTrainer, packed", partial(train, ours, packed=True), baseline)
    yield Case("train causal, command", train_by_command, packed, work_of=packed)
    yield Case("train masked, LMTrainer", partial(train, partial(ours, "masked")), baseline)
    yield Case("train block diffusion, LMTrainer", partial(train, partial(ours, "block_diffusion")), baseline)
    writers = {"GPT-2": partial(generate, gpt2), "causal": partial(generate, ours)}
    writers["block diffusion in 4 steps"] = partial(generate, partial(ours, "block_diffusion"), steps=4)
    for name, write in writers.items():
        baseline = None if name == "GPT-2" else "generate GPT-2, batch 10"
        yield Case(f"generate {name}, batch 10", partial(write, 10), baseline, partial(write, 1))
