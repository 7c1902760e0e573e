from transformers import Trainer, TrainingArguments

from tests.models.lmtools.helpers import make_model, random_ids
from tests.tiny import weights

ROWS = [
    {"input_ids": ids, "labels": ids.masked_fill(ids.new_ones(12).cumsum(0) > length, -100)}
    for ids, length in zip(random_ids(8, 12), (12, 3, 7, 2, 12, 12, 5, 9), strict=True)
]
for row in ROWS:
    row["labels"][0] = -100
PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


def after_one_step(folder, objective="causal", head="corrected", **options):
    model = make_model(objective, head=head)
    Trainer(model, TrainingArguments(folder, **PLAIN_SGD | options), train_dataset=ROWS).train()
    return weights(model)
