import math

import numpy as np
import pytest
import torch

from hf_lmtools import bounds, compare, exact_log_likelihood, log_likelihood
from hf_lmtools.likelihood import guided, orders
from hf_lmtools.likelihood.lattice import shown_positions
from tests.likelihood.helpers import on_table, random_table
from tests.models.lmtools.helpers import make_model, random_ids

SIZE = 8
ESTIMATORS = {
    "guided": (None, 250, lambda random: guided.guided(SIZE, 80, random)),
    "leave one out": (None, 1500, lambda random: orders.leave_one_out(SIZE, None, 80, random)),
    "leave one out in steps": (3, 1500, lambda random: orders.leave_one_out(SIZE, 3, 80, random)),
    "paper": (None, 1500, lambda random: orders.as_in_the_paper(SIZE, None, 80, random)),
    "paper in steps": (20, 1500, lambda random: orders.as_in_the_paper(SIZE, 20, 120, random)),
}


def error_of(values):
    return np.std(values) / math.sqrt(len(values))


def check_bracket(name, kind):
    steps, runs, make = ESTIMATORS[name]
    table, random = random_table(SIZE, kind), np.random.default_rng(0)
    truth, tallies = exact_log_likelihood(table, steps), [on_table(make(random), table)[0] for _ in range(runs)]
    lower, upper = np.array([(tally.lower, tally.upper) for tally in tallies]).T - truth
    ratio = np.exp(lower)
    assert abs(ratio.mean() - 1) < 3.5 * error_of(ratio), "the estimate of p is biased"
    # `ratio - 1` averages 0, as just checked, and taking it off removes most of the noise from both ends.
    below, above = lower - (ratio - 1), upper - (ratio - 1)
    assert below.mean() < -2 * error_of(below), "the lower end is not below"
    assert above.mean() > 0, "the upper end is not above"
    return lower, np.mean([tally.lower_variance for tally in tallies])


@pytest.mark.parametrize("kind", ["inconsistent", "peaked"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_p_is_unbiased_and_each_end_is_on_its_side(name, kind):
    lower, stated_variance = check_bracket(name, kind)
    if kind == "inconsistent":
        assert 0.7 < stated_variance / lower.var() < (20 if name == "guided" else 1.3)


@pytest.mark.parametrize("name", ["guided", "leave one out", "paper"])
def test_that_check_fails_if_psi_shares_the_estimates_draws(monkeypatch, name):
    tube = bounds.tube
    monkeypatch.setattr(bounds, "tube", lambda log_v, log_psi: tube(log_v, bounds.elbo_k(np.ravel(log_v))))
    with pytest.raises(AssertionError, match="upper end is not above"):
        check_bracket(name, "inconsistent")


@pytest.mark.parametrize(("size", "budget"), [(7, 112), (10, 200), (12, 700)])
@pytest.mark.parametrize("name", ["guided", "leave_one_out", "as_in_the_paper"])
def test_every_state_is_counted_and_none_is_paid_for_twice(name, size, budget):
    random = np.random.default_rng(0)
    estimator = (
        guided.guided(size, budget, random) if name == "guided" else getattr(orders, name)(size, None, budget, random)
    )
    tally, asked = on_table(estimator, random_table(size, "peaked"))
    assert len(asked) == len(set(asked)) == tally.states <= budget


def test_the_bounds_as_plain_functions():
    v = np.array([0.1, 0.2, 0.3, 0.6])
    log_v = np.log(v) - 2000  # far below what a float holds
    others = (v.sum() - v) / 3
    tempered = [v**0.5 / (v**0.5).sum(), v / v.sum()]
    expected = {
        bounds.elbo: np.log(v).mean(),
        bounds.elbo_k: np.log(0.3),
        lambda log_v: bounds.tube(log_v, np.log(0.2) - 2000): np.log(0.2) + 0.3 / 0.2 - 1,
        bounds.tube_leave_one_out: (np.log(others) + v / others - 1).mean(),
        bounds.cubo: np.log((v**2).mean()) / 2,
        lambda log_v: bounds.tvo_upper(log_v, points=2): (tempered @ np.log(v)).mean(),
        bounds.is_vg_b: np.log(v[:2]).mean() + np.log((v[2:] / v[:2]).mean()),
    }
    for bound, value in expected.items():
        assert bound(np.stack([log_v, log_v])) + 2000 == pytest.approx([value, value])
    assert bounds.tube([0.0], -1000) == math.inf
    assert bounds.log_mean_of_others([0, -500, -500])[0] == pytest.approx(-500)


def test_the_default_is_far_narrower_than_the_papers_on_real_tables(shared):
    tables = np.zeros((8, 2**16, 16))
    tables[:, ~shown_positions(np.arange(2**16), 16)] = np.load(shared / "data/lattices/block16.npy")
    assert exact_log_likelihood(tables[:2]) == pytest.approx([-35.683467, -64.710358], abs=1e-5)
    random = np.random.default_rng(0)
    tallies = [on_table(guided.guided(16, 1024, random), table)[0] for table in tables]
    assert sum(tally.upper - tally.lower for tally in tallies) / 128 < 0.0301 / 4
    assert [tally.lower for tally in tallies] == pytest.approx(exact_log_likelihood(tables), abs=0.8)


@pytest.mark.parametrize("options", [{}, {"method": "orders"}, {"method": "paper"}, {"steps": 4}], ids=str)
def test_a_sampled_corpus_lies_within_its_errors_of_the_exact_one(options):
    model, texts = make_model("block_diffusion", block_size=9), random_ids(12, 20)
    truth = log_likelihood(model, texts, steps=options.get("steps"))
    result = log_likelihood(model, texts, budget=150, **options)
    assert truth.exact and not result.exact and result.states <= 12 * (2 * 150 + 3)
    assert result.lower - 3 * result.lower_error < truth.lower < result.upper + 3 * result.upper_error
    assert result.elbo == pytest.approx(truth.elbo, rel=0.02) and result.lower_error > 0
    assert set(result.no_guarantee) == ({"cubo", "tvo", "is_vg_b"} if options.get("method") == "paper" else set())


def test_a_causal_surrogate_is_each_blocks_psi():
    model, causal, text = make_model("block_diffusion"), make_model(bos_token_id=0), random_ids(8).tolist()
    options = {"method": "paper", "surrogate": causal, "budget": 40}
    first, both = (log_likelihood(model, [text[:count]], **options) for count in (4, 8))
    log_psi = log_likelihood(causal, [text[4:]], prompts=[text[:4]]).lower
    assert both.upper - first.upper == pytest.approx(bounds.tube([both.lower - first.lower], log_psi), rel=1e-4)


@pytest.mark.parametrize(("size", "steps"), [(32, None), (200, None), (200, 8)])
def test_a_lattice_too_large_to_hold_is_sampled(size, steps):
    """A first-order chain has one joint distribution, so every order gives its probability."""
    stay = 0.8

    def chain(ids):
        places, shown = torch.arange(size), ids != 2
        left = places.where(shown, -(10**6)).cummax(1).values
        right = places.where(shown, 10**6).flip(1).cummin(1).values.flip(1)
        signs = [
            (2 * ids.gather(1, side.clamp(0, size - 1)) - 1) * (2 * stay - 1) ** (places - side).abs().double()
            for side in (left, right)
        ]
        odds = [((1 + sign * signs[0]) * (1 + sign * signs[1])).log() for sign in (-1, 1)]
        return torch.stack([*odds, odds[0]], dim=-1)

    text = (torch.arange(size) // 5 % 2).tolist()
    changes = (size - 1) // 5
    truth = math.log(0.5) + changes * math.log(1 - stay) + (size - 1 - changes) * math.log(stay)
    result = log_likelihood(chain, [text], mask_token_id=2, steps=steps)
    assert result.states <= 1024 and not result.exact
    assert [result.lower, result.upper] == pytest.approx([truth, truth]) if steps is None else result.elbo < truth


def test_a_loose_bracket_says_so_and_is_not_clipped(caplog):
    model, texts = make_model("masked"), random_ids(4, 40)
    with torch.no_grad():
        model.model.norm.weight *= 12
    result = log_likelihood(model, texts, budget=80)
    assert result.upper > 0 and result.perplexity_lower < 1
    assert len(result.warnings) == 3 and all(
        "`budget`" in warning and warning in caplog.text for warning in result.warnings
    )
    assert compare(log_likelihood(make_model(bos_token_id=0), texts), result).verdict == "undecided"


def test_an_impossible_token_gives_numbers():
    def never_zero(ids):
        return torch.tensor([-math.inf, 0, 0, 0]).expand(*ids.shape, 4)

    for options in ({}, {"budget": 170}, {"method": "orders"}):
        assert -math.inf < log_likelihood(never_zero, [[1, 0] + [2] * 8], mask_token_id=3, **options).lower < -1e8


def test_a_comparison_is_paired_and_allows_for_chance():
    model, texts = make_model(bos_token_id=0), random_ids(30, 12)
    flat, twin = make_model(bos_token_id=0), make_model("causal", "sinusoidal", bos_token_id=0)
    with torch.no_grad():
        flat.model.norm.weight *= 0.5  # random texts favour the less confident model
    results = [log_likelihood(each, texts) for each in (flat, model, twin)]
    better, worse = compare(*results[:2]), compare(results[1], results[0])
    assert (better.verdict, worse.verdict, worse.high) == ("better", "worse", -better.low)
    assert better.low < results[0].lower - results[1].lower < better.high
    assert compare(results[1], results[1]).verdict == compare(*results[1:]).verdict == "undecided"
    with pytest.raises(ValueError, match="different texts"):
        compare(results[0], log_likelihood(model, texts.flip(0)))
    with pytest.raises(ValueError, match="no common scale"):
        compare(results[0], log_likelihood(make_model("masked"), texts, method="pseudo"))
