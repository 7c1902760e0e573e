from functools import partial

import pytest
import torch

from hf_lmtools.nn.compiling import BREAK_EVEN_FLOPS, CPU_BREAK_EVEN_FLOPS_A_THREAD, Compiling, can_compile

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_a_machine_that_cannot_compile_does_without(monkeypatch):
    def fail(graph, inputs):
        raise FileNotFoundError("gcc")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    assert not can_compile.__wrapped__(CPU)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert can_compile.__wrapped__(CPU)


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_only_a_long_job_is_compiled_and_on_a_cpu_only_training(monkeypatch, device):
    monkeypatch.setattr("hf_lmtools.nn.compiling.can_compile", lambda device: True)
    enough = BREAK_EVEN_FLOPS if device == GPU else CPU_BREAK_EVEN_FLOPS_A_THREAD * torch.get_num_threads()
    compiling = Compiling()
    for expected in (False, True):
        compiling.add_work(0.6 * enough)
        assert compiling.is_on(device) == expected
    assert compiling.is_on_for_inference(device) == (device == GPU)
    assert not compiling.is_on(torch.device("mps"))
    for planned, share in ((compiling, 0.5), (Compiling(), 2)):
        planned.expected_flops = share * enough
        assert planned.is_on(device) == (share > 1)
