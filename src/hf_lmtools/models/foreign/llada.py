"""Maps LLaDA (Nie et al., 2025) to Llama."""

from typing import Any

REQUIRED = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "alibi": False,
    "input_emb_norm": False,
    "scale_logits": False,
    "num_experts": None,
}
"""LLaDA's config can describe many architectures, and only these values make it a Llama."""

NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "model.layers": "model.transformer.blocks",
    "lm_head": "model.transformer.ff_out",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def config(fields: dict[str, Any]) -> dict[str, Any]:
    """Translates the checkpoint's config fields to Llama's."""
    shared = ("rope_theta", "rms_norm_eps", "mask_token_id")
    optional = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")
    return {
        "vocab_size": fields["embedding_size"] or fields["vocab_size"],
        "hidden_size": fields["d_model"],
        "intermediate_size": fields["mlp_hidden_size"] or fields["mlp_ratio"] * fields["d_model"],
        "num_hidden_layers": fields["n_layers"],
        "num_attention_heads": fields["n_heads"],
        "num_key_value_heads": 1 if fields.get("multi_query_attention") else fields["n_kv_heads"],
        "max_position_embeddings": fields["max_sequence_length"],
        "tie_word_embeddings": fields["weight_tying"],
        **{name: fields[name] for name in shared},
        **{name: fields.get(name) for name in optional},
    }
