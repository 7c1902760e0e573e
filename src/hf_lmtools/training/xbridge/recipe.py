"""All that a training run depends on. Defaults live here; YAML files and flags hold only what differs."""

from dataclasses import dataclass, field
from typing import Any

from ...models.common.loading import DTYPES
from ...models.xbridge.configuration_xbridge import XBridgeConfig
from ..options import check_names, check_positive, check_training
from .routes import METRICS, TRANSLATION_METRICS
from .trainer import XBridgeTrainingArguments

NOT_IN_A_BRIDGES_RECIPE = {
    **dict.fromkeys(("stage", "side"), "Each phase has its own."),
    "decoder_warm_start_steps": "Set `warm_start.decoder_steps`.",
    "label_smoothing_factor": "A bridge computes its own losses.",
    **dict.fromkeys(
        ("predict_with_generate", "generation_max_length", "generation_num_beams"),
        "It needs a `compute_metrics`; a recipe scores `training.scored_rows` answers.",
    ),
}


@dataclass
class WarmStart:
    """Regression that fits the mappings before stage 1.

    Args:
        texts: how many texts, over all languages, the encoder mapping is fitted on; fewer if their states would pass
            `training.state_buffer_gib`.
        encoder_steps: steps for the encoder mapping; 0 leaves it random.
        decoder_steps: steps for the decoder mapping; 0 leaves it random.
    """

    texts: int = 60_000
    encoder_steps: int = 4000
    decoder_steps: int = 1000


@dataclass
class Phase:
    """One run of the trainer.

    Args:
        learning_rate: AdamW's peak rate.
        batch_size: rows an optimiser step, over all devices.
        device_batch_size: the most rows on one device at once; gradients accumulate to make up the rest.
        epochs: passes over the data.
        max_steps: optimiser steps, in place of epochs; 0 skips the phase.
        state_passes: on the decoder side, passes over the kept LLM states; by default one an epoch.
        eval_steps: steps between validations; there is always one at the end.
        save_steps: steps between the checkpoints that an interrupted run resumes from.
    """

    learning_rate: float = 2e-4
    batch_size: int = 32
    device_batch_size: int = 32
    epochs: float = 1.0
    max_steps: int | None = None
    state_passes: int | None = None
    eval_steps: int = 500
    save_steps: int = 500

    def __post_init__(self) -> None:
        check_positive(self, "learning_rate", "batch_size", "device_batch_size", "epochs", "eval_steps", "save_steps")


@dataclass
class Recipe:
    """Trains a bridge.

    Args:
        output_dir: where the bridge is saved. An interrupted run in it is resumed.
        start_from: a trained bridge, on which only stages 2 and 3 then run.
        llm: the frozen English LLM: a model id or a folder.
        translator: NLLB, M2M100, mBART-50, T5 or MADLAD-400.
        encoder: a separate model to read with.
        languages: the languages to train on besides English, as names, ISO tags or the translator's codes.
        unseen_languages: further languages, which get a route but no training.
        data: aligned files' common start, English text, or a table. Without it, the LLM writes the English.
        validation_data: like data; by default, sentences are held out of data.
        task_data: instruction data or prompts alone, on which stages 2 and 3 then run.
        instruction: the task in words, as the system prompt on every route.
        metric: what routes are chosen by: chrf or chrf++, and for a task also rouge_l or accuracy (of the last number).
        max_task_rows: trains on a sample of task_data of this size.
        languages_per_row: how many of the languages each English task row is put into.
        max_answer_tokens: the longest answer that the LLM writes to a prompt; longer ones are left out.
        lora: fields of PEFT's LoraConfig, or {} for rank 16, for an adapter on the LLM in the last encoder-side stage.
        route_rows: validation rows a language that its routes are chosen on; 0 leaves all to the cascade.
        max_sentences: trains on a sample of data of this size.
        written_sentences: how many sentences the LLM writes when there is no data.
        validation_sentences: how many sentences, and how many task rows, validation uses.
        synthetic_sources: has the encoder read machine translations even where data has human ones.
        articleless_share: of stage 1's sources, the share that lose their articles, as most languages have none.
        use_chat_template: prompts the LLM through its chat template, if it has one.
        split_sentences: encodes and decodes sentence by sentence; the paper takes whole texts.
        prompts: own templates for the tasks "translate" and "answer".
        bridge: fields of XBridgeConfig.
        dtype: the backbones' type; float32, bfloat16, float16, or auto for bfloat16 where the hardware is fast at it.
        joint: trains both sides at once in stage 1, as the paper does, instead of one after the other.
        warm_start: the regression before stage 1.
        stage1: stage 1's encoder side, or all of it if joint.
        stage1_decoder: stage 1's decoder side, trained from kept LLM states.
        stage2: the encoder side on task data.
        stage3: the decoder side on task data.
        training: further TrainingArguments, for every phase.
        seed: for the weights, the samples and the order of the data.
        overwrite: replaces what output_dir holds of an earlier run.
    """

    output_dir: str
    llm: str | None = None
    languages: list[str] = field(default_factory=list)
    translator: str | None = None
    encoder: str | None = None
    start_from: str | None = None
    unseen_languages: list[str] = field(default_factory=list)
    data: Any = None
    validation_data: Any = None
    task_data: Any = None
    instruction: str | None = None
    metric: str = "chrf"
    max_task_rows: int | None = None
    languages_per_row: int = 2
    max_answer_tokens: int = 512
    lora: dict[str, Any] | None = None
    route_rows: int = 200
    max_sentences: int | None = None
    written_sentences: int = 20_000
    validation_sentences: int = 200
    synthetic_sources: bool = False
    articleless_share: float = 0.25
    use_chat_template: bool = True
    split_sentences: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    bridge: dict[str, Any] = field(default_factory=dict)
    dtype: str = "auto"
    joint: bool = False
    warm_start: WarmStart = field(default_factory=WarmStart)
    stage1: Phase = field(default_factory=Phase)
    stage1_decoder: Phase = field(default_factory=lambda: Phase(learning_rate=5e-5, epochs=3))
    stage2: Phase = field(default_factory=lambda: Phase(learning_rate=5e-5, device_batch_size=8))
    stage3: Phase = field(default_factory=lambda: Phase(learning_rate=5e-5, device_batch_size=8, epochs=3))
    training: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"`dtype` is {self.dtype!r}; it must be one of {', '.join(DTYPES)}.")
        if not 0 <= self.articleless_share <= 1:
            raise ValueError(f"`articleless_share` is {self.articleless_share}; it must be from 0 to 1.")
        if self.metric not in METRICS:
            raise ValueError(f"`metric` is {self.metric!r}; it must be one of {', '.join(METRICS)}.")
        if self.llm is None and self.start_from is None:
            raise ValueError("Pass an `llm` for a new bridge, or a trained one as `start_from`.")
        if self.start_from is not None and (self.task_data is None or self.data is not None):
            raise ValueError("With `start_from`, only stages 2 and 3 run. Pass `task_data`, and no `data`.")
        check_positive(self, "max_sentences", "max_task_rows", "languages_per_row", "max_answer_tokens")
        check_names("bridge", self.bridge, XBridgeConfig)
        check_training(self.training, XBridgeTrainingArguments, NOT_IN_A_BRIDGES_RECIPE)
        last_encoder_phase = self.stage1 if self.task_data is None else self.stage2
        if self.lora is not None and last_encoder_phase.max_steps == 0:
            raise ValueError(
                "`lora` trains in the last encoder-side phase, which `max_steps` 0 skips. Drop one of them."
            )

    def why_skipped(self, phase: str) -> str | None:
        """The reason why the warm start or a phase is no part of this run, or `None` if it is."""
        if phase in ("stage2", "stage3"):
            return "there is no `task_data`" if self.task_data is None else None
        if self.start_from is not None:
            return "with `start_from`, only stages 2 and 3 run"
        return "`joint` trains both sides in `stage1`" if self.joint and phase == "stage1_decoder" else None

    def unused_options(self) -> dict[str, Any]:
        """For each option that this run may have no use for, the reason if it has none."""
        for_stage1 = ("joint", "validation_data", "max_sentences", "written_sentences", "synthetic_sources")
        reasons: dict[str, Any] = dict.fromkeys((*for_stage1, "articleless_share"), self.why_skipped("stage1"))
        reasons |= dict.fromkeys(
            ("max_task_rows", "languages_per_row", "max_answer_tokens"), self.why_skipped("stage2")
        )
        reasons["metric"] = self.metric not in TRANSLATION_METRICS and self.why_skipped("stage2")
        if self.data is not None:
            reasons["written_sentences"] = "there is `data`"
        else:
            reasons["max_sentences"] = reasons["max_sentences"] or "there is no `data`; set `written_sentences`"
        for name in ("stage1", "stage1_decoder", "stage2", "stage3"):
            reasons[name] = self.why_skipped(name)
            reasons[f"{name}.max_steps"] = None  # A phase that does not run keeps to any limit.
            if getattr(self, name).max_steps is not None:
                reasons[f"{name}.epochs"] = f"`{name}.max_steps` decides its length; set that to null"
            if name in ("stage1", "stage2"):
                reasons[f"{name}.state_passes"] = "only the decoder side keeps states"
        reasons["warm_start.texts"] = self.why_skipped("warm_start")
        return reasons

    @property
    def backbones(self) -> dict[str, Any]:
        return {"translator": self.translator, "llm": self.llm, "encoder": self.encoder}
