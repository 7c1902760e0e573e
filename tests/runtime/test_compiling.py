import pytest
import torch

from hf_lmtools.runtime.compiling import BREAK_EVEN_FLOPS, CPU_BREAK_EVEN_FLOPS_PER_THREAD, Compiling

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_only_long_training_is_compiled(device):
    enough = BREAK_EVEN_FLOPS if device == GPU else CPU_BREAK_EVEN_FLOPS_PER_THREAD * torch.get_num_threads()
    compiling = Compiling()
    for expected in (False, True):
        with torch.no_grad():
            compiling.add_work(100 * enough)
        compiling.add_work(0.6 * enough)
        assert compiling.is_on(device) == expected
    with torch.no_grad():
        assert not compiling.is_on(device)
    assert not compiling.is_on(torch.device("mps"))
    for planned, share in ((compiling, 0.5), (Compiling(), 2)):
        planned.expected_flops = share * enough
        assert planned.is_on(device) == (share > 1)
        with torch.inference_mode():
            assert not planned.is_on(device)
