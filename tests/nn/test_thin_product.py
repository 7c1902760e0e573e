import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_lmtools.nn.thin_product import thin_product

SIZES = st.integers(1, 6)


@given(st.tuples(SIZES, SIZES), SIZES, SIZES, SIZES, st.sampled_from([torch.float32, torch.bfloat16]), st.booleans())
def test_it_is_the_matrix_product(batch, rows, inner, columns, dtype, is_transposed):
    torch.manual_seed(0)
    left, right = torch.randn(*batch, rows, inner).to(dtype), torch.randn(*batch, inner, columns).to(dtype)
    with torch.no_grad():
        found = thin_product(left, right.mT.contiguous().mT if is_transposed else right)
    assert_close(found, (left.double() @ right.double()).to(dtype))
