"""A Trainer for one stage of a bridge."""

import math
import sys
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import broadcast, gather_object, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ...data.collator import XBridgeCollator
from ...models.common.modules import is_sharded
from ...models.common.padding import IGNORE_INDEX, pad_ids
from ...models.xbridge.modeling_xbridge import (
    LOSS_NAMES,
    XBridgeForConditionalGeneration,
    count_loss_items,
    english_labels,
)
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ..options import check_positive, option
from ..trainer import BaseTrainer
from .kept_states import STATE_BUFFER_GIB, KeptStates, rows_that_fit
from .schedule import BatchNumbers, Schedule, ScheduledBatches, ScheduledLoader
from .sharding import replicate_the_rest, shard_llm
from .validation import score_outputs
from .warm_start import warm_start_decoder


@dataclass
class XBridgeTrainingArguments(TrainingArguments):
    """`TrainingArguments`, and what is particular to a bridge."""

    stage: int | None = option(None, "The paper's stage to train. By default, the model's current one.")
    side: str | None = option(None, "In stage 1, trains only this side: encoder or decoder.")
    state_passes: int | None = option(
        None,
        "For the decoder side alone, passes over the kept LLM states before they go. By default, one per epoch.",
    )
    state_buffer_rows: int = option(4096, "For the decoder side alone, the most rows whose states a process keeps.")
    state_buffer_gib: float = option(STATE_BUFFER_GIB, "The most memory that those states, or a warm start's, take.")
    decoder_warm_start_steps: int = option(
        0, "Steps of regression that fit a new decoder mapping on the first kept states."
    )
    scored_rows: int = option(64, "Validation rows whose generated answers are scored at each evaluation.")
    shown_rows: int = option(2, "Validation rows whose answers are printed at each evaluation.")
    predict_with_generate: bool = option(False, "Hands `compute_metrics` generated ids, and the targets' as labels.")
    generation_max_length: int | None = option(None, "The most tokens of an English answer there.")
    generation_num_beams: int | None = option(None, "The LLM's beams there.")
    compile_layers: bool | None = option(None, "By default, when the run is long enough to earn it back.")
    shard_llm: bool = option(False, "On several processes, shards the frozen LLM's layers with FSDP2.")
    logging_nan_inf_filter: bool = option(False, "Checking each loss waits for the GPU, and hides a divergence.")
    remove_unused_columns: bool = option(False, "Rows hold text, all of which the collator needs.")
    ddp_find_unused_parameters: bool | None = option(False, "Each stage uses all that it trains.")
    ddp_broadcast_buffers: bool | None = option(False, "No buffer changes in training.")

    def __post_init__(self) -> None:
        if self.state_buffer_rows < 1 or (self.state_passes is not None and self.state_passes < 1):
            raise ValueError("`state_buffer_rows` and `state_passes` must be at least 1.")
        check_positive(self, "state_buffer_gib")
        if self.shard_llm and self.predict_with_generate:
            raise ValueError(
                "Under `shard_llm` all processes must generate in step, which `predict_with_generate` cannot. Leave "
                "one out; `scored_rows` still scores generated answers."
            )
        super().__post_init__()


class XBridgeTrainer(BaseTrainer):
    """Trains a bridge on rows of text (see `XBridgeCollator`). Pass the processor as `processing_class`.

    Beyond the stock `Trainer`, it averages each loss over its own count across accumulation steps and processes,
    logs the three losses, scores generated answers at each evaluation, and runs the LLM only once per row
    where the decoder side trains alone.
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
        # Plain TrainingArguments work too, with the class's defaults for the rest.
        self.options = args if isinstance(args, XBridgeTrainingArguments) else XBridgeTrainingArguments
        self.bridge = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self.options.stage is not None or self.options.side is not None:
            self.bridge.set_stage(
                self.bridge.config.stage if self.options.stage is None else self.options.stage, self.options.side
            )
        if self.options.compile_layers is not None:
            self.bridge.compiling.enabled = self.options.compile_layers
        if data_collator is None:
            if processing_class is None:
                raise ValueError("XBridgeTrainer needs the bridge's processor. Pass it as `processing_class`.")
            data_collator = XBridgeCollator(processing_class)
        if isinstance(data_collator, XBridgeCollator):
            processing_class, args.remove_unused_columns = data_collator.processor, False
        args.average_tokens_across_devices = True  # the counts are global, and Trainer must scale to match
        if self.options.shard_llm and args.world_size > 1:  # first, so that the whole LLM need never be on a GPU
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

    @property
    def _trains_decoder_side(self) -> bool:
        return self.bridge.config.trains("decoder")

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if training and model is self.model and is_sharded(self.bridge.llm):
            return replicate_the_rest(model, **self.accelerator.ddp_handler.to_kwargs())
        return super()._wrap_model(model, training, dataloader)

    def get_train_dataloader(self) -> DataLoader:
        self.kept_states, self._schedule, self._loss_sums, self._summed_steps = None, None, {}, 0
        shuffles_rows = self.args.train_sampling_strategy == "random" and hasattr(self.train_dataset, "__len__")
        if not (shuffles_rows and isinstance(self.data_collator, XBridgeCollator)):
            return super().get_train_dataloader()
        if not len(self.train_dataset):
            raise ValueError("`train_dataset` is empty. Pass at least one row.")
        collator = replace(self.data_collator, with_targets=self._trains_decoder_side)
        for rows in (self.train_dataset, self.eval_dataset):
            collator.check(() if rows is None or isinstance(rows, dict) else rows)
        self._schedule = schedule = self._plan()
        batches = ScheduledBatches(schedule, self.train_dataset, collator)
        self._expect_work(batches[0], self._total_batches() / schedule.passes)
        if self._keeps_states(schedule.passes):
            self.kept_states = KeptStates(self.bridge, collator, schedule.batch_size)
        return ScheduledLoader(
            batches,
            batch_sampler=BatchNumbers(schedule.batches_per_epoch),
            collate_fn=itemgetter(0),
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
        )

    def _expect_work(self, batch: dict[str, Any], count: float) -> None:
        prompts = batch["prompt_ids"], batch["prompt_token_types"], batch["prompt_attention_mask"]
        tokens = self.bridge.executor.prompt_tokens(*prompts) + int((english_labels(batch) != IGNORE_INDEX).sum())
        passes = 1 if self._llm_states_are_fixed() else 2  # forward, and back to the inputs
        self.bridge.compiling.expected_flops = count * tokens * passes * self.bridge.executor.flops_per_token

    def _batches_per_epoch(self) -> int:
        return math.ceil(len(self.train_dataset) / (self._batch_size() * self.args.world_size))

    def _batch_size(self) -> int:
        """Returns the rows of one process's batch, which `auto_find_batch_size` may have lowered."""
        return self.get_total_train_batch_size(self.args) // (
            self.args.gradient_accumulation_steps * self.args.world_size
        )

    def _total_batches(self) -> float:
        if self.args.max_steps > 0:
            return self.args.max_steps * self.args.gradient_accumulation_steps
        return self.args.num_train_epochs * self._batches_per_epoch()

    def _plan(self) -> Schedule:
        args, rows, batch_size = self.args, len(self.train_dataset), self._batch_size()
        total, per_epoch = self._total_batches(), self._batches_per_epoch()
        passes = self.options.state_passes or max(1, int(total // per_epoch)) if self._llm_states_are_fixed() else 1
        most_rows = min(self.options.state_buffer_rows, self._rows_that_fit() if self._keeps_states(passes) else rows)
        # A block holds whole optimiser steps, so that a step has the same rows however it is split into batches.
        accumulation = args.gradient_accumulation_steps
        steps = most_rows // (batch_size * accumulation) if most_rows < rows else math.ceil(per_epoch / accumulation)
        block_batches = min(steps, math.ceil(total / passes / accumulation)) * accumulation
        block_batches = block_batches or max(1, most_rows // batch_size)
        seed = args.seed if args.data_seed is None else args.data_seed
        return Schedule(rows, batch_size, block_batches, passes, seed, args.world_size, args.process_index)

    def _keeps_states(self, passes: int) -> bool:
        return passes > 1 or (self._llm_states_are_fixed() and self.options.decoder_warm_start_steps > 0)

    def _rows_that_fit(self) -> int:
        bridge = self.bridge
        token_bytes = (bridge.config.state_width or bridge.llm.config.hidden_size) * bridge.llm.dtype.itemsize
        if self.options.decoder_warm_start_steps:  # It holds a target for each state.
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
        assert self._schedule is not None and self.kept_states is not None
        visit = self._schedule.visit(batch_number)
        block = self._schedule.block_rows(visit.block)
        rows = [self.train_dataset[index] for index in block[visit.slots].tolist()]
        is_missing = not self.kept_states.holds(rows)
        if is_sharded(self.bridge.llm):  # no process can run it alone
            is_missing = any(gather_object([is_missing]))
        if is_missing:
            block_rows = [self.train_dataset[index] for index in block.tolist()]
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
        return batches, self._count(batches)

    def _count(self, batches: list[dict[str, Any]]) -> Tensor:
        counts = self.accelerator.reduce(count_loss_items(batches).to(self.args.device), "sum")
        return counts.expand(max(1, self.args.n_gpu), -1)  # DataParallel hands each GPU one row.

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not model.training:  # Trainer has counted only the English tokens.
            num_items_in_batch = self._count([inputs])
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
        return loss, *map(self._as_the_processor_decodes, (output.english_sequences, inputs["labels"]))

    def _as_the_processor_decodes(self, english_ids: Tensor) -> Tensor:
        """Where a bridge has a decoder, `batch_decode` reads the translator's ids and not the LLM's."""
        processor = self.processing_class
        if processor is None or not processor.use_decoder:
            return english_ids
        rows = processor.translator_vocabulary.targets(processor.decode_english(english_ids))
        return pad_ids(rows, IGNORE_INDEX)[0].to(english_ids.device)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self.options.scored_rows and isinstance(self.data_collator, XBridgeCollator):
            rows = list(islice(dataloader.dataset, self.options.scored_rows))
            scores, samples = score_outputs(self.bridge, self.processing_class, rows, self._trains_decoder_side)
            output.metrics.update({f"{metric_key_prefix}_{name}": score for name, score in scores.items()})
            if self.is_world_process_zero():
                for sample in samples[: self.options.shown_rows]:
                    tqdm.write(sample, file=sys.stderr)
        return output

    def num_examples(self, dataloader: DataLoader) -> int:
        scheduled = isinstance(dataloader.dataset, ScheduledBatches)
        return len(self.train_dataset) if scheduled else super().num_examples(dataloader)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer's estimate would be of a model that trains all its weights on the encoder's tokens."""
        return 0
