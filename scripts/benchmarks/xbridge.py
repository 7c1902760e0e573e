"""Training and generating with a bridge: Llama-3-8B's and NLLB-1.3B's shapes on a GPU, small ones on a CPU."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import padded_bridge
import torch
from limits import Work, decoding, weights_in
from timing import DEVICE, ON_GPU, Case, Measurement, timed, timed_training
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, LlamaConfig, M2M100Config

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeTrainer, XBridgeTrainingArguments
from hf_lmtools.models.xbridge.packing import SOURCE_SLOT
from hf_lmtools.models.xbridge.stages import STAGES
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


def training_work(stage: int, batches: list[Batch], epochs: int = 1) -> Work:
    """A frozen part costs one pass, or two if gradients go through it, and a trained one three."""
    model, trains = bridge(), STAGES[stage]
    source, prompt, english = (
        sum(int(batch[f"{name}attention_mask"].sum()) for batch in batches) for name in ("", "prompt_", "english_")
    )
    answer, target = (sum(int((batch[name] != -100).sum()) for batch in batches) for name in ("labels", "target_ids"))
    encoder, decoder = map(weights_in, (model.translator.get_encoder(), model.translator.get_decoder()))
    products = source * encoder + (prompt + answer) * weights_in(model.llm) * (1 + trains.encoder_side)
    if trains.encoder_side:
        products += 3 * source * weights_in(model.encoder_mapping) + 2 * answer * LLM[0] * LLM[1]
    if trains.decoder_side:
        trained = 3 * answer * weights_in(model.decoder_mapping) + target * weights_in(model.cross_attention)
        products += epochs * (trained + english * encoder + 2 * target * (decoder + TRANSLATOR[0] * TRANSLATOR[1]))
    return Work(2 * products, fast_dtype())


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
    return watch.measurement(epochs * size * STEPS, "examples", training_work(stage, batches, epochs))


def train_with_trainer(stage: int, workload: str, size: int) -> Measurement:
    batches = shuffled_batches(workload, size)

    def make_trainer(shared: dict[str, Any]) -> XBridgeTrainer:
        args = XBridgeTrainingArguments(**shared, per_device_train_batch_size=1, train_sampling_strategy="sequential")
        return XBridgeTrainer(prepared(stage, ON_GPU), args, itemgetter(0), batches[-2:] + batches)

    watch = timed_training(make_trainer, 2, STEPS)
    return watch.measurement(size * STEPS, "examples", training_work(stage, batches))


def generate(size: int, languages: int, compile: bool = ON_GPU, padded: bool = False) -> Measurement:
    model, batch = prepared(1, compile).eval(), on_device(make_batch(draw_lengths(size, "problems"), languages))

    def work(tokens: int = NEW_TOKENS) -> None:
        decoder = {"max_new_tokens": tokens, "eos_token_id": TRANSLATOR[0]}  # past the vocabulary: no text ends early
        if padded:
            ids = padded_bridge.generate(model, batch, tokens, decoder)
        else:
            ids = model.generate(**batch, max_new_tokens=tokens, decoder_kwargs=decoder)
        assert ids.shape == (size * languages, tokens + 2)

    watch = timed(work if ON_GPU else partial(work, 2), work)
    llm, writer = weights_in(model.llm), weights_in(model.translator.get_decoder()) + TRANSLATOR[0] * TRANSLATOR[1]
    return watch.measurement(
        size,
        "texts",
        Work(2 * llm * int(batch["prompt_attention_mask"].sum()), fast_dtype()),
        decoding(llm + LLM[0] * LLM[1], size, NEW_TOKENS, fast_dtype()),
        decoding(writer, size * languages, NEW_TOKENS, fast_dtype()),
    )


def plainly(case: Callable[..., Measurement]) -> Measurement:
    with padded_bridge.stock_attention(bridge()):
        return case(compile=False, padded=True)


def cases(args: Any) -> Iterator[Case]:
    runs = ((1, "sentences", 32 if ON_GPU else 30), (2, "problems", 8), (3, "problems", 8))
    compared = {
        f"stage {stage}, {name}, batch {size}": (partial(train, stage, name), size) for stage, name, size in runs
    }
    stage1, _, stage3 = compared
    for size, languages in ((1, 1), (12, 1), (12, 4)):
        compared[f"generate, batch {size}, {languages} language(s)"] = partial(generate, languages=languages), size
    for name, (run, size) in compared.items():
        tenth = None if size % 10 else partial(run, size // 10)
        yield Case(f"{name}, padded", partial(plainly, partial(run, size)), None, tenth and partial(plainly, tenth))
        yield Case(name, partial(run, size), f"{name}, padded", tenth)
    yield Case(f"{stage1}, XBridgeTrainer", partial(train_with_trainer, *runs[0]), stage1)
    size = 48 if ON_GPU else 8
    three_epochs = partial(train, 3, "problems", size, epochs=3)
    yield Case(f"stage 3, problems, batch {size}, three epochs", three_epochs, f"{stage3}, padded")
    if ON_GPU:
        for stage, name, size in ((1, "sentences", 160), (2, "problems", 24), (3, "problems", 48)):
            yield Case(f"stage {stage}, {name}, batch {size}", partial(train, stage, name, size))
        yield Case(f"{stage1}, uncompiled", partial(train, *runs[0], compile=False), stage1)
        yield Case("generate, batch 1, uncompiled", partial(generate, 1, 1, compile=False))
