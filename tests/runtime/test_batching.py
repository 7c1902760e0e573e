from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, M2M100Config

from hf_lmtools.runtime.batching import batches_by_length, rows_at_once

LLAMA_3_8B = LlamaConfig(vocab_size=128_256, num_key_value_heads=8)


@pytest.mark.parametrize(
    ("config", "device", "free_gib", "tokens", "copies", "expected"),
    [
        (LLAMA_3_8B, "cpu", 60, 1000, 1, 32),
        (LLAMA_3_8B, "cpu", 60, 10, 1, 64),
        (M2M100Config(), "cpu", 60, 1000, 1, 64),
        (M2M100Config(), "cpu", 60, 10, 1, 256),
        (M2M100Config(), "mps", 60, 10, 1, 64),
        (LLAMA_3_8B, "cuda", 60, 100, 1, 512),
        (LLAMA_3_8B, "cuda", 60, 100, 4, 128),
        (LLAMA_3_8B, "cuda", 60, 1000, 1, 64),
        (LLAMA_3_8B, "cuda", 4, 1000, 1, 32),
    ],
)
def test_a_batch_grows_with_the_room(monkeypatch, config, device, free_gib, tokens, copies, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * 2**30))
    model = SimpleNamespace(config=config, device=torch.device(device), dtype=torch.bfloat16)
    model.get_memory_footprint = lambda: (80 - free_gib) * 2**30
    assert rows_at_once(model, tokens, copies) == expected


def test_a_long_text_shrinks_only_its_own_batch():
    texts = ["a", "bb", "long text", "c", "ddd", "ee", "f"]
    assert batches_by_length(texts, lambda longest: 2 if len(longest) > 3 else 4) == [[2, 4], [1, 5, 0, 3], [6]]
