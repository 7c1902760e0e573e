"""Computes the likelihood of texts under causal, masked and diffusion models, exactly or between two bounds.

These terms are used throughout the package:

- A *block* is a run of tokens that the model may unmask in any order, given the text before it.
- A *state* says which positions of a block are shown and which are masked. Evaluating one costs a forward pass.
- A block's *table* `log_w` holds the log-probability of each masked true token in each state.
- `log_v` is the log-probability of a block under one unmasking order, and `p` is the mean of `v` over all orders.
- `psi` is a guess of `p`. TUBE, the upper bound, is the tangent to the logarithm at `psi`.
- A *bracket* is a lower and an upper bound on `log p`, each of which holds in expectation.
"""
