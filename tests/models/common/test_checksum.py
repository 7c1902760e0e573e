import torch

from hf_lmtools.models.common.loading import weight_checksum


def test_it_ignores_the_dtype_and_sees_changes_that_cancel_in_a_plain_sum():
    layer = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
    layer.weight[0] = torch.tensor([1.25, 1.7])
    before = weight_checksum(layer)
    assert weight_checksum(layer.bfloat16()) == before
    layer.weight[0] += torch.tensor([0.125, -0.125])
    assert weight_checksum(layer) != before


def test_sums_that_overflow_keep_their_last_32_bits():
    layer, bits = torch.nn.Linear(3000, 3000, bias=False), 0x3F80  # of 1.0 in bf16
    layer.weight.data.fill_(1)
    assert weight_checksum(layer)[:8] == f"{bits * 3000**2 % 2**32:08x}"
