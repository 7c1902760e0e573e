"""Times a bridge's training and generation, on batches of ids that are made beforehand."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import padded_bridge
import torch
from limits import Work, decoding, head_of, weights_in
from stand_ins import TRANSLATOR, backbones
from timing import DEVICE, ON_GPU, Case, Measurement, sized, timed, timed_training

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeTrainer, XBridgeTrainingArguments, count_loss_items
from hf_lmtools.models.common.loading import fast_dtype
from hf_lmtools.models.common.padding import pad_ids
from hf_lmtools.models.xbridge.executor import TokenType

# Median tokens of source, prompt and answer, and the sigma of a row's log-normal size.
WORKLOADS = {"sentences": (24, 0, 20, 0.6), "problems": (70, 110, 160, 0.35)}
NEW_TOKENS, STEPS = sized((128, 8), (64, 2), (3, 1))

Batch = dict[str, torch.Tensor]


@functools.cache
def bridge() -> Any:
    with DEVICE:
        return XBridgeForConditionalGeneration.from_backbones(**backbones()).to(DEVICE)


def draw_lengths(count: int, workload: str, seed: int = 0) -> list[list[int]]:
    """Returns each row's token counts for the source, the prompt, the English answer and the target."""
    *medians, sigma = WORKLOADS[workload]
    random = np.random.default_rng(seed)
    size = random.lognormal(0, sigma, count).clip(0.15, 4)
    source_spread, target_spread = random.uniform(0.85, 1.15, (2, count))
    factors = np.stack([size * source_spread, size**0.5, size, 1.25 * size * target_spread], axis=1)
    return (factors * [*medians, medians[2]]).astype(int).clip(min=[3, 0, 3, 3]).tolist()


def make_batch(lengths: list[list[int]], languages: int = 1) -> Batch:
    """No two prompts share a token, so nothing is gained from a shared prefix."""
    sources, prompts, answers, targets = zip(*lengths, strict=True)

    def texts(sizes: Any) -> list[list[int]]:
        return [np.random.randint(5, 2000, int(size)).tolist() for size in sizes]

    batch = {"labels": pad_ids(texts(answers), -100)[0], "target_ids": pad_ids(texts(targets), -100)[0]}
    batch["input_ids"], batch["attention_mask"] = pad_ids(texts(sources), 1)
    batch["english_ids"], batch["english_attention_mask"] = pad_ids(texts(1.1 * np.array(answers)), 1)
    filled = [[1, *[0] * (source + 1), *prompt] for source, prompt in zip(sources, texts(prompts), strict=True)]
    batch["prompt_ids"], batch["prompt_attention_mask"] = pad_ids(filled, 0, left=True)
    batch["prompt_token_types"] = (batch["prompt_ids"] == 0) * batch["prompt_attention_mask"] * TokenType.SOURCE
    batch["tgt_lang_ids"] = (10 + torch.arange(languages)).expand(len(lengths), -1)[..., None].contiguous()
    return batch | {"tgt_lang_mask": torch.ones_like(batch["tgt_lang_ids"])}


def shuffled_batches(workload: str, size: int, seed: int = 0) -> list[Batch]:
    lengths = draw_lengths(size * STEPS, workload, seed)
    return [make_batch(lengths[start : start + size]) for start in range(0, len(lengths), size)]


def warm_up_batches(workload: str, size: int) -> list[Batch]:
    """Returns batches of other lengths than the timed ones, since a CPU builds a kernel for each new shape."""
    return shuffled_batches(workload, size, seed=1)[:2]


def on_device(batch: Batch) -> Batch:
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def prepared(stage: int, compile: bool) -> Any:
    bridge().zero_grad()
    bridge().compiling.enabled = compile
    return bridge().set_stage(stage)


def training_work(model: Any, batches: list[Batch], epochs: int = 1) -> Work:
    """A frozen part costs one pass, or two if gradients go through it, and a trained one three."""
    trains = model.config.trains
    source, prompt, english = (
        sum(int(batch[f"{name}attention_mask"].sum()) for batch in batches) for name in ("", "prompt_", "english_")
    )
    answer, target, _ = count_loss_items(batches).tolist()
    encoder, decoder = map(weights_in, (model.translator.get_encoder(), model.translator.get_decoder()))
    products = source * encoder + (prompt + answer) * weights_in(model.llm) * (1 + trains("encoder"))
    if trains("encoder"):
        products += 3 * source * weights_in(model.encoder_mapping) + 2 * answer * head_of(model.llm)
    if trains("decoder"):
        trained = 3 * answer * weights_in(model.decoder_mapping) + target * weights_in(model.cross_attention)
        products += epochs * (trained + english * encoder + 2 * target * (decoder + head_of(model.translator)))
    return Work(2 * products, fast_dtype())


def train(
    stage: int, workload: str, size: int, epochs: int = 1, compile: bool = True, padded: bool = False
) -> Measurement:
    """Times training steps. The layers are compiled by default, as in any run of several minutes."""
    model, batches = prepared(stage, compile).train(), list(map(on_device, shuffled_batches(workload, size)))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-5, fused=True)

    def run(batches: list[Batch]) -> None:
        if epochs > 1:
            batches = [batch | {"llm_states": model.answer_states(**batch)} for batch in batches]
        for batch in batches * epochs:
            (padded_bridge.loss(model, batch) if padded else model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    watch = timed(partial(run, list(map(on_device, warm_up_batches(workload, size)))), partial(run, batches))
    return watch.measurement(epochs * size * STEPS, "examples", training_work(model, batches, epochs))


def train_with_trainer(stage: int, workload: str, size: int) -> Measurement:
    warm_up, batches = warm_up_batches(workload, size), shuffled_batches(workload, size)

    def run(shared: dict[str, Any]) -> None:
        args = XBridgeTrainingArguments(**shared, per_device_train_batch_size=1, train_sampling_strategy="sequential")
        XBridgeTrainer(prepared(stage, True), args, itemgetter(0), warm_up + batches).train()

    watch = timed_training(run, len(warm_up), STEPS)
    return watch.measurement(size * STEPS, "examples", training_work(bridge(), batches))


def generate(size: int, languages: int, compile: bool = False, padded: bool = False) -> Measurement:
    model, batch = prepared(1, compile).eval(), on_device(make_batch(draw_lengths(size, "problems"), languages))

    def work(tokens: int = NEW_TOKENS) -> None:
        decoder = {"max_new_tokens": tokens, "eos_token_id": TRANSLATOR[0]}  # No token has this id, so no row ends.
        if padded:
            ids = padded_bridge.generate(model, batch, tokens, decoder)
        else:
            ids = model.generate(**batch, max_new_tokens=tokens, decoder_kwargs=decoder)
        assert ids.shape == (size * languages, tokens + 2)

    watch = timed(work if ON_GPU and not padded else partial(work, 2), work)
    written = (torch.ones(rows, NEW_TOKENS) for rows in (size, size * languages))
    return watch.measurement(size, "texts", *generation_work(model, batch, *written))


def generation_work(model: Any, batch: Batch, english_mask: torch.Tensor, written_mask: torch.Tensor) -> list[Work]:
    """Counts the work that generation needs. The prompts' shared prefix counts once."""
    prompts = batch["prompt_ids"], batch["prompt_token_types"], batch["prompt_attention_mask"]
    read = model.executor.prompt_tokens(*prompts) * weights_in(model.llm)
    read += int(batch["attention_mask"].count_nonzero()) * weights_in(model.translator.get_encoder())
    return [Work(2 * read, fast_dtype()), *writing(model.llm, english_mask), *writing(model.translator, written_mask)]


def writing(model: Any, mask: torch.Tensor) -> list[Work]:
    weights = weights_in(model.get_decoder()) + head_of(model)
    return [decoding(weights, rows, 1, fast_dtype()) for rows in mask.count_nonzero(0).tolist()]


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
        if name.startswith("stage"):
            yield Case(f"{name}, uncompiled", partial(run, size, compile=False), f"{name}, padded")
        elif ON_GPU:
            yield Case(f"{name}, compiled", partial(run, size, compile=True), f"{name}, padded")
    yield Case(f"{stage1}, XBridgeTrainer", partial(train_with_trainer, *runs[0]), stage1)
    size = 48 if ON_GPU else 8
    three_epochs = partial(train, 3, "problems", size, epochs=3)
    yield Case(f"stage 3, problems, batch {size}, three epochs", three_epochs, f"{stage3}, padded")
    if ON_GPU:
        for stage, name, size in ((1, "sentences", 160), (2, "problems", 24), (3, "problems", 48)):
            yield Case(f"stage {stage}, {name}, batch {size}", partial(train, stage, name, size))
