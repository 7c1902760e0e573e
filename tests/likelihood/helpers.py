"""The definitions, summed the slow and obvious way: every order, one state a call, full logits."""

import functools
import math
from itertools import permutations, product

import numpy as np
import torch
import transformers as hf

from hf_lmtools.likelihood.lattice import shown_positions


def schedules(size, steps):
    """Each position's turn, in every equally likely way."""
    return list(permutations(range(size)) if steps is None else product(range(steps), repeat=size))


def brute_force(log_w, size, steps):
    """Returns the log-likelihood and the ELBO. `log_w(shown)` gives a state's entries."""
    entries = functools.cache(log_w)
    log_v = [
        sum(entries(tuple(other < turn for other in turns))[at] for at, turn in enumerate(turns))
        for turns in schedules(size, steps)
    ]
    return np.array([np.logaddexp.reduce(log_v) - math.log(len(log_v)), np.mean(log_v)])


@torch.no_grad()
def plain_score(model, ids, blocks, mask_id, steps=None, sees_later_blocks=True, after=()):
    """`blocks` are `(first, stop)` in `ids`."""

    def log_w(first, stop, shown):
        block = [token if is_shown else mask_id for token, is_shown in zip(ids[first:stop], shown, strict=True)]
        row = [*ids[:first], *block, *[mask_id] * (len(ids) - stop) * sees_later_blocks, *after]
        output = model(torch.tensor([row]))
        logits = getattr(output, "logits", output)[0, first:stop].double()
        logits[:, mask_id] = -math.inf
        return logits.log_softmax(-1)[range(stop - first), ids[first:stop]].numpy()

    return sum(brute_force(functools.partial(log_w, *block), block[1] - block[0], steps) for block in blocks)


def random_table(size, kind, seed=0):
    """`log_w` of a model that is far from any one distribution, or sure and often wrong."""
    random, shown = np.random.default_rng(seed), shown_positions(np.arange(2**size), size)
    if kind == "inconsistent":
        return -np.abs(shown @ random.normal(0, 0.25, (size, size)) + random.normal(1, 0.3, shown.shape))
    return -np.logaddexp(0, shown @ random.normal(0, 1.2, (size, size)) + random.normal(-2, 1, size))


def on_table(estimator, table):
    """Answers an estimator from a full table. Returns its tally, and the states that it asked for."""
    asked, request = [], next(estimator)
    try:
        while True:
            states = request.shown @ (1 << np.arange(table.shape[1]))
            asked += states.tolist()
            request = estimator.send(np.where(request.wanted, table[states], np.nan)[None, ..., None])
    except StopIteration as finished:
        return finished.value[0], asked


MASKED_LMS = {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 24},
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "convbert": {"embedding_size": 16},  # its convolutions read the padding
}


def masked_lm(name="bert", vocab_size=23, positions=32):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    options = {"vocab_size": vocab_size, "max_position_embeddings": positions, "initializer_range": 0.4}
    return hf.AutoModelForMaskedLM.from_config(
        hf.AutoConfig.for_model(name, **shape, **ids, **options, **MASKED_LMS[name])
    ).eval()
