"""Combines Muon (Jordan et al., 2024) for the layers' matrices with AdamW for the rest, in one optimiser."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...models.common.loading import fast_dtype

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# An update is scaled to the size that AdamW's have (Liu et al., 2025), so that one learning rate serves both.
ADAMW_UPDATE_RMS = 0.2


class MuonAdamW(torch.optim.AdamW):
    """Trains the layers' projection matrices with Muon, and all other weights with AdamW.

    Unlike `torch.optim.Muon`, it takes the whole model, and it orthogonalises all matrices of one shape in one batch.

    Args:
        model: the model to train. Muon takes each weight whose name ends in `_proj.weight`.
        lr: the learning rate of both optimisers.
        weight_decay: the decoupled weight decay. The norms' gains get none.
        betas: AdamW's two decay rates.
        eps: AdamW's epsilon.
        momentum: Muon's Nesterov momentum.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 6e-3,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        momentum: float = 0.95,
    ) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        matrices = [trained.pop(name) for name in list(trained) if name.endswith("_proj.weight")]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trained.values() if parameter.ndim > 1]},
            {"params": [parameter for parameter in trained.values() if parameter.ndim <= 1], "weight_decay": 0.0},
            {"params": matrices, "muon_momentum": momentum},
        ]
        # With `fused=True` as an argument, fp16's scaler would leave it to us to skip an overflowed step.
        super().__init__([group | {"fused": True} for group in groups], lr, betas, eps, weight_decay)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = groups[:-1]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        by_shape = defaultdict(list)
        for parameter in groups[-1]["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape, parameter.device].append(parameter)
        for matrices in by_shape.values():
            self._step_matrices(matrices, groups[-1])
        return loss

    def _step_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:  # AdamW looks for a "step" when it loads a state.
                self.state[matrix] = {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}
        beta = group["muon_momentum"]
        momenta = torch.stack([self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - beta) for matrix in matrices])
        nesterov = torch.stack([matrix.grad for matrix in matrices]).lerp_(momenta, beta)
        # Under FSDP, each process orthogonalises the whole matrices, and keeps its own rows of the result.
        whole = nesterov.full_tensor() if isinstance(nesterov, DTensor) else nesterov
        updates = orthogonalise(whole.to(fast_dtype(whole.device))).to(whole.dtype)
        if isinstance(nesterov, DTensor):
            updates = distribute_tensor(updates, nesterov.device_mesh, nesterov.placements, src_data_rank=None)
        scale = ADAMW_UPDATE_RMS * max(matrices[0].shape) ** 0.5
        for matrix, update in zip(matrices, updates.unbind(), strict=True):
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of `(batch, rows, columns)` near 1, and keeps its singular vectors."""
    is_tall = matrices.shape[1] > matrices.shape[2]  # Transposing it instead would make every copy below slow.
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = (matrices, polynomial) if is_tall else (polynomial, matrices)
        matrices = torch.baddbmm(matrices, *factors, beta=linear)
    return matrices
