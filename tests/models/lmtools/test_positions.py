import math

import pytest
import torch
from torch.testing import assert_close

from hf_lmtools import LMToolsConfig, LMToolsForCausalLM, sinusoidal_positions, sinusoidal_rotation
from tests.models.lmtools.helpers import MASK, POSITIONS, make_model, plain_sinusoid, random_ids

SAMPLE_POSITIONS = [0, 1, 257, 4099, 1_000_003]


def test_sinusoids_follow_the_formula_at_any_position():
    expected = torch.tensor([plain_sinusoid(position, 16) for position in SAMPLE_POSITIONS])
    assert_close(sinusoidal_positions(torch.tensor(SAMPLE_POSITIONS), 16), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("offset", [0, 1, 37, -5])
def test_one_rotation_moves_every_position(offset):
    places = torch.tensor(SAMPLE_POSITIONS)
    moved = sinusoidal_positions(places, 16) @ sinusoidal_rotation(offset, 16).T
    assert_close(moved, sinusoidal_positions(places + offset, 16))


def test_a_bf16_model_rounds_only_the_finished_sinusoid():
    model = make_model(positions="sinusoidal").bfloat16()
    inputs = {"inputs_embeds": torch.zeros(1, 5, 32).bfloat16(), "position_ids": torch.tensor([SAMPLE_POSITIONS])}
    first_input = model(**inputs, output_hidden_states=True).hidden_states[0][0]
    assert torch.equal(
        first_input, torch.tensor([plain_sinusoid(position, 32) for position in SAMPLE_POSITIONS]).bfloat16()
    )


def test_rotary_positions_are_relative():
    model, ids = make_model(), random_ids(1, 8)
    assert_close(model(ids, position_ids=torch.arange(8)[None] + 10**6).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", POSITIONS)
def test_a_text_that_is_all_masks_still_has_positions(positions):
    logits = make_model("block_diffusion", positions)(torch.full((1, 4), MASK)).logits[0]
    assert torch.pdist(logits).min() > 0.01


def test_only_learned_positions_end():
    ids = random_ids(1, 49)
    assert all(make_model(positions=name)(ids).logits.isfinite().all() for name in ("sinusoidal", "rotary"))
    assert make_model(positions="learned")(ids[:, :48]).logits.isfinite().all()
    with pytest.raises(ValueError, match=r"49 positions.*larger `max_position_embeddings`"):
        make_model(positions="learned")(ids)


@pytest.mark.parametrize("positions", POSITIONS)
@torch.no_grad()
def test_a_fresh_wide_model_has_strong_embeddings_and_does_not_predict_its_input(positions):
    torch.manual_seed(0)
    config = LMToolsConfig(vocab_size=5000, hidden_size=768, num_hidden_layers=2, position_embedding_type=positions)
    model, ids = LMToolsForCausalLM(config).eval(), torch.randint(5000, (2, 128))
    output = model(ids, labels=ids, output_hidden_states=True)
    assert output.loss == pytest.approx(math.log(5000), abs=0.25)
    assert (output.logits.argmax(-1) == ids).float().mean() < 0.02
    if positions == "sinusoidal":
        sinusoids = sinusoidal_positions(torch.arange(128), 768)
        assert 1 < (output.hidden_states[0] - sinusoids).norm(dim=-1).mean() / sinusoids.norm(dim=-1).mean() < 2
