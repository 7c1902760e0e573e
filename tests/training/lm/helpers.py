from transformers import Trainer, TrainingArguments

from hf_lmtools import LMRecipe, LMTrainer, LMTrainingArguments, train_lm
from tests.models.lmtools.helpers import make_model, random_ids
from tests.tiny import ENGLISH, weights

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


def after_muon_steps(folder, head, rows_a_device, resume=None, **options):
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "warmup_steps": 0, "bf16": False}
    options |= {"per_device_train_batch_size": rows_a_device, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer = LMTrainer(make_model(head=head), LMTrainingArguments(folder, **PLAIN_SGD | options), train_dataset=ROWS)
    trainer.train(resume)
    return weights(trainer.trained_model())


def after_a_recipe(folder):
    options = {"model": {"hidden_size": 32, "num_hidden_layers": 1}, "sequence_length": 8, "batch_size": 4}
    options |= {"max_steps": 2, "tokenizer": "word", "training": {"use_cpu": True, "bf16": False}}
    return train_lm(LMRecipe(str(folder), ENGLISH * 4, ENGLISH, **options)).scores
