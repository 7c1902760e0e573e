"""Run by `test_trainer.py` on two processes. Saves the weights that each way of training ends with."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from examples.accelerate_xbridge import train_epoch
from hf_lmtools import XBridgeCollator
from tests.tiny import ROWS, Backbones, trained
from tests.training.xbridge.helpers import make_trainer

backbones, folder = Backbones(Path(sys.argv[1])), Path(sys.argv[2])
results = {}
split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
runs = {stage: {"stage": stage} for stage in (1, 2, 3)}
runs["kept"] = {"stage": 3, "max_steps": 3}
runs["warm"] = {"stage": 3, "decoder_warm_start_steps": 3}
sharded = {"shard_llm": True, "activation_checkpointing": True, "save_strategy": "steps", "save_steps": 1}
runs["sharded"] = {"stage": 1, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "scored_rows": 1, **sharded}
runs["sharded and kept"] = {"stage": 3, "max_steps": 3, **sharded}
for name, options in runs.items():
    model, processor = backbones.bridge()
    make_trainer(model, processor, folder, **split, **options).train()
    results[name] = trained(model)
    assert isinstance(model.llm.model.layers[0].mlp.up_proj.weight, DTensor) == ("shard_llm" in options)

accelerator = Accelerator(cpu=True)
model, processor = backbones.bridge()
optimizer = torch.optim.SGD(trained(model).values(), lr=0.01)
loader = DataLoader(ROWS, 2, collate_fn=XBridgeCollator(processor))
train_epoch(accelerator, *accelerator.prepare(model, optimizer, loader), accumulation=2)
results["loop"] = trained(model)
torch.save(results, folder / f"rank{accelerator.process_index}.pt")
accelerator.end_training()
