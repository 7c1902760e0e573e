from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from hf_lmtools.training.xbridge.schedule import Schedule


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))
def test_a_round_visits_every_row_once_a_pass_and_each_block_in_one_stretch(rows, batch, block, passes, world):
    visits = Counter()
    for rank in range(world):
        schedule = Schedule(rows, batch, block, passes, seed=1, world_size=world, rank=rank)
        blocks = []
        for number in range(schedule.batches_per_epoch * passes):
            plan = schedule.plan(number)
            assert 0 < len(plan.rows) <= batch
            assert len(plan.block) <= block * batch
            visits.update((row, plan.turn) for row in plan.rows)
            assert set(plan.rows) <= set(plan.block)
            blocks.append(tuple(plan.block))
        assert blocks == sorted(blocks, key=blocks.index)
    assert set(visits) == {(row, turn) for row in range(rows) for turn in range(passes)}
    assert visits.total() == passes * (rows + -rows % world)


def test_each_epoch_has_its_own_order():
    schedule = Schedule(num_rows=50, batch_size=50, block_batches=1, passes=1, seed=0)
    first, second = (schedule.plan(number).block.tolist() for number in (0, 1))
    assert first != second and sorted(first) == sorted(second)
