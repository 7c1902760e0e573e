"""Trains a small model with fast defaults: Muon, compiled layers and no waiting for the GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ...data.packed_text import ShuffledPasses
from ...models.common.loading import fast_dtype
from ...models.lmtools.backbone import LMToolsModel
from ...models.lmtools.modeling_lmtools import LMToolsWithHead, model_for
from ..options import option
from ..trainer import BaseTrainer
from .muon import MuonAdamW
from .validation import same_noise


@dataclass
class LMTrainingArguments(TrainingArguments):
    """Extends `TrainingArguments`, with defaults that suit training a small model from scratch."""

    muon: bool = option(True, "Trains the layers' matrices with Muon. If false, `optim` trains everything.")
    compile_layers: bool | None = option(None, "Compiles the layers. By default, a long enough run does.")
    bf16: bool | None = option(None, "Uses mixed precision. By default it is on where the hardware supports bf16.")
    learning_rate: float = option(6e-3, "The peak learning rate of both Muon and AdamW.")
    weight_decay: float = option(0.1, "The weight decay of all weights but the norms' gains.")
    adam_beta2: float = option(0.95, "AdamW's second decay rate.")
    warmup_steps: float = option(0.02, "The warm-up's length in steps or, if below 1, as a share of the run.")
    logging_nan_inf_filter: bool = option(False, "Is off, since it waits for the GPU and hides a divergence.")
    ddp_find_unused_parameters: bool | None = option(False, "Is off, since every step uses every weight.")

    def __post_init__(self) -> None:
        if self.bf16 is None:
            device = torch.device("cpu") if self.use_cpu else None
            self.bf16 = not self.fp16 and fast_dtype(device) == torch.bfloat16
            self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()  # Else bf16 is refused.
        # Copying a batch must not wait for the GPU, or the next step's kernels cannot be queued during this one.
        self.accelerator_config: Any = self.accelerator_config or {"non_blocking": True}
        super().__post_init__()
        if self.device.type == "cpu":
            self.dataloader_pin_memory = False


class LMTrainer(BaseTrainer):
    """Trains a small model with Muon, and compiles its layers from the first step if the run is long enough.

    A masked or diffusion model is evaluated on the same noise each time, so that its losses can be compared.

    Args:
        model: the model to train.
        args: `LMTrainingArguments`, or plain `TrainingArguments`.
        rest: the other positional arguments of `Trainer`.
        kwargs: its keyword arguments, such as `train_dataset`.
    """

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *rest: Any, **kwargs: Any) -> None:
        args = args or LMTrainingArguments()
        # Plain TrainingArguments work too, with the class's defaults for the rest.
        self.options = args if isinstance(args, LMTrainingArguments) else LMTrainingArguments
        super().__init__(model, args, *rest, **kwargs)
        torch.manual_seed(args.seed + args.process_index)  # Otherwise all processes would draw the same noise.

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and self.options.muon:  # type: ignore[has-type]
            args, betas = self.args, (self.args.adam_beta1, self.args.adam_beta2)
            self.optimizer = MuonAdamW(
                model or self.model, args.learning_rate, args.weight_decay, betas, args.adam_epsilon
            )
        return super().create_optimizer(model)

    def get_train_dataloader(self) -> DataLoader:
        if isinstance(self.train_dataset, ShuffledPasses):  # It shuffles itself.
            self.args.train_sampling_strategy = "sequential"
        return super().get_train_dataloader()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        """Masks the labels that the loss ignores, so that accumulated batches count as exactly one large batch."""
        return super().get_batch_samples(map(self._with_scored_labels, epoch_iterator), num_batches, device)

    def _with_scored_labels(self, batch: dict[str, Any]) -> dict[str, Any]:
        model = next((module for module in self.model.modules() if isinstance(module, LMToolsWithHead)), None)
        if model is not None and "labels" in batch and "shift_labels" not in batch:
            batch["labels"] = model.scored_labels(
                batch["labels"], batch.get("attention_mask"), batch.get("position_ids")
            )
        return batch

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if (backbone := self._backbone()) is not None:
            if self.options.compile_layers is not None:
                backbone.compiling.enabled = self.options.compile_layers
            batches = self.state.max_steps * self.args.gradient_accumulation_steps
            flops = batches * backbone.training_flops(_tokens(inputs))
            # The largest estimate counts, or batches of varying length would turn compiling on and off.
            backbone.compiling.expected_flops = max(flops, backbone.compiling.expected_flops or 0)
        return super().training_step(model, inputs, num_items_in_batch)

    def trained_model(self) -> Any:
        """Unwraps the model from Accelerate. Under FSDP, every process must call this.

        Returns:
            The trained model, which under FSDP is an unsharded copy.
        """
        model = self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        if not self.is_fsdp_enabled:
            return model
        whole = model_for(model.config).to(self.args.device)
        whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
        return whole

    def _backbone(self) -> LMToolsModel | None:
        return next((module for module in self.model.modules() if isinstance(module, LMToolsModel)), None)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if prediction_loss_only and self._backbone() is not None:
            inputs = self._with_scored_labels({**inputs, "skip_logits": True})
        return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with same_noise(self.args.device):
            return super().evaluation_loop(*args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Trainer's own estimate counts every parameter anew at each step, and leaves out a tied head."""
        backbone = self._backbone()
        return super().floating_point_ops(inputs) if backbone is None else backbone.training_flops(_tokens(inputs))


def _tokens(inputs: Mapping[str, Tensor]) -> int:
    return inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[:2].numel()
