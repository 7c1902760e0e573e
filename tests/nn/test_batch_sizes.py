from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, M2M100Config

from hf_lmtools.nn.batch_sizes import rows_at_once

LLAMA_3_8B = LlamaConfig(vocab_size=128_256, num_key_value_heads=8)


@pytest.mark.parametrize(
    ("config", "device", "free_gib", "tokens", "copies", "expected"),
    [
        (LLAMA_3_8B, "cpu", 60, 100, 1, 32),
        (M2M100Config(), "cpu", 60, 100, 1, 64),
        (LLAMA_3_8B, "cuda", 60, 100, 1, 512),
        (LLAMA_3_8B, "cuda", 60, 100, 4, 128),
        (LLAMA_3_8B, "cuda", 60, 1000, 1, 64),
        (LLAMA_3_8B, "cuda", 4, 1000, 1, 32),
    ],
)
def test_a_batch_grows_with_the_room_on_a_gpu(monkeypatch, config, device, free_gib, tokens, copies, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * 2**30, 80 * 2**30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    model = SimpleNamespace(config=config, device=torch.device(device), dtype=torch.bfloat16)
    assert rows_at_once(model, tokens, copies) == expected
