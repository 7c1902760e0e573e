"""All that a training run depends on. Defaults live here; YAML files and flags hold only what differs."""

from dataclasses import dataclass, field
from typing import Any

from ..options import check_positive


@dataclass
class WarmStart:
    """Regression that fits the mappings before stage 1.

    Args:
        texts: how many texts, over all languages, the encoder mapping is fitted on; their states are held in memory.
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
        llm: the frozen English LLM: a model id or a folder.
        translator: NLLB, M2M100, mBART-50, T5 or MADLAD-400.
        encoder: a separate model to read with.
        languages: the languages to train on besides English, as ISO tags or the translator's codes.
        data: aligned files' common start, English text, or a table. Without it, the LLM writes the English.
        validation_data: like data; by default, sentences are held out of data.
        task_data: a table of source, src_lang, english, target and tgt_lang, on which stages 2 and 3 then run.
        max_sentences: trains on a sample of data of this size.
        written_sentences: how many sentences the LLM writes when there is no data.
        validation_sentences: how many sentences, and how many task rows, validation uses.
        synthetic_sources: has the encoder read machine translations even where data has human ones.
        use_chat_template: prompts the LLM through its chat template, if it has one.
        prompts: own templates for the tasks "translate" and "answer".
        bridge: fields of XBridgeConfig.
        dtype: the backbones' type; auto is bfloat16 where the hardware is fast at it.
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
    llm: str
    languages: list[str]
    translator: str | None = None
    encoder: str | None = None
    data: Any = None
    validation_data: Any = None
    task_data: Any = None
    max_sentences: int | None = None
    written_sentences: int = 20_000
    validation_sentences: int = 200
    synthetic_sources: bool = False
    use_chat_template: bool = True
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
        if self.dtype not in ("auto", "bfloat16", "float32"):
            raise ValueError(f"`dtype` is {self.dtype!r}; it must be auto, bfloat16 or float32.")
