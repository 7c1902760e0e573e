import itertools

import pytest
import torch
from transformers import DynamicCache

from hf_lmtools.runtime.decoding import _closing_gaps
from hf_lmtools.runtime.kv_cache import keep_rows


@pytest.mark.parametrize("stays", list(itertools.product([True, False], repeat=4))[:-1], ids=str)
def test_ended_rows_leave_the_cache_with_the_fewest_moves(stays):
    keys, values, cache = torch.randn(4, 2, 3, 5), torch.randn(4, 2, 3, 5), DynamicCache()
    cache.update(keys, values, 0)
    (layer,), count = cache.layers, sum(stays)
    address, kept = layer.keys.data_ptr(), _closing_gaps(torch.tensor(stays), count)
    keep_rows(cache.layers, kept)
    assert sorted(kept.tolist()) == [row for row in range(4) if stays[row]]
    assert (kept == torch.arange(count)).tolist() == list(stays[:count])
    assert torch.equal(layer.keys, keys[kept]) and torch.equal(layer.values, values[kept])
    assert layer.keys.data_ptr() == address
