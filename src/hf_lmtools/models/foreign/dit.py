"""Maps the diffusion transformer of MDLM (Sahoo et al., 2024) and BD3-LM (Arriola et al., 2025) to GPT-NeoX.

Its time input is always zero, so each layer's shifts, scales and gates are constants that fold into the weights.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from .stored_weights import StoredWeights

TIME_FEATURES, MLP_RATIO = 256, 4
# The public checkpoints name no tokenizer. They use GPT-2's, with the mask token as one extra id.
GPT2_SIZE = 50257
GPT2 = {
    "tokenizer": "openai-community/gpt2",
    "mask_token_id": GPT2_SIZE,
    "bos_token_id": GPT2_SIZE - 1,
    "eos_token_id": GPT2_SIZE - 1,
}


def attends_in_blocks(source: str, fields: dict[str, Any]) -> bool:
    """Returns whether a `bd3lm` checkpoint uses block attention. Some, such as the pretrained base, do not."""
    return fields.get("cross_attn", True) and fields["block_size"] < fields["model_length"]


def config(fields: dict[str, Any]) -> dict[str, Any]:
    """Translates the checkpoint's config fields to GPT-NeoX's."""
    return {
        "vocab_size": fields["vocab_size"],
        "hidden_size": fields["hidden_dim"],
        "intermediate_size": MLP_RATIO * fields["hidden_dim"],
        "num_hidden_layers": fields["n_blocks"],
        "num_attention_heads": fields["n_heads"],
        "max_position_embeddings": fields["model_length"],
        "block_size": fields.get("block_size"),
        "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
        "use_parallel_residual": False,
        "attention_bias": False,
        "dtype": "float32",
        **(GPT2 if fields["vocab_size"] == GPT2_SIZE + 1 else {"bos_token_id": None, "eos_token_id": None}),
    }


def weights(stored: StoredWeights, native: PreTrainedModel, fields: dict[str, Any]) -> dict[str, Tensor]:
    """Returns GPT-NeoX's state dict, with the time conditioning folded in. The folding is done in fp64."""
    width, inner, vocabulary = native.config.hidden_size, native.config.intermediate_size, native.config.vocab_size
    stored.discard("backbone.rotary_emb.inv_freq", "sampling_eps_min", "sampling_eps_max")

    def take(name: str, *shape: int) -> Tensor:
        return stored.take(f"backbone.{name}", *shape).double()

    def linear(name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        return take(f"{name}.weight", outputs, inputs), take(f"{name}.bias", outputs)

    condition = torch.tensor([1.0, 0.0]).double().repeat_interleave(TIME_FEATURES // 2)  # These are cos(0) and sin(0).
    for name in ("sigma_map.mlp.0", "sigma_map.mlp.2"):
        condition = F.silu(F.linear(condition, *linear(name, fields["cond_dim"], len(condition))))

    def modulation(name: str, count: int) -> tuple[Tensor, ...]:
        return F.linear(condition, *linear(f"{name}.adaLN_modulation", count * width, len(condition))).chunk(count)

    body = {"embed_in.weight": take("vocab_embed.embedding", vocabulary, width)}
    for number in range(native.config.num_hidden_layers):
        block = f"blocks.{number}"
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation(block, 6)
        qkv = take(f"{block}.attn_qkv.weight", 3 * width, width).view(3, native.config.num_attention_heads, -1, width)
        up, up_bias = linear(f"{block}.mlp.0", inner, width)
        down, down_bias = linear(f"{block}.mlp.2", width, inner)
        layer = {
            "input_layernorm.weight": take(f"{block}.norm1.weight", width) * (1 + scale),
            "input_layernorm.bias": shift,
            "attention.query_key_value.weight": qkv.transpose(0, 1).reshape(-1, width),  # GPT-NeoX groups by head.
            "attention.dense.weight": gate[:, None] * take(f"{block}.attn_out.weight", width, width),
            "post_attention_layernorm.weight": take(f"{block}.norm2.weight", width) * (1 + mlp_scale),
            "post_attention_layernorm.bias": mlp_shift,
            "mlp.dense_h_to_4h.weight": up,
            "mlp.dense_h_to_4h.bias": up_bias,
            "mlp.dense_4h_to_h.weight": mlp_gate[:, None] * down,
            "mlp.dense_4h_to_h.bias": mlp_gate * down_bias,
        }
        body |= {f"layers.{number}.{name}": tensor for name, tensor in layer.items()}

    shift, scale = modulation("output_layer", 2)
    head, bias = linear("output_layer.linear", vocabulary, width)
    head = _absorb_bias(head * take("output_layer.norm_final.weight", width) * (1 + scale), head @ shift + bias)
    body |= {"final_layer_norm.weight": torch.ones(width), "final_layer_norm.bias": torch.ones(width)}
    return {"lm_head.weight": head.float()} | {f"gpt_neox.{name}": tensor.float() for name, tensor in body.items()}


def _absorb_bias(weight: Tensor, bias: Tensor) -> Tensor:
    """Folds a bias into the head's weight, since GPT-NeoX's head has no bias.

    Returns `W` such that `W (x + 1) = weight x + bias` for every layer-normalised `x`. Such an `x` sums to zero, so the
    mean of a row of `W` has no effect on it and is free to carry the bias.
    """
    return weight - weight.mean(1, keepdim=True) + bias[:, None] / weight.shape[1]
