"""Carries out a recipe: reads and checks the data, completes it, trains each phase, and saves the bridge."""

import dataclasses
import gc
import json
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from transformers import set_seed

from ..data.cache import digest
from ..data.collator import XBridgeCollator
from ..data.corpus import Corpus, TranslationRows, read_corpus, read_task_rows
from ..data.llm_english import write_english
from ..data.synthesis import complete_corpus
from ..models.xbridge.languages import ENGLISH, is_english
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..nn.precision import default_device
from .recipe import Phase, Recipe
from .run_folder import RunFolder
from .trainer import XBridgeTrainer, XBridgeTrainingArguments
from .warm_start import warm_start_encoder

logger = logging.getLogger(__name__)

MAX_HELD_OUT_SHARE = 0.1
SHARED_ARGUMENTS = {
    "adam_beta2": 0.98,
    "warmup_steps": 0.03,
    "logging_steps": 25,
    "save_total_limit": 2,
    "report_to": "none",
}


@dataclass
class TrainingResult:
    model: Bridge
    processor: XBridgeProcessor
    validation: Corpus
    scores: dict[str, dict[str, float]]
    """The last validation of each phase."""


def train_bridge(recipe: Recipe) -> TrainingResult:
    """Trains the bridge that `recipe` describes and saves it in `recipe.output_dir`, resuming any earlier attempt."""
    folder = RunFolder(recipe.output_dir, recipe.overwrite)
    state = PartialState(cpu=_uses_cpu(recipe))
    backbones = {"translator": recipe.translator, "llm": recipe.llm, "encoder": recipe.encoder}
    processor = XBridgeProcessor.from_backbones(
        **backbones,
        use_decoder=recipe.bridge.get("use_decoder", True),
        use_chat_template=recipe.use_chat_template,
        prompts=recipe.prompts,
    )
    phases = _plan_phases(recipe, processor.use_decoder, folder, state.num_processes)
    data = _Data.read(recipe, processor)

    set_seed(recipe.seed)
    dtype = recipe.dtype if recipe.dtype == "auto" else getattr(torch, recipe.dtype)
    model = Bridge.from_backbones(**backbones, dtype=dtype, **recipe.bridge).to(state.device)
    with state.main_process_first():
        corpus, validation = data.complete(recipe, model, processor)
    if state.is_main_process:
        folder.open(_settings(recipe, model, [vars(corpus), data.task_rows], state.num_processes))
    state.wait_for_everyone()

    def finish(step: str, scores: dict[str, float]) -> None:
        if state.is_main_process:
            folder.mark_finished(step, model, scores)
        state.wait_for_everyone()

    if recipe.warm_start.encoder_steps and not folder.load_if_finished("warm_start", model):
        sample = corpus.sample(recipe.warm_start.sentences, recipe.seed)
        warm_start_encoder(model, processor, sample, recipe.warm_start.encoder_steps, recipe.seed)
        finish("warm_start", {})

    rows = {"translate": (TranslationRows(corpus), TranslationRows(validation)), "answer": data.split_task_rows(recipe)}
    for name, (task, arguments) in phases.items():
        processor.task = task
        if not folder.load_if_finished(name, model):
            logger.info("Training %s", name)
            finish(name, _train_phase(model, processor, arguments, *rows[task], folder.last_checkpoint(name)))
    scores = {name: folder.scores(name) for name in phases}

    model.set_stage(1).eval()
    if state.is_main_process:
        model.save_pretrained(folder.path)
        processor.save_pretrained(folder.path)
        (folder.path / "validation.json").write_text(json.dumps(scores, indent=2))
    state.wait_for_everyone()
    if state.is_main_process:
        folder.close()
    return TrainingResult(model, processor, validation, scores)


@dataclass
class _Data:
    """The user's data, read and checked before any model loads."""

    languages: list[str]
    corpus: Corpus | None
    validation: Corpus | None
    task_rows: list[dict[str, Any]]

    @classmethod
    def read(cls, recipe: Recipe, processor: XBridgeProcessor) -> "_Data":
        codes = {processor.encoder_vocabulary.source_code(tag): tag for tag in recipe.languages if not is_english(tag)}
        if not (languages := list(codes.values())):
            raise ValueError("No language besides English is given. Pass some, as in `--languages de fr`.")
        if processor.use_decoder:
            processor.target_languages([languages])
        corpus, validation = (
            None if data is None else read_corpus(data, languages) for data in (recipe.data, recipe.validation_data)
        )
        if corpus is not None:
            corpus = corpus.sample(recipe.max_sentences or len(corpus), recipe.seed)
        if validation is not None:
            validation = validation.sample(recipe.validation_sentences, recipe.seed)
        collator = XBridgeCollator(processor)
        for part in filter(None, (corpus, validation)):
            collator.check(TranslationRows(part if part.sources else Corpus(part.english, {ENGLISH: part.english})))
        task_rows = [] if recipe.task_data is None else read_task_rows(recipe.task_data, processor.use_decoder)
        processor.task = "answer"
        collator.check(task_rows)
        processor.task = "translate"
        return cls(languages, corpus, validation, task_rows)

    def complete(self, recipe: Recipe, model: Bridge, processor: XBridgeProcessor) -> tuple[Corpus, Corpus]:
        """Returns the training and validation corpora, each in all languages."""
        corpus, validation = self.corpus, self.validation
        missing = [language for language in self.languages if corpus is None or language not in corpus.sources]
        if missing and model.translator is None:
            raise ValueError(f"The data lacks {', '.join(missing)}. Add those sides, or a `translator` to make them.")
        if corpus is None:
            corpus = Corpus(write_english(model.llm, processor.tokenizer, recipe.written_sentences, recipe.seed))
        elif missing:
            logger.info("The data has no %s, so the translator makes that", ", ".join(missing))
        if validation is None:
            corpus, validation = corpus.hold_out(_held_out(len(corpus), recipe), recipe.seed)
        corpus = complete_corpus(corpus, self.languages, model, processor, recipe.synthetic_sources)
        return corpus, complete_corpus(validation, self.languages, model, processor) if validation else validation

    def split_task_rows(self, recipe: Recipe) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        rows = random.Random(recipe.seed).sample(self.task_rows, len(self.task_rows))
        count = _held_out(len(rows), recipe)
        return rows[count:], rows[:count]


def _held_out(size: int, recipe: Recipe) -> int:
    return min(recipe.validation_sentences, int(size * MAX_HELD_OUT_SHARE))


def _uses_cpu(recipe: Recipe) -> bool:
    return recipe.training.get("use_cpu", default_device().type == "cpu")


def _plan_phases(
    recipe: Recipe, has_decoder: bool, folder: RunFolder, processes: int
) -> dict[str, tuple[str, XBridgeTrainingArguments]]:
    """The task and the arguments of each phase that runs, made first so that a mistake in them shows at once."""
    known = {field.name for field in dataclasses.fields(XBridgeTrainingArguments)}
    if unknown := sorted(recipe.training.keys() - known):
        raise ValueError(f"`training` has no option {unknown[0]!r}. It takes the fields of TrainingArguments.")
    # Apart, stage 1's two sides are stages 2 and 3 on translation data.
    table = {
        "stage1": ("translate", 1 if recipe.joint else 2, True),
        "stage1_decoder": ("translate", 3, has_decoder and not recipe.joint),
        "stage2": ("answer", 2, recipe.task_data is not None),
        "stage3": ("answer", 3, recipe.task_data is not None and has_decoder),
    }
    phases = {}
    for name, (task, stage, runs) in table.items():
        phase: Phase = getattr(recipe, name)
        if runs and phase.max_steps != 0:
            device_batch_size, accumulation = _split_batch(phase, processes)
            arguments = {
                "output_dir": str(folder.work / name),
                "stage": stage,
                "seed": recipe.seed,
                "use_cpu": _uses_cpu(recipe),
                "learning_rate": phase.learning_rate,
                "per_device_train_batch_size": device_batch_size,
                "per_device_eval_batch_size": phase.device_batch_size,
                "gradient_accumulation_steps": accumulation,
                "num_train_epochs": phase.epochs,
                "max_steps": phase.max_steps or -1,
                "state_passes": phase.state_passes,
                "eval_steps": phase.eval_steps,
                "save_steps": phase.save_steps,
                "decoder_warm_start_steps": recipe.warm_start.decoder_steps if name == "stage1_decoder" else 0,
            }
            phases[name] = task, XBridgeTrainingArguments(**SHARED_ARGUMENTS | arguments | recipe.training)
    return phases


def _split_batch(phase: Phase, processes: int) -> tuple[int, int]:
    """Rows a device and accumulation steps that make exactly `batch_size`."""
    rows, rest = divmod(phase.batch_size, processes)
    if rest:
        raise ValueError(
            f"A `batch_size` of {phase.batch_size} cannot be shared by {processes} processes. Use a multiple."
        )
    accumulation = next(
        steps for steps in range(math.ceil(rows / phase.device_batch_size), rows + 1) if rows % steps == 0
    )
    return rows // accumulation, accumulation


def _train_phase(
    model: Bridge,
    processor: XBridgeProcessor,
    arguments: XBridgeTrainingArguments,
    rows: Sequence[Any] | TranslationRows,
    validation: Sequence[Any] | TranslationRows,
    checkpoint: str | None,
) -> dict[str, float]:
    arguments.eval_strategy = "steps" if len(validation) else "no"
    trainer = XBridgeTrainer(model, arguments, train_dataset=rows, eval_dataset=validation, processing_class=processor)
    trainer.train(resume_from_checkpoint=checkpoint)
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    del trainer
    gc.collect()  # frees the optimiser and the kept states, and takes DDP's hooks off the model
    return {
        name.removeprefix("eval_"): value
        for name, value in (evaluations or [{}])[-1].items()
        if name.endswith(("loss", "bleu", "chrf"))
    }


def _settings(recipe: Recipe, model: Bridge, data: object, processes: int) -> dict[str, Any]:
    """What must be the same for a run to resume. Data and backbones count by content, not by name."""
    by_content = ("output_dir", "overwrite", "data", "validation_data", "task_data", "llm", "translator", "encoder")
    settings = dataclasses.asdict(dataclasses.replace(recipe, **dict.fromkeys(by_content)))
    checksums = {role: record["checksum"] for role, record in model.config.backbones.items()}
    return settings | checksums | {"data": digest(data), "number of processes": processes}
