"""Defines the `Trainer` for one stage of a bridge."""

import math
import sys
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import broadcast, gather_object, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ...data.collator import XBridgeCollator, as_chat, pick_target
from ...data.corpus import Row
from ...evaluation.scoring import References, generate_and_score
from ...metrics.translation import bleu, chrf
from ...models.common.modules import is_sharded
from ...models.common.padding import IGNORE_INDEX, pad_ids
from ...models.xbridge.modeling_xbridge import (
    LOSS_NAMES,
    XBridgeForConditionalGeneration,
    count_loss_items,
    english_labels,
)
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...text.languages import ENGLISH
from ..options import check_positive, option
from ..trainer import BaseTrainer
from .kept_states import STATE_BUFFER_GIB, KeptStates, rows_that_fit
from .schedule import BatchNumbers, Schedule, ScheduledBatches
from .sharding import shard_llm, wrap_in_ddp
from .warm_start import warm_start_decoder

SPARE_TOKENS = 8  # Early in training, answers may never end.


@dataclass
class XBridgeTrainingArguments(TrainingArguments):
    """Extends `TrainingArguments` with the options of `XBridgeTrainer`. Each field's `help` describes it.

    The `state_` options and `decoder_warm_start_steps` apply when only the decoder side trains. The LLM's hidden states
    are then fixed, so the trainer computes them once per block of rows and keeps them for several passes.
    """

    stage: int | None = option(None, "The paper's stage to train: 1, 2 or 3. The default is the model's current one.")
    side: str | None = option(None, "Trains only this side in stage 1: encoder or decoder.")
    state_passes: int | None = option(None, "Passes over each block of kept LLM states. The default is one per epoch.")
    state_buffer_rows: int = option(4096, "The maximum number of rows whose LLM states one process keeps.")
    state_buffer_gib: float = option(STATE_BUFFER_GIB, "The memory budget for kept LLM states and for warm starts.")
    decoder_warm_start_steps: int = option(0, "Regression steps that fit the decoder mapping on the first kept states.")
    scored_rows: int = option(64, "The number of validation rows whose generated answers each evaluation scores.")
    shown_rows: int = option(2, "The number of those answers that each evaluation prints.")
    predict_with_generate: bool = option(False, "Passes generated ids to `compute_metrics`, with targets as labels.")
    generation_max_length: int | None = option(None, "The English answer's token limit in `predict_with_generate`.")
    generation_num_beams: int | None = option(None, "The LLM's number of beams in `predict_with_generate`.")
    compile_layers: bool | None = option(None, "Compiles the layers. The default does so if the run is long enough.")
    shard_llm: bool = option(False, "Shards the frozen LLM's layers over the processes with FSDP2.")
    logging_nan_inf_filter: bool = option(False, "It is off because it waits for the GPU and hides divergence.")
    remove_unused_columns: bool = option(False, "It is off because the collator needs the rows' text columns.")
    ddp_find_unused_parameters: bool | None = option(False, "It is off because a stage uses every weight it trains.")
    ddp_broadcast_buffers: bool | None = option(False, "It is off because no buffer changes in training.")

    def __post_init__(self) -> None:
        check_positive(self, "state_passes", "state_buffer_rows", "state_buffer_gib")
        if self.shard_llm and self.predict_with_generate:
            raise ValueError(
                "Under `shard_llm` all processes must generate in lockstep, which `predict_with_generate` cannot do. "
                "Leave one out; `scored_rows` still scores generated answers."
            )
        super().__post_init__()


class XBridgeTrainer(BaseTrainer):
    """Trains one stage of a bridge on rows of text, in the form that `XBridgeCollator` describes.

    Unlike the stock `Trainer`, it averages each of the three losses over its own count, across accumulation steps and
    processes, and logs each one. It scores generated answers at each evaluation. When only the decoder side trains, it
    keeps the LLM's hidden states, so that the LLM runs only once per row.

    Args:
        model: the bridge, which may be wrapped by PEFT.
        args: `XBridgeTrainingArguments`. Plain `TrainingArguments` work too, with the defaults for the other options.
        data_collator: the collator. The default is an `XBridgeCollator` for the processor.
        positional: further positional arguments of `Trainer`.
        processing_class: the bridge's processor. It is required unless there is a `data_collator`.
        kwargs: further keyword arguments of `Trainer`, such as `train_dataset` and `eval_dataset`.

    Raises:
        ValueError: if there is neither a processor nor a collator, or the run was launched with Accelerate's FSDP.

    Example:
        ```python
        from hf_lmtools import TranslationRows, XBridgeTrainer, XBridgeTrainingArguments, read_corpus
        from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor

        backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        model = XBridgeForConditionalGeneration.from_backbones(**backbones)
        processor = XBridgeProcessor.from_backbones(**backbones)
        rows = TranslationRows(read_corpus("corpus/train", ["de", "fr"]))
        args = XBridgeTrainingArguments("checkpoints", stage=1, learning_rate=2e-4, max_steps=2)
        XBridgeTrainer(model, args, train_dataset=rows, processing_class=processor).train()
        ```
    """

    def __init__(
        self,
        model: XBridgeForConditionalGeneration,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *positional: Any,
        processing_class: XBridgeProcessor | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or XBridgeTrainingArguments()
        # With plain TrainingArguments, the class itself supplies the defaults of the other options.
        self.options = args if isinstance(args, XBridgeTrainingArguments) else XBridgeTrainingArguments
        self.bridge = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self.options.stage is not None or self.options.side is not None:
            stage = self.bridge.config.stage if self.options.stage is None else self.options.stage
            self.bridge.set_stage(stage, self.options.side)
        if self.options.compile_layers is not None:
            self.bridge.compiling.enabled = self.options.compile_layers
        if data_collator is None:
            if processing_class is None:
                raise ValueError("XBridgeTrainer needs the bridge's processor. Pass it as `processing_class`.")
            data_collator = XBridgeCollator(processing_class)
        if isinstance(data_collator, XBridgeCollator):
            processing_class, args.remove_unused_columns = data_collator.processor, False
        args.average_tokens_across_devices = True  # The counts are global, and Trainer must scale to match.
        if self.options.shard_llm and args.world_size > 1:  # Sharding first keeps the whole LLM off any one GPU.
            shard_llm(self.bridge, args.device)
        super().__init__(model, args, data_collator, *positional, processing_class=processing_class, **kwargs)
        if self.is_fsdp_enabled:
            raise ValueError(
                "Accelerate's FSDP would shard and checkpoint the backbones whole. Launch a bridge with DDP, and set "
                "`shard_llm` (`--training.shard_llm true`), which puts the LLM's layers under FSDP2."
            )
        self.kept_states: KeptStates | None = None
        self._loss_sums: dict[str, Tensor] = {}
        self._summed_steps = 0

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if training and model is self.model and is_sharded(self.bridge.llm):
            return wrap_in_ddp(model, **self.accelerator.ddp_handler.to_kwargs())
        return super()._wrap_model(model, training, dataloader)

    def get_train_dataloader(self) -> DataLoader:
        self.kept_states, self._schedule, self._loss_sums, self._summed_steps = None, None, {}, 0
        shuffles_rows = self.args.train_sampling_strategy == "random" and hasattr(self.train_dataset, "__len__")
        if not (shuffles_rows and isinstance(self.data_collator, XBridgeCollator)):
            return super().get_train_dataloader()
        if not len(self.train_dataset):
            raise ValueError("`train_dataset` is empty. Pass at least one row.")
        collator = replace(self.data_collator, with_targets=self.bridge.config.trains("decoder"))
        for rows in (self.train_dataset, self.eval_dataset):
            collator.check(() if rows is None or isinstance(rows, dict) else rows)
        self._schedule = schedule = self._make_schedule()
        batches = ScheduledBatches(schedule, self.train_dataset, collator)
        self._estimate_flops(batches[0], self._total_batches(schedule.batches_per_epoch) / schedule.passes)
        if self._keeps_states(schedule.passes):
            self.kept_states = KeptStates(self.bridge, collator, schedule.batch_size)
        return DataLoaderShard(  # Unlike a plain DataLoader, it passes the epoch on to its batch sampler.
            batches,
            batch_sampler=BatchNumbers(schedule.batches_per_epoch),
            collate_fn=itemgetter(0),
            num_workers=self.args.dataloader_num_workers,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _estimate_flops(self, batch: dict[str, Any], count: float) -> None:
        """Tells the runtime the cost of `count` batches like this one, so that it can decide whether to compile."""
        prompts = batch["prompt_ids"], batch["prompt_token_types"], batch["prompt_attention_mask"]
        tokens = self.bridge.executor.prompt_tokens(*prompts) + int((english_labels(batch) != IGNORE_INDEX).sum())
        passes = 1 if self._llm_states_are_fixed() else 2  # The second is the backward pass to the inputs.
        self.bridge.compiling.expected_flops = count * tokens * passes * self.bridge.executor.flops_per_token

    def _total_batches(self, per_epoch: int) -> float:
        if self.args.max_steps > 0:
            return self.args.max_steps * self.args.gradient_accumulation_steps
        return self.args.num_train_epochs * per_epoch

    def _make_schedule(self) -> Schedule:
        args, rows, accumulation = self.args, len(self.train_dataset), self.args.gradient_accumulation_steps
        # The batch size is not read from `args`, since `auto_find_batch_size` may have lowered it.
        batch_size = self.get_total_train_batch_size(args) // (accumulation * args.world_size)
        per_epoch = math.ceil(rows / (batch_size * args.world_size))
        total = self._total_batches(per_epoch)
        passes = self.options.state_passes or max(1, int(total // per_epoch)) if self._llm_states_are_fixed() else 1
        max_rows = min(self.options.state_buffer_rows, self._rows_that_fit() if self._keeps_states(passes) else rows)
        # A block holds whole optimiser steps, so that a step has the same rows however it is split into batches.
        steps = max_rows // (batch_size * accumulation) if max_rows < rows else math.ceil(per_epoch / accumulation)
        block_batches = min(steps, math.ceil(total / passes / accumulation)) * accumulation
        block_batches = block_batches or max(1, max_rows // batch_size)
        seed = args.seed if args.data_seed is None else args.data_seed
        return Schedule(rows, batch_size, block_batches, passes, seed, args.world_size, args.process_index)

    def _keeps_states(self, passes: int) -> bool:
        return passes > 1 or (self._llm_states_are_fixed() and self.options.decoder_warm_start_steps > 0)

    def _rows_that_fit(self) -> int:
        bridge = self.bridge
        token_bytes = (bridge.config.state_width or bridge.llm.config.hidden_size) * bridge.llm.dtype.itemsize
        if self.options.decoder_warm_start_steps:  # The warm start also holds a regression target per state.
            token_bytes += bridge.translator.config.d_model * bridge.translator.dtype.itemsize
        return rows_that_fit(self.processing_class, self.train_dataset, token_bytes, self.options.state_buffer_gib)

    def _llm_states_are_fixed(self) -> bool:
        return not self.bridge.config.trains("encoder")

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        number = inputs.pop("batch_number", None)
        if self.kept_states is not None:
            inputs["llm_states"] = self._states_for(number)
        return super().training_step(model, inputs, num_items_in_batch)

    def _states_for(self, batch_number: int) -> Tensor:
        """Returns the LLM's hidden states for a batch. If they are not kept, it computes those of the whole block."""
        assert self._schedule is not None and self.kept_states is not None
        plan = self._schedule.plan(batch_number)
        rows = [self.train_dataset[index] for index in plan.rows]
        is_missing = not self.kept_states.holds(rows)
        if is_sharded(self.bridge.llm):  # No process can run a sharded LLM alone.
            is_missing = any(gather_object([is_missing]))
        if is_missing:
            block_rows = [self.train_dataset[index] for index in plan.block.tolist()]
            self.kept_states.fill(block_rows, progress=not self.args.disable_tqdm and self.is_local_process_zero())
            if batch_number == 0 and (steps := self.options.decoder_warm_start_steps):
                kept = self.kept_states
                warm_start_decoder(self.bridge, self.processing_class, kept.rows, kept.states, steps, self.args.seed)
                broadcast([parameter.data for parameter in self.bridge.decoder_mapping.parameters()])
        return self.kept_states.gather(rows)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Returns one optimiser step's batches, and the counts that each of their three losses is averaged over."""
        if not (batches := list(islice(epoch_iterator, num_batches))):
            return batches, None
        self._summed_steps += 1
        return batches, self._count_loss_items(batches)

    def _count_loss_items(self, batches: list[dict[str, Any]]) -> Tensor:
        counts = self.accelerator.reduce(count_loss_items(batches).to(self.args.device), "sum")
        return counts.expand(max(1, self.args.n_gpu), -1)  # DataParallel hands each GPU one row.

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not model.training:  # Trainer has counted only the English tokens.
            num_items_in_batch = self._count_loss_items([inputs])
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            for name in LOSS_NAMES:
                if name in outputs:
                    self._loss_sums[name] = self._loss_sums.get(name, 0) + outputs[name].detach().sum()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            steps = self._summed_steps
            logs |= {
                name: self.accelerator.reduce(total, "sum").item() / steps for name, total in self._loss_sums.items()
            }
            self._loss_sums, self._summed_steps = {}, 0
        super().log(logs, start_time)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if prediction_loss_only or not self.options.predict_with_generate:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        loss, inputs = super().prediction_step(model, inputs, True)[0], send_to_device(inputs, self.args.device)
        settings: dict[str, Any] = {"num_beams": self.options.generation_num_beams, "return_dict_in_generate": True}
        output: Any = self.bridge.generate(**inputs, **settings, max_new_tokens=self.options.generation_max_length)
        if "target_ids" in inputs:
            return loss, output.sequences, inputs["target_ids"]
        return loss, *map(self._to_translator_ids, (output.english_sequences, inputs["labels"]))

    def _to_translator_ids(self, english_ids: Tensor) -> Tensor:
        """Retokenises English answers for `batch_decode`, which expects the translator's ids if there is a decoder."""
        processor = self.processing_class
        if processor is None or not processor.use_decoder:
            return english_ids
        rows = processor.translator_vocabulary.targets(processor.decode_english(english_ids))
        return pad_ids(rows, IGNORE_INDEX)[0].to(english_ids.device)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self.options.scored_rows and isinstance(self.data_collator, XBridgeCollator):
            scores = self._score_answers(list(islice(dataloader.dataset, self.options.scored_rows)))
            output.metrics.update({f"{metric_key_prefix}_{name}": score for name, score in scores.items()})
        return output

    def _score_answers(self, rows: list[Row]) -> dict[str, float]:
        """Returns BLEU and chrF for the English answers to `rows` and for their translations, and prints a few."""
        processor, sides = self.processing_class, {"english": References(ENGLISH, [row["english"] for row in rows])}
        if self.bridge.config.trains("decoder"):
            languages, texts = ([pick_target(row[column], 0) for row in rows] for column in ("tgt_lang", "target"))
            sides["target"] = References(languages, texts)
        limit = max(map(len, processor.llm_vocabulary.encode(sides["english"].texts))) + SPARE_TOKENS
        options = {"src_lang": [row["src_lang"] for row in rows], "route": "mappings", "max_new_tokens": limit}
        options["repair"] = False  # Repairs would hide what the mappings get wrong.
        chats, metrics = list(map(as_chat, rows)), {"bleu": bleu, "chrf": chrf}
        results = generate_and_score(self.bridge, processor, chats, list(sides.values()), metrics, **options)
        if self.is_world_process_zero():
            for index, row in enumerate(rows[: self.options.shown_rows]):
                shown = (row["source"], *(each.outputs[index] for each in results))
                tqdm.write(" -> ".join(map(repr, shown)), file=sys.stderr)
        by_side = zip(sides, results, strict=True)
        return {f"{side}_{name}": each.scores[name].value for side, each in by_side for name in metrics}

    def num_examples(self, dataloader: DataLoader) -> int:
        scheduled = isinstance(dataloader.dataset, ScheduledBatches)
        return len(self.train_dataset) if scheduled else super().num_examples(dataloader)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Returns 0, since `Trainer`'s estimate assumes that all weights train, and on the encoder's tokens."""
        return 0
