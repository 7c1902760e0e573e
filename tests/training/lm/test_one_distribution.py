"""Training, sampling and scoring agree on what a small model's texts are."""

import itertools
import json
import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from hf_lmtools import LMRecipe, LMToolsConfig, LMTrainer, PackedText, log_likelihood, tokenizer_for, train_lm
from hf_lmtools.models.lmtools.modeling_lmtools import model_for
from tests.models.lmtools.helpers import make_model, random_ids
from tests.tiny import ENGLISH, weights
from tests.training.lm.helpers import PLAIN_SGD

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def causal_model():
    torch.manual_seed(0)
    tokenizer = tokenizer_for("causal", ENGLISH, "word")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return model_for(LMToolsConfig.for_tokenizer(tokenizer, **SMALL)), collator, [tokenizer(text) for text in ENGLISH]


def test_the_stock_trainer_reports_the_models_own_loss_on_left_padded_rows(tmp_path):
    model, collator, rows = causal_model()
    assert not (batch := collator(rows))["attention_mask"][:, 0].all()
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True), collator)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(model(**batch).loss.item())


def test_left_padded_batches_add_up_to_one_large_batch(tmp_path):
    def after_a_step(rows_a_device, accumulation):
        model, collator, rows = causal_model()
        sizes = {"per_device_train_batch_size": rows_a_device, "gradient_accumulation_steps": accumulation}
        trainer = LMTrainer(model, TrainingArguments(tmp_path, **PLAIN_SGD, **sizes), collator, rows)
        trainer.optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer.train()
        return weights(model)

    assert_close(after_a_step(2, 4), after_a_step(8, 1))


def test_shift_labels_are_the_targets():
    model, ids, targets = make_model(), random_ids(2, 6), random_ids(2, 6, seed=1)
    expected = torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten())
    for given in ({}, {"labels": ids}, {"labels": ids, "num_items_in_batch": torch.tensor(12)}):
        assert_close(model(ids, shift_labels=targets, **given).loss, expected)
    with pytest.raises(ValueError, match="predicts no next token"):
        make_model("masked")(ids, shift_labels=targets)


def trained(folder, block_size, **options):
    options = {"tokenizer": "word", "sequence_length": 16, "batch_size": 16, "max_steps": 250} | options
    model, training = SMALL | {"block_size": block_size}, {"disable_tqdm": True, "use_cpu": True, "bf16": False}
    recipe = LMRecipe(
        str(folder),
        ENGLISH * 20,
        objective="block_diffusion",
        model=model,
        **options,
        learning_rate=0.02,
        training=training,
    )
    return train_lm(recipe)


def samples(result, **options):
    ids = result.model.generate(num_return_sequences=48, generator=torch.Generator().manual_seed(0), **options)
    return [text.strip() for text in result.tokenizer.batch_decode(ids, skip_special_tokens=True)]


def test_a_causal_models_start_token_is_shown_to_a_diffusion_model_and_is_no_target(tmp_path):
    tokenizer_for("causal", ENGLISH, "word").save_pretrained(tmp_path / "causal")
    result = trained(tmp_path / "out", 4, tokenizer=str(tmp_path / "causal"))
    row = PackedText(ENGLISH, result.tokenizer, result.model.config)[0]
    assert row["input_ids"][0] == result.tokenizer.bos_token_id and row["labels"][0] == -100
    texts = samples(result)
    assert texts.count("") < 5 and sum(text in ENGLISH for text in texts) > 24
    ids = result.tokenizer(ENGLISH[0], add_special_tokens=False)["input_ids"]
    assert log_likelihood(result.model, [ids]).lower == log_likelihood(result.model, ENGLISH[0], result.tokenizer).lower


def test_a_trained_mdlm_chooses_its_texts_lengths_and_an_end_token_costs_likelihood(tmp_path):
    result = trained(tmp_path, None)
    texts = samples(result, max_new_tokens=12)
    assert texts == samples(result, max_new_tokens=16) and sum(text in ENGLISH for text in texts) > 24
    assert len({len(text.split()) for text in texts}) >= 4
    rows = result.tokenizer(ENGLISH)["input_ids"]
    without, ended = (
        log_likelihood(tmp_path, [row + end for row in rows]) for end in ([], [result.tokenizer.eos_token_id])
    )
    assert ended.lower < without.lower + 0.5 and math.exp(-without.lower / len(rows)) < 4 * len(ENGLISH)
    assert not without.caveats


def test_an_mdlms_samples_have_the_probabilities_that_it_is_scored_with():
    model = make_model("block_diffusion", block_size=None, canvas_length=3, vocab_size=4, mask_token_id=3)
    drawn = model.generate(num_return_sequences=20_000, max_new_tokens=3, generator=torch.Generator().manual_seed(0))
    counts, texts = Counter(map(tuple, drawn.tolist())), list(itertools.product(range(3), repeat=3))
    scored = [math.exp(text.lower) for text in log_likelihood(model, texts).texts]
    assert [counts[text] / len(drawn) for text in texts] == pytest.approx(scored, abs=0.01)

    # A shorter text is the start of a canvas, and the model cannot see where it stops.
    first = model(torch.full((1, 3), 3)).logits[0, 0].log_softmax(-1)[:3].tolist()
    assert [text.lower for text in log_likelihood(model, [[0], [1], [2]]).texts] == pytest.approx(first, abs=1e-5)
    padded = model(torch.tensor([[0, 3], [1, 2]]), torch.tensor([[0, 1], [1, 1]])).logits
    assert padded.shape[1] == 2 and padded[0, 1].log_softmax(-1)[:3].tolist() == pytest.approx(first, abs=1e-5)


def test_an_mdlm_writes_past_its_canvas_and_each_row_as_it_would_alone():
    model, prompts = make_model("block_diffusion", block_size=None, canvas_length=4), random_ids(2, 5)
    mask, options = (
        torch.tensor([[0, 0, 0, 1, 1], [1] * 5]),
        {"max_new_tokens": 9, "do_sample": False, "order": "confidence"},
    )
    both = model.generate(prompts, mask, **options)[:, 5:]
    assert both.shape == (2, 9) and model.config.mask_token_id not in both
    assert both.tolist() == [
        model.generate(row[None], **options)[0, -9:].tolist() for row in (prompts[0, 3:], prompts[1])
    ]


def test_an_mdlm_of_the_first_release_is_shown_the_end_token_that_it_was_trained_with(tmp_path):
    (model := make_model("block_diffusion", block_size=None, eos_token_id=1)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    newer = ("canvas_length", "start_ids", "ends_with_eos")
    (tmp_path / "config.json").write_text(json.dumps({name: config[name] for name in config.keys() - set(newer)}))
    expected = model(torch.tensor([[model.config.mask_token_id, 1]])).logits[0, 0].log_softmax(-1)[5].item()
    AutoModelForMaskedLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert [log_likelihood(path, [[5]]).lower for path in (tmp_path, tmp_path / "again")] == pytest.approx(
        [expected] * 2
    )
