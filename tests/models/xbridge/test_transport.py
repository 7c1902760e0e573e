import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch.nn import functional as F

from hf_lmtools.models.xbridge.modeling_xbridge import transport_cost


def optimal_cost(cost, source_mass, target_mass=None):
    rows, columns = cost.shape
    constraints, masses = [np.kron(np.eye(rows), np.ones(columns))], [source_mass]
    if target_mass is not None:
        constraints.append(np.kron(np.ones(rows), np.eye(columns)))
        masses.append(target_mass)
    return linprog(cost.flatten(), A_eq=np.vstack(constraints), b_eq=np.concatenate(masses)).fun


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_it_is_the_relaxed_optimum_and_a_lower_bound_on_the_exact_one(k, n, seed):
    english, mapped = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    value = transport_cost(english[None], torch.arange(6)[None] < k, mapped[None], torch.arange(6)[None] < n).item()
    cost = (1 - F.cosine_similarity(english[:k, None], mapped[None, :n], dim=-1)).numpy()
    source, target = (F.normalize(states.norm(dim=-1), p=1, dim=0).numpy() for states in (english[:k], mapped[:n]))
    assert abs(value - optimal_cost(cost, source)) < 1e-5
    assert value <= optimal_cost(cost, source, target) + 1e-5
