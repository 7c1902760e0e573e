import math
from collections import Counter
from itertools import permutations, product
from unittest.mock import Mock

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import DynamicCache

from hf_lmtools.models.common.padding import pad_ids
from tests.models.lmtools.helpers import BLOCK, MASK, POSITIONS, make_model, random_ids
from tests.tiny import no_cache_left_behind

PROMPTS = [random_ids(length, seed=length) for length in (1, 4, 7)]
MOST_CONFIDENT = {"do_sample": False, "order": "confidence"}


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 5}, {"cache_implementation": "static"}],
    ids=str,
)
def test_cached_and_uncached_generation_agree(positions, settings):
    model, (ids, mask), outputs = make_model(positions=positions), pad_ids(PROMPTS, 0, left=True), []
    for caching in ({}, {"use_cache": False, "cache_implementation": None}):
        torch.manual_seed(0)
        outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=9, **settings | caching))
    assert torch.equal(*outputs) and len(outputs[0][:, -9:].unique()) > 1
    if not settings.get("do_sample"):
        alone = [model.generate(prompt[None], max_new_tokens=9, **settings)[0, -9:] for prompt in PROMPTS]
        assert torch.equal(outputs[0][:, -9:], torch.stack(alone))


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}, {"pad_token_id": None}], ids=str)
def test_rows_that_end_leave_the_batch_and_the_text_is_the_stock_loops(positions, settings):
    model, (ids, mask), rows = make_model(positions=positions), pad_ids(PROMPTS, 0, left=True), []
    documents = (mask.cumsum(1) - 1).clamp(min=0) % 5
    settings = settings | {"attention_mask": mask, "position_ids": documents, "max_new_tokens": 30}
    settings["eos_token_id"] = int(model.generate(ids, **settings)[0, 8])
    expected = model.generate(ids, **settings, return_dict_in_generate=True).sequences
    model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    assert torch.equal(model.generate(ids, **settings), expected) and rows[-1] < rows[0]


@pytest.mark.parametrize(("objective", "settings"), [("causal", {}), ("block_diffusion", MOST_CONFIDENT)])
def test_the_cpu_fast_paths_change_no_token_and_leave_no_cache(monkeypatch, objective, settings):
    model, (ids, mask), outputs = make_model(objective, head="corrected"), pad_ids(PROMPTS, 0, left=True), []
    monkeypatch.setattr("hf_lmtools.runtime.onednn.MIN_WEIGHTS", 0)
    for is_on in (False, True):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_on)
        with no_cache_left_behind():
            outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=20, **settings))
    assert torch.equal(*outputs)


def test_a_callers_cache_is_filled_and_a_streamer_is_fed():
    model, ids, cache, streamer = make_model(), PROMPTS[2][None], DynamicCache(), Mock()
    expected = model.generate(ids, max_new_tokens=5)
    assert torch.equal(model.generate(ids, max_new_tokens=5, cache=cache), expected) and cache.get_seq_length() == 11
    assert torch.equal(model.generate(ids, max_new_tokens=5, streamer=streamer), expected)
    assert streamer.put.call_count == 6


def test_a_tuned_prompt_is_read():
    model, ids = make_model(), PROMPTS[2][None]
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=20))
    expected = tuned.generate(input_ids=ids, max_new_tokens=9, return_dict_in_generate=True).sequences
    assert torch.equal(tuned.generate(input_ids=ids, max_new_tokens=9), expected)
    assert not torch.equal(model.generate(ids, max_new_tokens=9), expected)


def test_writing_past_the_learned_positions_is_refused():
    model, ids = make_model(positions="learned"), PROMPTS[2][None]
    assert model.generate(ids, max_new_tokens=42).shape == (1, 49)
    with pytest.raises(ValueError, match="49 positions"):
        model.generate(ids, max_new_tokens=43)


def test_assisted_generation_gives_the_greedy_text():
    model, ids = make_model(), PROMPTS[2][None]
    for help_from in ({"assistant_model": make_model(num_hidden_layers=1)}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(model.generate(ids, max_new_tokens=12, **help_from), model.generate(ids, max_new_tokens=12))


def plain_confidence_order(model, prompt, count, steps):
    size = model.config.block_size or len(prompt) + count
    ids = torch.cat([prompt, torch.full((count + -(len(prompt) + count) % size,), MASK)])
    for stop in range(size, len(ids) + 1, size):
        hidden = int((ids[:stop] == MASK).sum())
        for share in Counter(index * min(steps or hidden, hidden) // hidden for index in range(hidden)).values():
            best = model(ids[None, :stop]).logits[0].softmax(-1).max(-1)
            places = best.values.where(ids[:stop] == MASK, 0).topk(share).indices
            ids[places] = best.indices[places]
    return ids[len(prompt) :][:count]


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("block_size", [1, BLOCK, None])
@pytest.mark.parametrize("steps", [None, 1, 3])
def test_a_batch_over_a_cache_samples_what_each_text_does_plainly(positions, block_size, steps):
    model = make_model("block_diffusion", positions, block_size=block_size)
    expected = torch.stack([plain_confidence_order(model, prompt, 7, steps) for prompt in PROMPTS])
    for left, use_cache in ((True, True), (False, True), (True, False)):
        ids, mask = pad_ids(PROMPTS, 0, left)
        output = model.generate(ids, mask, max_new_tokens=7, steps=steps, use_cache=use_cache, **MOST_CONFIDENT)
        assert torch.equal(output, torch.cat([ids, expected], dim=1))


@pytest.mark.parametrize("steps", [None, 1, 2])
@torch.no_grad()
def test_random_order_samples_the_distribution_that_the_model_defines(steps):
    model = make_model("block_diffusion", "learned", vocab_size=3, mask_token_id=2, block_size=3)
    schedules = list(product(range(steps), repeat=3) if steps else permutations(range(3)))

    def probability(text, schedule):
        states = torch.tensor(
            [[token if at < step else 2 for token, at in zip(text, schedule, strict=True)] for step in schedule]
        )
        return float(model(states).logits.softmax(-1)[range(3), range(3), text].prod())

    samples = model.generate(max_new_tokens=3, steps=steps, num_return_sequences=20_000)
    counts = Counter(map(tuple, samples.tolist()))
    for text in product(range(2), repeat=3):
        expected = sum(probability(text, schedule) for schedule in schedules) / len(schedules)
        assert abs(counts[text] / 20_000 - expected) < 4 * math.sqrt(expected / 20_000) + 1e-4


def test_steps_bound_the_calls_and_a_block_is_read_once_more_at_most():
    model, lengths = make_model("block_diffusion"), []
    model.model.register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[1]))
    model.generate(random_ids(2, 8), max_new_tokens=8, steps=2, **MOST_CONFIDENT)
    assert lengths == [12, 4, 8, 4]


def test_masks_in_a_prompt_are_filled_in():
    model, ids = make_model("block_diffusion"), random_ids(2, 9).index_fill(1, torch.tensor([1, 8]), MASK)
    output = model.generate(ids, max_new_tokens=0)
    assert (output != MASK).all() and torch.equal(output[ids != MASK], ids[ids != MASK])


def test_a_text_is_padded_after_its_end_token():
    model, (ids, mask) = make_model("block_diffusion"), pad_ids(PROMPTS, 0, left=True)
    free = model.generate(ids, mask, max_new_tokens=12, **MOST_CONFIDENT)[:, 7:].tolist()
    end = free[0][2]
    ended = model.generate(ids, mask, max_new_tokens=12, eos_token_id=end, pad_token_id=-1, **MOST_CONFIDENT)[
        :, 7:
    ].tolist()
    rows = [row[: [*row, end].index(end) + 1] for row in free]
    assert ended == [row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]


def test_a_generator_repeats_samples_and_top_k_narrows_them():
    model = make_model("block_diffusion")

    def sample(**settings):
        return model.generate(max_new_tokens=8, generator=torch.Generator().manual_seed(0), steps=1, **settings)

    assert torch.equal(sample(), sample()) and not torch.equal(sample(), sample(do_sample=False))
    assert torch.equal(sample(top_k=1), sample(do_sample=False))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"order": "left"}, "Use one of"), ({"steps": 0}, "at least 1"), ({"max_new_tokens": 49}, "52 positions")],
)
def test_bad_settings_are_refused_before_sampling(settings, message):
    with pytest.raises(ValueError, match=message):
        make_model("block_diffusion", "learned").generate(**settings)
