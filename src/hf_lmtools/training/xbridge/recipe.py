"""Defines the settings for training a bridge. YAML files and flags hold only what differs from the defaults."""

from dataclasses import dataclass, field
from typing import Any

from ...models.common.loading import DTYPES
from ...models.xbridge.configuration_xbridge import XBridgeConfig
from ..options import check_names, check_positive, check_training
from .routes import METRICS, TRANSLATION_METRICS
from .trainer import XBridgeTrainingArguments

NOT_IN_BRIDGE_RECIPES = {
    **dict.fromkeys(("stage", "side"), "Each phase sets it by itself."),
    "decoder_warm_start_steps": "Set `warm_start.decoder_steps`.",
    "label_smoothing_factor": "A bridge computes its own losses.",
    **dict.fromkeys(
        ("predict_with_generate", "generation_max_length", "generation_num_beams"),
        "It needs a `compute_metrics`. To score generated answers in a recipe, set `training.scored_rows`.",
    ),
}


@dataclass
class WarmStart:
    """Configures the regression that initialises each mapping before it is trained in stage 1.

    Args:
        texts: the number of texts, over all languages, that the encoder mapping is fitted on. Fewer are used if their
            hidden states would exceed `training.state_buffer_gib`.
        encoder_steps: the number of regression steps for the encoder mapping. 0 leaves it random.
        decoder_steps: the number of regression steps for the decoder mapping. 0 leaves it random.
    """

    texts: int = 60_000
    encoder_steps: int = 4000
    decoder_steps: int = 1000


@dataclass
class Phase:
    """Configures one phase of a recipe, which is one run of the trainer.

    Args:
        learning_rate: AdamW's peak learning rate.
        batch_size: the number of rows per optimiser step, over all devices.
        device_batch_size: the maximum number of rows on one device at once. Gradient accumulation makes up the rest.
        epochs: the number of passes over the data.
        max_steps: the number of optimiser steps. It overrides epochs, and 0 skips the phase.
        state_passes: in a decoder-side phase, the number of passes over each block of kept LLM hidden states. The
            default is the number of epochs.
        eval_steps: the number of steps between validations. There is always one at the end.
        save_steps: the number of steps between the checkpoints that an interrupted run resumes from.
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
    """Describes how to train a bridge.

    Args:
        output_dir: the folder that the bridge is saved in. An interrupted run in it is resumed.
        llm: the model id or folder of the frozen English LLM.
        languages: the languages to train on besides English, as names, ISO tags or the translator's codes.
        translator: the model id or folder of the frozen translator: NLLB, M2M100, mBART-50, T5 or MADLAD-400.
        encoder: a separate model that encodes the input, in place of the translator's encoder.
        start_from: a trained bridge to continue from. Only stages 2 and 3 then run.
        unseen_languages: further languages, which get a route but no training.
        data: the prefix of aligned files, an English text file, or a table. Without it, the LLM generates English
            sentences.
        validation_data: validation text, in the same forms as data. By default, sentences are held out of data.
        task_data: instruction data or bare prompts. Stages 2 and 3 run only if it is given.
        instruction: a description of the task, which leads the system prompt on every route.
        metric: the metric that routes are chosen by: chrf or chrf++, and for a task also rouge_l or accuracy (of the
            last number in the answer).
        max_task_rows: if set, training uses a random sample of this many rows of task_data.
        languages_per_row: how many of the languages each English task row is translated into.
        max_answer_tokens: the token limit for the answers that the LLM generates for bare prompts. Rows with longer
            answers are dropped.
        lora: fields of PEFT's LoraConfig, or {} for rank 16. It adds an adapter to the LLM in the last phase that
            trains the encoder side.
        route_rows: the number of validation rows per language that routes are chosen on. With 0, every language uses
            the cascade.
        max_sentences: if set, training uses a random sample of this many sentences of data.
        written_sentences: the number of sentences that the LLM generates when there is no data.
        validation_sentences: the maximum number of sentences, and of task rows, that validation uses.
        synthetic_sources: whether the encoder reads machine translations even where data has human ones.
        articleless_share: the share of stage 1's source sentences whose articles are removed, since most languages have
            none.
        use_chat_template: whether to prompt the LLM through its chat template, if it has one.
        split_sentences: whether to encode and decode sentence by sentence. The paper uses whole texts.
        prompts: custom prompt templates for the tasks "translate" and "answer".
        bridge: fields of XBridgeConfig.
        dtype: the backbones' dtype: float32, bfloat16, float16, or auto, which picks bfloat16 where the hardware is
            fast at it.
        joint: whether stage 1 trains both sides at once, as in the paper, instead of one after the other.
        warm_start: the regression that initialises the mappings.
        stage1: the phase that trains the encoder side in stage 1, or both sides if joint is set.
        stage1_decoder: the phase that trains the decoder side in stage 1, from kept LLM hidden states.
        stage2: the phase that trains the encoder side on task data.
        stage3: the phase that trains the decoder side on task data.
        training: further fields of XBridgeTrainingArguments, for every phase.
        seed: the seed for the initial weights, the samples and the order of the data.
        overwrite: whether to replace an earlier run in output_dir.

    Raises:
        ValueError: if a setting is unknown, out of range, or in conflict with another.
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
        check_training(self.training, XBridgeTrainingArguments, NOT_IN_BRIDGE_RECIPES)
        phase = "stage1" if self.task_data is None else "stage2"
        if self.lora is not None and getattr(self, phase).max_steps == 0:
            raise ValueError(f"`lora` trains in {phase}, but `{phase}.max_steps` is 0. Leave out one of the two.")

    def why_skipped(self, phase: str) -> str | None:
        """Returns the reason why the warm start or a phase does not run, or `None` if it does."""
        if phase in ("stage2", "stage3"):
            return "there is no `task_data`" if self.task_data is None else None
        if self.start_from is not None:
            return "with `start_from`, only stages 2 and 3 run"
        return "`joint` trains both sides in `stage1`" if self.joint and phase == "stage1_decoder" else None

    def unused_options(self) -> dict[str, Any]:
        """Maps options to the reason why they have no effect on this run, or to a false value if they have one."""
        for_stage1 = ("joint", "validation_data", "max_sentences", "written_sentences", "synthetic_sources")
        reasons: dict[str, Any] = dict.fromkeys((*for_stage1, "articleless_share"), self.why_skipped("stage1"))
        for_tasks = ("max_task_rows", "languages_per_row", "max_answer_tokens")
        reasons |= dict.fromkeys(for_tasks, self.why_skipped("stage2"))
        reasons["metric"] = self.metric not in TRANSLATION_METRICS and self.why_skipped("stage2")
        if self.data is not None:
            reasons["written_sentences"] = "there is `data`"
        else:
            reasons["max_sentences"] = reasons["max_sentences"] or "there is no `data`; set `written_sentences`"
        for name in ("stage1", "stage1_decoder", "stage2", "stage3"):
            reasons[name] = self.why_skipped(name)
            reasons[f"{name}.max_steps"] = None  # A step limit is also met by a phase that does not run.
            if getattr(self, name).max_steps is not None:
                reasons[f"{name}.epochs"] = f"`{name}.max_steps` decides its length; set that to null"
            if name in ("stage1", "stage2"):
                reasons[f"{name}.state_passes"] = "only the decoder side keeps states"
        reasons["warm_start.texts"] = self.why_skipped("warm_start")
        return reasons

    @property
    def backbones(self) -> dict[str, Any]:
        """Returns the translator, the LLM and the encoder as keyword arguments of `from_backbones`."""
        return {"translator": self.translator, "llm": self.llm, "encoder": self.encoder}
