"""Shards the frozen LLM's layers with FSDP2, while the small trained parts are replicated with DDP."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...models.common.modules import is_dispatched, is_quantised, is_sharded
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration


def shard_llm(bridge: XBridgeForConditionalGeneration, device: torch.device) -> None:
    """Shards each of the LLM's layers over the processes, which must then all run the LLM equally often."""
    llm = bridge.llm
    if is_sharded(llm):
        return
    if is_quantised(llm) or is_dispatched(llm) or bridge.has_adapter or bridge.holds_weights_of("llm"):
        raise ValueError(
            "`shard_llm` needs an unmodified, frozen LLM: not quantised, spread by a `device_map`, bundled, changed or "
            "wrapped by `get_peft_model`. Leave the option out, or load the LLM by its name alone."
        )
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for layer in llm.get_submodule(bridge.executor.layers_name):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    llm.has_sharded_layers = True


def wrap_in_ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wraps the model in DDP, ignoring its sharded weights. Accelerate refuses DDP for a model that has any."""
    sharded = [name for name, weight in model.named_parameters() if isinstance(weight, DTensor)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    return DistributedDataParallel(model, **options)
