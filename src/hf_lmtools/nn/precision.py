"""Which floating-point type this machine computes fastest in."""

import torch

DTYPES = ("auto", "float32", "bfloat16", "float16")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions, and `ATEN_CPU_CAPABILITY` lets torch use them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]


def fast_dtype(device: torch.device | None = None) -> torch.dtype:
    """bf16 where the hardware has instructions for it. Emulated, it is several times slower than fp32."""
    device = device or default_device()
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Lets fp32 weights work on activations of `dtype`. For fp32, a caller's own autocast stays in force."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type))
    return torch.autocast(device.type, dtype=dtype)
