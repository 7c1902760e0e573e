"""Training and generating with the small family, beside GPT-2 of the same shape."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from timing import DEVICE, ON_GPU, Case, Measurement, timed, timed_training
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from hf_lmtools import LMToolsConfig, LMTrainer, LMTrainingArguments
from hf_lmtools.models.lmtools.modeling_lmtools import model_for
from hf_lmtools.nn.precision import fast_dtype

VOCAB, WIDTH, DEPTH, ROWS, LENGTH = (50_257, 768, 12, 32, 1024) if ON_GPU else (10_000, 256, 4, 16, 256)
WARM_UP_STEPS, STEPS = (5, 25) if ON_GPU else (2, 10)
BLOCK, NEW_TOKENS = 16, 128


def gpt2() -> GPT2LMHeadModel:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    shape = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": DEPTH, "n_head": WIDTH // 64, "n_positions": LENGTH}
    return GPT2LMHeadModel(GPT2Config(**shape, **dropouts, bos_token_id=None, eos_token_id=None))


def ours(objective: str = "causal", block_size: int = BLOCK) -> Any:
    shape = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": WIDTH // 64}
    return model_for(LMToolsConfig(**shape, objective=objective, mask_token_id=0, block_size=block_size))


def rows(packed: bool) -> list[dict[str, torch.Tensor]]:
    """Packed rows hold documents of 300 tokens on average."""
    random, made = np.random.default_rng(0), []
    for ids in torch.from_numpy(random.integers(1, VOCAB, (ROWS * (WARM_UP_STEPS + STEPS), LENGTH))):
        made.append({"input_ids": ids, "labels": ids})
        if packed:
            starts = np.maximum.accumulate(np.arange(LENGTH) * (random.random(LENGTH) < 1 / 300))
            made[-1]["position_ids"] = torch.from_numpy(np.arange(LENGTH) - starts)
    return made


def train(make_model: Any, stock: bool = False, packed: bool = False, **options: Any) -> Measurement:
    def make_trainer(shared: dict[str, Any]) -> Trainer:
        model, shared = make_model(), shared | {"per_device_train_batch_size": ROWS, **options}
        if not isinstance(model, GPT2LMHeadModel):
            model.model.compiling.enabled = ON_GPU  # as in any run of a few minutes
        if stock:
            return Trainer(model, TrainingArguments(**shared, bf16=fast_dtype() == torch.bfloat16), None, rows(packed))
        return LMTrainer(model, LMTrainingArguments(**shared), None, rows(packed))

    watch = timed_training(make_trainer, WARM_UP_STEPS, STEPS)
    return watch.measurement(STEPS * ROWS * LENGTH / watch.seconds, "tokens/s")


def generate(make_model: Any, batch: int, **settings: Any) -> Measurement:
    model, prompts = (
        make_model().to(DEVICE, fast_dtype()).eval(),
        torch.randint(1, VOCAB, (batch, BLOCK), device=DEVICE),
    )
    settings |= {"attention_mask": torch.ones_like(prompts), "do_sample": False, "pad_token_id": 1}
    watch = timed(*(partial(model.generate, prompts, max_new_tokens=n, **settings) for n in (BLOCK, NEW_TOKENS)))
    return watch.measurement(batch * NEW_TOKENS / watch.seconds, "tokens/s")


def cases() -> Iterator[Case]:
    yield "train GPT-2, Trainer", partial(train, gpt2, stock=True)
    yield "train GPT-2, Trainer with torch_compile", partial(train, gpt2, stock=True, torch_compile=True)
    yield "train causal, Trainer", partial(train, ours, stock=True)
    yield "train causal, LMTrainer", partial(train, ours)
    yield "train causal, LMTrainer, packed", partial(train, ours, packed=True)
    yield "train masked, LMTrainer", partial(train, partial(ours, "masked"))
    yield "train block diffusion, LMTrainer", partial(train, partial(ours, "block_diffusion"))
    for batch in (1, 32):
        yield f"generate GPT-2, batch {batch}", partial(generate, gpt2, batch)
        yield f"generate causal, batch {batch}", partial(generate, ours, batch)
        diffusion = partial(generate, partial(ours, "block_diffusion"), batch, steps=4)
        yield f"generate block diffusion in 4 steps, batch {batch}", diffusion
