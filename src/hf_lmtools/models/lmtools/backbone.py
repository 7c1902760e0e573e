"""The one backbone under every head and objective."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicCache
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ...nn.adapters import Adaptable
from ...nn.attention import additive_mask, attention_for_any_shape
from ...nn.compiling import Compiling, compiled
from ...nn.hub_ready import HubReady
from ...nn.placement import runs_plainly
from ...nn.recomputing import on_same_kernel
from ...nn.replay import is_capturing
from .canvas import on_the_canvas
from .configuration_lmtools import LMToolsConfig
from .heads import Head
from .layers import Attention, AttentionInputs, LMToolsLayer
from .masks import CLEAN, Places, dense_mask, locate, locate_keys, sparse_mask
from .positions import check_learned_positions, rotary_factors, sinusoidal_positions

FINAL_GAIN = 0.5
MIN_FLEX_HEAD_WIDTH = 16

# Under its old name, a caller's cache would vanish into `**kwargs`.
accepts_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class FinalNorm(nn.LayerNorm):
    """Starts with gains of alternating sign.

    A fresh model's last state is mostly its input's embedding, so with equal gains a tied head would predict the
    input. The signs cancel that, and unlike a tiny gain they leave nothing to grow before the model can be confident.
    """

    def initial_weight(self) -> Tensor:
        return FINAL_GAIN * (1 - 2 * (torch.arange(len(self.weight)) % 2))


class LMToolsPreTrainedModel(HubReady, Adaptable):
    config: LMToolsConfig
    config_class = LMToolsConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["LMToolsLayer"]
    _supports_sdpa = True
    _can_record_outputs = {"hidden_states": LMToolsLayer, "attentions": Attention}

    def train(self, mode: bool = True) -> Self:
        """Trainer calls this at every step while the GPU waits, and looking is quicker than setting."""
        return super().train(mode) if any(part.training != mode for part in self.modules()) else self

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Any = checkpoint, **options: Any
    ) -> None:
        super()._set_gradient_checkpointing(enable, partial(on_same_kernel, gradient_checkpointing_func), **options)

    def _init_weights(self, module: nn.Module) -> None:
        """Tables have rows of length 1: scaled by `sqrt(hidden_size)`, they are as strong as the sinusoids."""
        width = self.config.hidden_size
        if isinstance(module, nn.Embedding | Head):
            init.normal_(module.weight, std=width**-0.5)
        elif isinstance(module, nn.Linear):
            gain = 0.5 / math.sqrt(2 * self.config.num_hidden_layers) if hasattr(module, "writes_residual") else 0.5
            init.normal_(module.weight, std=gain * module.in_features**-0.5)
        elif isinstance(module, FinalNorm):
            init.copy_(module.weight, module.initial_weight())
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
        if isinstance(module, Head) and module.correction_up is not None:
            init.zeros_(module.correction_up)
            init.normal_(module.correction_down, std=width**-0.5)


class LMToolsModel(LMToolsPreTrainedModel):
    """Embeddings, layers and a final norm, with the attention pattern of `config.objective`; causal if it has none."""

    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.", r"^score\."]

    def __init__(self, config: LMToolsConfig) -> None:
        config = config if config.objective else config.for_objective("causal")
        config.check()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.position_embedding_type == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(LMToolsLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = FinalNorm(config.hidden_size, bias=False)
        self.gradient_checkpointing = False
        self.compiling, self.ran_compiled = Compiling(), False
        self.post_init()

    @on_the_canvas
    @accepts_past_key_values
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        places: Places | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Returns the last states, and a cache where the objective can use one.

        Args:
            attention_mask: marks padding, on either side. One of `(batch, 1, queries, keys)` replaces the pattern.
            position_ids: by default they count the real tokens. Where they restart, a document begins that sees
                nothing before it.
            places: what `locate` makes of the last two, if the caller has it already.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either `input_ids` or `inputs_embeds`.")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None and self.config.attention_block_size:
            cache = DynamicCache(config=self.config)
        is_one_document = attention_mask is None and position_ids is None
        places = places or self.locate(embeds, attention_mask, position_ids, cache)

        trains = self.training and cache is None
        self.compiling.add_work(self.training_flops(places.position.numel()) / (1 if trains else 3))
        self.ran_compiled = trains and self.compiling.is_on(embeds.device)
        hidden = self.dropout(self._add_positions(embeds, places.position))
        rotation = None
        if self.config.position_embedding_type == "rotary":
            rotation = rotary_factors(places.position, self.config.head_width, hidden.dtype)
        shared = AttentionInputs(*self._mask(hidden, places, attention_mask, cache, is_one_document), rotation)

        run = compiled(_call_layer) if self.ran_compiled else _call_layer
        caches = [cache] * len(self.layers)
        if self._infers_compiled(hidden, cache):
            # Given its own part of the cache, a layer has no use for its number, and one graph serves all.
            run, caches = compiled(_infer, dynamic=True), caches if cache is None else cache.layers
        with nullcontext() if self.ran_compiled or torch.compiler.is_compiling() else attention_for_any_shape():
            for layer, its_cache in zip(self.layers, caches, strict=True):
                hidden = run(layer, hidden, shared, its_cache)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden).to(hidden.dtype), cache=cache)

    def locate(
        self, tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None = None
    ) -> Places:
        """Where the tokens stand. Refuses a position that the model has not learned."""
        places = locate(tokens, attention_mask, position_ids, _cached_length(cache))
        if self.config.position_embedding_type == "learned":
            check_learned_positions(int(places.position.max()) + 1, self.config.max_position_embeddings)
        return places

    def _infers_compiled(self, hidden: Tensor, cache: Cache | None) -> bool:
        """Not over a cache that grows, which would have to be traced too."""
        is_plain_inference = not (self.training or torch.is_grad_enabled() or is_capturing(hidden))
        if not (is_plain_inference and self.compiling.is_on_for_inference(hidden.device)):
            return False
        is_fixed = cache is None or {getattr(layer, "is_fixed", False) for layer in cache.layers} == {True}
        return is_fixed and runs_plainly(self)

    def training_flops(self, tokens: int) -> float:
        """Of the matrix products in a forward and a backward pass, the head's included and attention's not."""
        config = self.config
        assert config.intermediate_size is not None
        layer = 4 * config.hidden_size + 2 * config.intermediate_size
        return 6.0 * tokens * config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)

    def _add_positions(self, embeds: Tensor, positions: Tensor) -> Tensor:
        """Sums in at least fp32, and rounds once, to the type that the layers compute in."""
        config, device = self.config, embeds.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else embeds.dtype
        scale = math.sqrt(config.hidden_size)
        hidden = embeds.to(torch.promote_types(embeds.dtype, torch.float32)) * scale
        if config.position_embedding_type == "sinusoidal":
            hidden = hidden + sinusoidal_positions(positions, config.hidden_size, hidden.dtype)
        elif config.position_embedding_type == "learned":
            hidden = hidden + self.embed_positions(positions) * scale
        elif config.objective != "causal":
            # Rotations tell only distances, so in a text that is all masks every position would predict the same.
            start = sinusoidal_positions(positions.new_zeros(()), config.hidden_size, hidden.dtype)
            hidden = hidden + start * (positions == 0)[..., None]
        return hidden.to(dtype)

    def _mask(
        self, hidden: Tensor, places: Places, given: Tensor | None, cache: Cache | None, is_one_document: bool
    ) -> tuple[Any, bool]:
        """The cheapest form of the pattern: a mask, and whether its absence means causal."""
        if given is not None and given.ndim == 4:
            return additive_mask(given, hidden.dtype), False
        block_size, length = self.config.attention_block_size, hidden.shape[1]
        slots = length if cache is None else cache.get_mask_sizes(length, 0)[0]
        if slots != length:
            keys = locate_keys(places, given, _cached_length(cache), slots)
            return additive_mask(dense_mask(places, keys, block_size), hidden.dtype), False
        has_flex = self.ran_compiled and hidden.is_cuda and self.config.head_width >= MIN_FLEX_HEAD_WIDTH
        # Looking at the rows waits for the GPU, which costs more than FlexAttention does.
        if block_size in (1, None) and (is_one_document or (not has_flex and _is_one_document(places))):
            return None, block_size == 1
        if has_flex:
            return sparse_mask(places, block_size), False
        return additive_mask(dense_mask(places, places, block_size), hidden.dtype), False


def _call_layer(layer: nn.Module, hidden: Tensor, shared: AttentionInputs, cache: Cache | None) -> Tensor:
    """Compiled, one graph of this serves every layer, so a deep model compiles as fast as a shallow one."""
    return layer(hidden, shared, cache=cache)


def _infer(layer: nn.Module, hidden: Tensor, shared: AttentionInputs, cache: Any) -> Tensor:
    """A function of its own, so that its graphs do not use up those that training may have."""
    return layer(hidden, shared, cache=cache)


def _cached_length(cache: Cache | None) -> Tensor | int:
    return 0 if cache is None else cache.get_seq_length()


def _is_one_document(places: Places) -> bool:
    return bool(((places.document == places.document[:, :1]) & (places.copy == CLEAN)).all())
