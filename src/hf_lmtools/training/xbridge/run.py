"""Runs a bridge's recipe: reads and completes the data, trains each phase, and saves the bridge."""

import gc
import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import set_seed

from ...data.cache import digest
from ...data.collator import XBridgeCollator
from ...data.corpus import Corpus
from ...models.common.loading import weight_checksum
from ...models.xbridge.loading_xbridge import lora_config
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...models.xbridge.prompts import PLAIN_TURN
from ...pipelines.loading import open_bridge
from ...text.detection import general_label
from ...text.languages import ENGLISH, match_code
from ...text.profiles import fit_profile
from ..divergence import check_losses
from ..options import batch_arguments, start_processes, trainer_arguments, uses_cpu
from ..run_folder import RunFolder
from ..trainer import publish_if_asked
from .kept_states import STATE_BUFFER_GIB
from .recipe import Phase, Recipe
from .recipe_data import RecipeData, Split
from .routes import TRANSLATION_METRICS, choose_routes
from .trainer import XBridgeTrainer, XBridgeTrainingArguments
from .warm_start import warm_start_encoder

logger = logging.getLogger(__name__)

PROFILE_ROWS = 50_000
DECODER_PHASES = ("stage1_decoder", "stage3")
SHARED_ARGUMENTS: dict[str, Any] = {"adam_beta2": 0.98, "warmup_steps": 0.03, "logging_steps": 25}


@dataclass
class TrainingResult:
    """Holds what `train_bridge` returns."""

    model: Bridge
    processor: XBridgeProcessor
    validation: Corpus
    scores: dict[str, dict[str, float]]
    """The last validation scores of each phase, and each route's score for each side of each language."""


def train_bridge(recipe: Recipe) -> TrainingResult:
    """Trains a bridge, chooses its routes, and saves it with its processor in `recipe.output_dir`.

    If the folder holds an interrupted run with the same settings, that run is resumed.

    Args:
        recipe: the backbones, the data and the settings of each phase.

    Returns:
        An object with the trained `model`, its `processor`, the `validation` corpus, and the `scores` of each phase and
        route.

    Raises:
        FileExistsError: if the folder already holds a model and `overwrite` is not set, or another run is using it.
        ValueError: if the data is unusable, an interrupted run had other settings, or training diverges.

    Example:
        ```python
        from hf_lmtools import Phase, Recipe, WarmStart, train_bridge

        # These few steps only try out the set-up. Leave out the last four arguments for a real run.
        recipe = Recipe(
            output_dir="trial-bridge",
            translator="facebook/nllb-200-distilled-600M",
            llm="HuggingFaceTB/SmolLM2-135M-Instruct",
            data="corpus/train",
            languages=["de", "fr"],
            warm_start=WarmStart(texts=100, encoder_steps=2, decoder_steps=2),
            stage1=Phase(batch_size=4, max_steps=2),
            stage1_decoder=Phase(batch_size=4, max_steps=2),
            route_rows=0,
        )
        print(train_bridge(recipe).scores)
        ```
    """
    start_processes(recipe.training)
    with RunFolder(recipe.output_dir, recipe.overwrite).claimed(recipe.backbones) as folder:
        result = _train(recipe, folder)
    publish_if_asked(recipe, result.model, result.processor, result.scores)
    return result


def _train(recipe: Recipe, folder: RunFolder) -> TrainingResult:
    processor, earlier_languages = _processor(recipe)
    phases = _plan_phases(recipe, processor.use_decoder, folder)
    last_task = "translate" if recipe.task_data is None else "answer"
    has_warm_start = recipe.start_from is None and recipe.warm_start.encoder_steps > 0
    if recipe.lora is not None:
        lora_config(recipe.lora)
    data = RecipeData(recipe, processor, recipe.languages or earlier_languages)

    set_seed(recipe.seed)
    model = _model(recipe).to(PartialState().device)
    folder.check_keeps({role: record["name"] for role, record in model.config.backbones.items()})
    corpus, validation, splits = Corpus([]), Corpus([]), {}
    if has_warm_start or last_task == "translate" or any(arguments.stage == 1 for arguments in phases.values()):
        corpus, validation = data.translations(model)
        splits["translate"] = data.translation_split(model, corpus, validation)
    if last_task == "answer":
        splits["answer"] = data.task_split(model)
    folder.open(_settings(recipe, model, [vars(corpus), data.task_rows]), processor, model.config)

    if has_warm_start and not folder.load_if_finished("warm_start", model):
        sample = corpus.sample(math.ceil(recipe.warm_start.texts / (len(corpus.sources) + 1)), recipe.seed)
        gib = recipe.training.get("state_buffer_gib", STATE_BUFFER_GIB)
        warm_start_encoder(model, processor, sample, recipe.warm_start.encoder_steps, recipe.seed, gib)
        folder.mark_finished("warm_start", model, {})
    for name, arguments in phases.items():
        task = "translate" if arguments.stage == 1 else "answer"
        if task == last_task and name in ("stage1", "stage2"):
            _prepare_encoder_side(model, recipe, is_new_task=task != processor.task)
        processor.task = task
        if not folder.load_if_finished(name, model):
            logger.info("Training %s", name)
            phase_scores = _train_phase(model, processor, arguments, splits[task], folder.last_checkpoint(name))
            folder.mark_finished(name, model, phase_scores)
    scores = {name: folder.scores(name) for name in phases}

    processor.task = last_task
    _fit_language_profiles(processor, list(splits.values()))
    model.config.languages += [tag for tag in data.languages if not match_code(tag, tuple(model.config.languages))]
    model.set_stage(1).eval()
    if recipe.route_rows:
        metric = recipe.metric if last_task == "answer" or recipe.metric in TRANSLATION_METRICS else "chrf"
        scores |= choose_routes(model, processor, splits[last_task].routing, metric, recipe.route_rows)
    folder.finish(recipe, scores, model, processor)
    return TrainingResult(model, processor, validation, scores)


def _plan_phases(recipe: Recipe, has_decoder: bool, folder: RunFolder) -> dict[str, XBridgeTrainingArguments]:
    """Returns the arguments of each phase that runs. Building them up front reports mistakes early."""
    stages = {"stage1": (1, None if recipe.joint else "encoder"), "stage1_decoder": (1, "decoder")}
    phases = {}
    for name, (stage, side) in (stages | {"stage2": (2, None), "stage3": (3, None)}).items():
        phase: Phase = getattr(recipe, name)
        if not recipe.why_skipped(name) and phase.max_steps != 0 and (has_decoder or name not in DECODER_PHASES):
            arguments: dict[str, Any] = {
                "output_dir": str(folder.work / name),
                "stage": stage,
                "side": side,
                "eval_strategy": "steps",
                "fp16": recipe.dtype == "float16" and not uses_cpu(recipe.training),  # It needs loss scaling.
                "learning_rate": phase.learning_rate,
                **batch_arguments(phase.batch_size, phase.device_batch_size),
                "num_train_epochs": phase.epochs,
                "max_steps": phase.max_steps or -1,
                "state_passes": phase.state_passes,
                "eval_steps": phase.eval_steps,
                "save_steps": phase.save_steps,
                "decoder_warm_start_steps": recipe.warm_start.decoder_steps if name == "stage1_decoder" else 0,
            }
            phases[name] = XBridgeTrainingArguments(**SHARED_ARGUMENTS | arguments | trainer_arguments(recipe))
    return phases


def _train_phase(
    model: Bridge, processor: XBridgeProcessor, args: XBridgeTrainingArguments, split: Split, checkpoint: str | None
) -> dict[str, float]:
    """Trains one phase, from `checkpoint` if there is one, and returns its last validation scores."""
    if not len(split.validation):
        args.eval_strategy = "no"
    trainer = XBridgeTrainer(model, args, XBridgeCollator(processor), split.training, split.validation)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_state()
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    del trainer
    gc.collect()  # This frees the optimiser and the kept states, and removes DDP's hooks from the model.
    scores = {
        name.removeprefix("eval_"): value
        for name, value in (evaluations or [{}])[-1].items()
        if name.endswith(("loss", "bleu", "chrf"))
    }
    check_losses(scores, f"in {Path(args.output_dir).name}")
    return scores


def _processor(recipe: Recipe) -> tuple[XBridgeProcessor, list[str]]:
    """Returns the processor, and the languages of the `start_from` bridge if there is one."""
    if recipe.start_from is None:
        options: dict[str, Any] = {"use_chat_template": recipe.use_chat_template, "prompts": recipe.prompts}
        options |= {"use_decoder": recipe.bridge.get("use_decoder", True), "split_sentences": recipe.split_sentences}
        processor, languages = XBridgeProcessor.from_backbones(**recipe.backbones, **options), []
    else:
        config, processor = open_bridge(recipe.start_from)
        languages = config.languages
        processor.prompts |= recipe.prompts
        processor.split_sentences &= recipe.split_sentences
        if not recipe.use_chat_template and processor.turn != PLAIN_TURN:
            raise ValueError(f"{recipe.start_from} was trained with a chat template. Leave out `use_chat_template`.")
    if recipe.instruction is not None:
        processor.instruction = recipe.instruction
    return processor, languages


def _model(recipe: Recipe) -> Bridge:
    if recipe.start_from is None:
        return Bridge.from_backbones(**recipe.backbones, dtype=recipe.dtype, **recipe.bridge)
    return Bridge.from_pretrained(recipe.start_from, **recipe.backbones, dtype=recipe.dtype, **recipe.bridge)


def _fit_language_profiles(processor: XBridgeProcessor, splits: list[Split]) -> None:
    """Fits a detection profile per language, so that the bridge detects even those that the identifier lacks."""
    texts = defaultdict(list)
    parts = (islice(rows, PROFILE_ROWS) for split in splits for rows in (split.routing, split.training))
    for row in chain.from_iterable(parts):
        texts[row["src_lang"]].append(row["source"])
        texts[ENGLISH].append(row["english"])
    fitted = {language: fit_profile(sources, general_label) for language, sources in texts.items()}
    processor.language_profiles = fitted | processor.language_profiles


def _prepare_encoder_side(model: Bridge, recipe: Recipe, is_new_task: bool) -> None:
    if is_new_task and (offsets := model.encoder_mapping.prompt_offsets) is not None:
        offsets.data.zero_()  # They were learned for another prompt, and make the LLM repeat its input.
    if recipe.lora is not None and model.llm_lora is None:
        set_seed(recipe.seed)
        model.add_llm_lora(**recipe.lora)


def _settings(recipe: Recipe, model: Bridge, data: object) -> dict[str, Any]:
    """Returns the settings that must match for a run to resume. Data and models are compared by content, not name."""
    not_compared = ("output_dir", "overwrite", "data", "validation_data", "task_data", *recipe.backbones)
    settings = {name: value for name, value in vars(recipe).items() if name not in not_compared}
    settings["start_from"] = recipe.start_from and weight_checksum(model.encoder_mapping)
    checksums = {role: record["checksum"] for role, record in model.config.backbones.items()}
    return settings | checksums | {"data": digest(data)}
