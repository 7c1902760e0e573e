"""Training and generating with a bridge: Llama-3-8B's and NLLB-1.3B's shapes on a GPU, small ones on a CPU."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import padded_bridge
import torch
from timing import DEVICE, ON_GPU, Case, Measurement, timed, timed_training
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, LlamaConfig, M2M100Config

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeTrainer, XBridgeTrainingArguments
from hf_lmtools.models.xbridge.packing import SOURCE_SLOT
from hf_lmtools.nn.precision import fast_dtype
from hf_lmtools.nn.ragged import pad_ids

# Median tokens of source, prompt and answer, and the sigma of a row's log-normal size.
WORKLOADS = {"sentences": (24, 0, 20, 0.6), "problems": (70, 110, 160, 0.35)}
NEW_TOKENS, STEPS = (128, 8) if ON_GPU else (64, 2)
LLM = (128_256, 4096, 14_336, 32, 32, 8) if ON_GPU else (49_152, 576, 1536, 30, 9, 3)
TRANSLATOR = (256_206, 1024, 8192, 24, 16) if ON_GPU else (8000, 256, 1024, 3, 4)

Batch = dict[str, torch.Tensor]


@functools.cache
def bridge() -> Any:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip((*names, "num_key_value_heads"), LLM, strict=True))
    llm = LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    vocabulary, width, *sizes = TRANSLATOR
    stack = dict(zip(("ffn_dim", "layers", "attention_heads"), sizes, strict=True))
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    translator = M2M100Config(vocab_size=vocabulary, d_model=width, **stacks)
    with DEVICE:
        llm = AutoModelForCausalLM.from_config(llm, dtype=fast_dtype())
        translator = AutoModelForSeq2SeqLM.from_config(translator, dtype=fast_dtype())
        return XBridgeForConditionalGeneration.from_backbones(translator, llm).to(DEVICE)


def draw_lengths(count: int, workload: str) -> list[list[int]]:
    """Each row's tokens of source, prompt, English answer and target."""
    *medians, sigma = WORKLOADS[workload]
    random = np.random.default_rng(0)
    size = random.lognormal(0, sigma, count).clip(0.15, 4)
    source_spread, target_spread = random.uniform(0.85, 1.15, (2, count))
    factors = np.stack([size * source_spread, size**0.5, size, 1.25 * size * target_spread], axis=1)
    return (factors * [*medians, medians[2]]).astype(int).clip(min=[3, 0, 3, 3]).tolist()


def make_batch(lengths: list[list[int]], languages: int = 1) -> Batch:
    """No two prompts share a token, so nothing is gained from a common start."""
    sources, prompts, answers, targets = zip(*lengths, strict=True)

    def texts(sizes: Any) -> list[list[int]]:
        return [np.random.randint(5, 2000, int(size)).tolist() for size in sizes]

    batch = {"labels": pad_ids(texts(answers), -100)[0], "target_ids": pad_ids(texts(targets), -100)[0]}
    batch["input_ids"], batch["attention_mask"] = pad_ids(texts(sources), 1)
    batch["english_ids"], batch["english_attention_mask"] = pad_ids(texts(1.1 * np.array(answers)), 1)
    filled = [
        [1, *[SOURCE_SLOT] * (source + 1), *prompt] for source, prompt in zip(sources, texts(prompts), strict=True)
    ]
    batch["prompt_ids"], batch["prompt_attention_mask"] = pad_ids(filled, 0, left=True)
    batch["tgt_lang_ids"] = (10 + torch.arange(languages)).expand(len(lengths), -1)[..., None].contiguous()
    return batch | {"tgt_lang_mask": torch.ones_like(batch["tgt_lang_ids"])}


def shuffled_batches(workload: str, size: int) -> list[Batch]:
    lengths = draw_lengths(size * STEPS, workload)
    return [make_batch(lengths[start : start + size]) for start in range(0, len(lengths), size)]


def on_device(batch: Batch) -> Batch:
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def prepared(stage: int, compile: bool) -> Any:
    bridge().zero_grad()
    bridge().compiling.enabled = compile
    return bridge().set_stage(stage)


def train(
    stage: int, workload: str, size: int, epochs: int = 1, compile: bool = ON_GPU, padded: bool = False
) -> Measurement:
    model, batches = prepared(stage, compile).train(), list(map(on_device, shuffled_batches(workload, size)))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-5, fused=True)

    def run(batches: list[Batch]) -> None:
        if epochs > 1:
            batches = [batch | {"llm_states": model.answer_states(**batch)} for batch in batches]
        for batch in batches * epochs:
            (padded_bridge.loss(model, batch) if padded else model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    watch = timed(partial(run, batches[-2:] if ON_GPU else [make_batch([[3] * 4] * 2)]), partial(run, batches))
    return watch.measurement(epochs * size * STEPS / watch.seconds, "examples/s")


def train_with_trainer(stage: int, workload: str, size: int) -> Measurement:
    def make_trainer(shared: dict[str, Any]) -> XBridgeTrainer:
        batches = shuffled_batches(workload, size)
        args = XBridgeTrainingArguments(**shared, per_device_train_batch_size=1, train_sampling_strategy="sequential")
        return XBridgeTrainer(prepared(stage, ON_GPU), args, itemgetter(0), batches[-2:] + batches)

    watch = timed_training(make_trainer, 2, STEPS)
    return watch.measurement(size * STEPS / watch.seconds, "examples/s")


def generate(size: int, languages: int, compile: bool = ON_GPU, padded: bool = False) -> Measurement:
    model, batch = prepared(1, compile).eval(), on_device(make_batch(draw_lengths(size, "problems"), languages))
    decoder = {"max_new_tokens": NEW_TOKENS, "eos_token_id": TRANSLATOR[0]}  # past the vocabulary: no text ends early

    def work() -> None:
        if padded:
            ids = padded_bridge.generate(model, batch, NEW_TOKENS, decoder)
        else:
            ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, decoder_kwargs=decoder)
        assert ids.shape == (size * languages, NEW_TOKENS + 2)

    watch = timed(work, work)
    return watch.measurement(watch.seconds, "s")


def plainly(case: Callable[..., Measurement]) -> Measurement:
    with padded_bridge.stock_attention(bridge()):
        return case(compile=False, padded=True)


def cases() -> Iterator[Case]:
    runs = ((1, "sentences", 32), (2, "problems", 8), (3, "problems", 8))
    compared = {f"stage {stage}, {name}, batch {size}": partial(train, stage, name, size) for stage, name, size in runs}
    for size, languages in ((1, 1), (12, 1), (12, 4)):
        compared[f"generate, batch {size}, {languages} language(s)"] = partial(generate, size, languages)
    for name, case in compared.items():
        yield f"{name}, padded", partial(plainly, case)
        yield name, case
    yield "stage 1, sentences, batch 32, XBridgeTrainer", partial(train_with_trainer, 1, "sentences", 32)
    size = 48 if ON_GPU else 8
    yield f"stage 3, problems, batch {size}, three epochs", partial(train, 3, "problems", size, epochs=3)
    if ON_GPU:
        for stage, name, size in ((1, "sentences", 160), (2, "problems", 24), (3, "problems", 48)):
            yield f"stage {stage}, {name}, batch {size}", partial(train, stage, name, size)
        yield "stage 1, sentences, batch 32, uncompiled", partial(train, 1, "sentences", 32, compile=False)
        yield "generate, batch 1, uncompiled", partial(generate, 1, 1, compile=False)
