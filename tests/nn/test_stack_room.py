import pytest

from hf_lmtools.nn.stack_room import with_stack_room

resource = pytest.importorskip("resource")
CALLS = 200


def nested(depth, function):
    return nested(depth - 1, function) if depth else function()


def test_calls_touch_no_new_memory_at_any_depth():
    @with_stack_room
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(CALLS):
            nested(20, int)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # Other threads' faults count too, so each depth gets a few tries.
    assert max(min(nested(depth, page_faults) for _ in range(3)) for depth in range(0, 300, 10)) < CALLS / 2
