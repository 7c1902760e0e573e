"""Builds tiny models of the family, and computes their outputs with slow, obvious reference code."""

import math
from itertools import combinations

import torch
from torch.nn import functional as F

from hf_lmtools import LMToolsConfig
from hf_lmtools.models.lmtools.modeling_lmtools import model_for

VOCAB, MASK, BLOCK = 23, 22, 4
OBJECTIVES = ["causal", "masked", "block_diffusion"]
POSITIONS = ["sinusoidal", "learned", "rotary"]
HEADS = {"untied": {"tie_word_embeddings": False}, "tied": {}, "corrected": {"head_correction_rank": 2}}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 48}


def make_config(objective=None, positions="rotary", head="tied", **fields):
    common = {"vocab_size": VOCAB, "mask_token_id": MASK, "block_size": BLOCK, "pad_token_id": 0}
    return LMToolsConfig(
        objective=objective, position_embedding_type=positions, **SHAPE | common | HEADS[head] | fields
    )


def make_model(objective="causal", positions="rotary", head="tied", **fields):
    """Returns a model with noise on every weight, so that every input visibly changes the output."""
    torch.manual_seed(0)
    model = model_for(make_config(objective, positions, head, **fields))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model.eval()


def random_ids(*shape, seed=0):
    return torch.randint(1, MASK, shape, generator=torch.Generator().manual_seed(seed))


def plain_logits(model, ids):
    """Computes the logits of one text from the weights alone, one head and one position at a time."""
    config, weights = model.config, dict(model.named_parameters(remove_duplicate=False))
    width, length = config.hidden_size, len(ids)
    size = {"causal": 1, "masked": length, "block_diffusion": config.block_size or length}[config.objective]

    def norm(states, name):
        return F.layer_norm(states, states.shape[-1:]) * weights[f"model.{name}.weight"]

    def rotate(vector, position):
        half = len(vector) // 2
        pairs = torch.complex(vector[:half], vector[half:]) * torch.exp(
            1j * position / 10000 ** (torch.arange(half) / half)
        )
        return torch.cat([pairs.real, pairs.imag]) if config.position_embedding_type == "rotary" else vector

    hidden = weights["model.embed_tokens.weight"][ids] * width**0.5
    if config.position_embedding_type == "sinusoidal":
        hidden = hidden + torch.tensor([plain_sinusoid(position, width) for position in range(length)])
    elif config.position_embedding_type == "learned":
        hidden = hidden + weights["model.embed_positions.weight"][:length] * width**0.5
    elif config.objective != "causal":
        hidden = torch.cat([hidden[:1] + torch.tensor(plain_sinusoid(0, width)), hidden[1:]])
    for index, layer in enumerate(model.model.layers):
        name, outputs = f"layers.{index}", []
        parts = layer.attention.qkv_proj(norm(hidden, f"{name}.attention_norm")).chunk(3, -1)
        for query, key, value in zip(*(part.chunk(config.num_attention_heads, -1) for part in parts), strict=True):
            query, key = norm(query, f"{name}.attention.q_norm"), norm(key, f"{name}.attention.k_norm")
            query, key = (torch.stack([rotate(row, at) for at, row in enumerate(rows)]) for rows in (query, key))
            ends = [(at // size + 1) * size for at in range(length)]
            scores = [key[:end] @ query[at] / key.shape[1] ** 0.5 for at, end in enumerate(ends)]
            outputs.append(torch.stack([each.softmax(0) @ value[: len(each)] for each in scores]))
        hidden = hidden + layer.attention.o_proj(torch.cat(outputs, -1))
        inner = layer.feed_forward.up_proj(norm(hidden, f"{name}.feed_forward_norm"))
        hidden = hidden + layer.feed_forward.down_proj(inner.relu() ** 2)
    table = weights["lm_head.weight"]
    if config.head_correction_rank:
        table = table + weights["lm_head.correction_up"] @ weights["lm_head.correction_down"]
    return norm(hidden, "norm") @ table.T


def plain_sinusoid(position, width):
    return [(math.cos if i % 2 else math.sin)(position / 10000 ** ((i - i % 2) / width)) for i in range(width)]


def block_losses(model, ids, start, hidden):
    """Returns the loss at each masked position of the block at `start`, with no later block in the input."""
    noisy = ids[: start + (model.config.block_size or len(ids))].clone()
    noisy[hidden] = MASK
    return F.cross_entropy(model(noisy[None]).logits[0, hidden], ids[hidden], reduction="none")


def enumerated_negative_elbo(model, ids):
    total, size = 0.0, model.config.block_size or len(ids)
    for start in range(0, len(ids), size):
        places = range(start, min(start + size, len(ids)))
        for count in range(1, len(places) + 1):
            for hidden in combinations(places, count):
                total += block_losses(model, ids, start, list(hidden)).sum() / (count * math.comb(len(places), count))
    return total
