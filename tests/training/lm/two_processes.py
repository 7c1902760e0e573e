"""Run by `test_trainer.py` on two processes. Saves the weights that each way of training ends with."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from examples.accelerate_lm import train
from tests.models.lmtools.helpers import HEADS, make_model
from tests.tiny import weights
from tests.training.lm.helpers import ROWS, after_one_step

folder = Path(sys.argv[1])
split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
results = {head: after_one_step(folder, head=head, **split) for head in HEADS}

accelerator, model = Accelerator(cpu=True), make_model(head="corrected")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
train(accelerator, *accelerator.prepare(model, optimizer, DataLoader(ROWS, 2)), schedule, accumulation=2)
torch.save(results | {"loop": weights(model)}, folder / f"rank{accelerator.process_index}.pt")
accelerator.end_training()
