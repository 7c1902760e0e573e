import torch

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
