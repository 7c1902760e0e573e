"""FSDP2 for a bridge: the frozen LLM's layers are sharded, and the small trained parts stay whole under DDP."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...models.common.modules import is_quantised, is_sharded, is_spread
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration


def shard_llm(bridge: XBridgeForConditionalGeneration, device: torch.device) -> None:
    """From now on, all processes must run the LLM equally often. Each layer is gathered while it runs."""
    llm = bridge.llm
    if is_sharded(llm):
        return
    if is_quantised(llm) or is_spread(llm) or bridge.has_adapter or bridge.holds_weights_of("llm"):
        raise ValueError(
            "`shard_llm` takes a frozen LLM as its name loads it: not quantised, spread by a `device_map`, bundled, "
            "changed or under `get_peft_model`. Leave the option out, or load the LLM plainly."
        )
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for layer in llm.get_submodule(bridge.executor.layers_name):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    llm.has_sharded_layers = True


def replicate_the_rest(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Accelerate refuses DDP for a model with any sharded weight."""
    sharded = [name for name, weight in model.named_parameters() if isinstance(weight, DTensor)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    return DistributedDataParallel(model, **options)
