import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from hf_lmtools import XBridgeTrainer, XBridgeTrainingArguments
from tests import reference
from tests.tiny import ROWS, batch_of, gradients, trained

PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "per_device_train_batch_size": len(ROWS),
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}


def make_trainer(model, processor, folder, rows=ROWS, callbacks=None, **options):
    args = XBridgeTrainingArguments(str(folder), **PLAIN_SGD | options)
    return XBridgeTrainer(
        model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor, callbacks=callbacks
    )


def after_reference_steps(backbones, stage, steps=1):
    """The weights after plain gradient descent on all rows at once, with the reference losses."""
    model, processor = backbones.bridge()
    model.set_stage(stage)
    for _ in range(steps):
        found = gradients(model, reference.stage_losses(model, batch_of(processor), stage)["loss"])
        with torch.no_grad():
            for name, gradient in found.items():
                model.get_parameter(name).sub_(0.01 * gradient)
    return trained(model)


class AfterStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def interrupt():
    raise KeyboardInterrupt


def run_on_two_processes(*command):
    """Returns what the command printed. The processes talk over the loopback interface only."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    launch += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", *command]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    options = {"cwd": Path(__file__).parents[3], "env": environment, "timeout": 300}
    return subprocess.run(launch, stdout=subprocess.PIPE, text=True, check=True, **options).stdout
