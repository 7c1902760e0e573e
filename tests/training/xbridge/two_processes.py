"""Run by `test_trainer.py` on two processes. Saves the weights that each way of training ends with."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator
from huggingface_hub import constants
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from examples.accelerate_xbridge import train_epoch
from hf_lmtools import Corpus, XBridgeCollator, complete_corpus
from hf_lmtools.data import synthesis
from hf_lmtools.training.options import start_processes
from tests.tiny import ENGLISH, ROWS, Backbones, trained
from tests.training.xbridge.helpers import make_trainer

backbones, folder = Backbones(Path(sys.argv[1])), Path(sys.argv[2])
start_processes({"use_cpu": True, "ddp_backend": "gloo", "ddp_timeout": 1234})
assert torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=1234)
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

# Each process has a cache of its own, as on several machines.
constants.HF_ASSETS_CACHE, synthesis.SHARD_SENTENCES = str(folder / f"cache{accelerator.process_index}"), 2
corpus = complete_corpus(Corpus(ENGLISH), ["de", "fr"], model.eval(), processor, accelerator=accelerator)
(folder / f"corpus{accelerator.process_index}.json").write_text(json.dumps(corpus.sources))
torch.save(results, folder / f"rank{accelerator.process_index}.pt")
accelerator.end_training()
