"""Run by `test_trainer.py` on two processes. Saves the weights that each way of training ends with."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from examples.accelerate_lm import train
from hf_lmtools.training.lm import muon
from tests.models.lmtools.helpers import HEADS, make_model
from tests.tiny import weights
from tests.training.helpers import launch_settings
from tests.training.lm.helpers import ROWS, after_a_recipe, after_muon_steps, after_one_step

folder = Path(sys.argv[1])
split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
results = {head: after_one_step(folder, head=head, **split) for head in HEADS}

accelerator, model = Accelerator(cpu=True), make_model(head="corrected")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
train(accelerator, *accelerator.prepare(model, optimizer, DataLoader(ROWS, 2)), schedule, accumulation=2)
torch.save(results | {"loop": weights(model)}, folder / f"rank{accelerator.process_index}.pt")


def with_fsdp_on_cpus(state, *args, start=AcceleratorState.__init__, **kwargs):
    """Accelerate grants FSDP to accelerators only, and would silently run DDP here."""
    start(state, *args, **kwargs)
    if plugin := kwargs.get("fsdp_plugin"):
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = plugin


AcceleratorState.__init__, muon.fast_dtype = with_fsdp_on_cpus, lambda device: torch.float32
os.environ.update({name: value for name, value in launch_settings("fsdp2")[1].items() if "FSDP" in name})
sharded = {head: after_muon_steps(folder / head, head, 2, gradient_accumulation_steps=2) for head in HEADS}
sharded["resumed"] = after_muon_steps(folder / "corrected", "corrected", 4, True, activation_checkpointing=True)
sharded["sgd"] = {name: each.full_tensor() for name, each in after_one_step(folder, **split).items()}
sharded["recipe"] = after_a_recipe(folder / "recipe")
torch.save(sharded, folder / f"sharded{accelerator.process_index}.pt")
accelerator.end_training()
