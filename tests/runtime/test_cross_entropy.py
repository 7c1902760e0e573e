import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from hf_lmtools.runtime import cross_entropy
from hf_lmtools.runtime.cross_entropy import chunked_cross_entropy


@pytest.mark.parametrize("chunk_rows", [1, 5, 64])
@pytest.mark.parametrize("trains_head", [False, True])
def test_value_and_gradients_equal_the_plain_loss(chunk_rows, trains_head):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(7, 31).requires_grad_(trains_head), torch.randn(13, 7, requires_grad=True)
    targets, inputs = torch.randint(31, (13,)), [hidden, *(head.parameters() if trains_head else ())]
    expected = F.cross_entropy(head(hidden), targets, reduction="sum")
    sizes = []
    head.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    loss = chunked_cross_entropy(head, hidden, targets, head.parameters(), chunk_rows)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss * 0.3, inputs), torch.autograd.grad(expected * 0.3, inputs))
    assert max(sizes) <= chunk_rows and sum(sizes) == 13
    with torch.no_grad():
        assert_close(chunked_cross_entropy(head, hidden, targets, head.parameters(), chunk_rows), expected)


def test_the_form_for_compiling_has_the_plain_gradient_and_loss():
    torch.manual_seed(0)
    logits, targets, weights = 60 * torch.randn(5, 31), torch.tensor([0, -100, 30, 7, 7]), torch.rand(5)
    logits[:, 3] = -torch.inf
    expected = cross_entropy._gradient_and_loss(logits.clone(), targets, weights)
    assert_close(cross_entropy._fused_gradient_and_loss(logits, targets, weights), expected, atol=1e-4, rtol=1e-5)
