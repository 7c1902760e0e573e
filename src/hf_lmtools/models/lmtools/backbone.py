"""The one backbone under every head and objective."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, DynamicCache
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ..common.mixins import Adaptable, HubReady
from .configuration_lmtools import LMToolsConfig
from .executor import LMToolsExecutor
from .heads import Head
from .layers import Attention, LMToolsLayer, check_learned_positions, rotary_factors, sinusoidal_positions
from .masks import AttentionPattern, Places, cached_length, locate


def on_the_canvas(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backbone read a shorter text as the start of a canvas whose rest is still masked.

    A caller that says where its tokens stand, as the loss and the sampler do, gets exactly what it passes.
    """

    @functools.wraps(forward)
    def fill(
        self: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        is_placed = any(each is not None for each in (*args, *map(kwargs.get, ("position_ids", "cache", "places"))))
        size = self.config.canvas_length if self.config.objective == "block_diffusion" else None
        if not size or input_ids is None or is_placed or (attention_mask is not None and attention_mask.ndim != 2):
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_real, length = torch.ones_like(input_ids) if attention_mask is None else attention_mask, input_ids.shape[1]
        missing = size - is_real.sum(1, keepdim=True)
        if (most := int(missing.max())) <= 0:
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_added = torch.arange(most, device=input_ids.device) < missing
        ids, mask = F.pad(input_ids, (0, most), value=self.config.mask_token_id), torch.cat([is_real, is_added], dim=1)
        wants_tuple = kwargs.pop("return_dict", None) is False
        output = forward(self, ids, mask, *args, **kwargs, return_dict=True)
        output.last_hidden_state = output.last_hidden_state[:, :length]
        if output.hidden_states:
            output.hidden_states = tuple(each if each is None else each[:, :length] for each in output.hidden_states)
        return output.to_tuple() if wants_tuple else output

    return fill


FINAL_GAIN = 0.5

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

    make_executor: Callable[[], LMToolsExecutor] = LMToolsExecutor
    """Importing the package replaces this with the fast executor of `hf_lmtools.runtime`."""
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
        self.executor = type(self).make_executor()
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

        hidden = self.dropout(self._add_positions(embeds, places.position))
        rotation = None
        if self.config.position_embedding_type == "rotary":
            rotation = rotary_factors(places.position, self.config.head_width, hidden.dtype)
        pattern = AttentionPattern(places, self.config.attention_block_size, attention_mask, cache, is_one_document)
        hidden = self.executor.run_layers(self, hidden, pattern, rotation)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden).to(hidden.dtype), cache=cache)

    def locate(
        self, tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None = None
    ) -> Places:
        """Where the tokens stand. Refuses a position that the model has not learned."""
        places = locate(tokens, attention_mask, position_ids, cached_length(cache))
        if self.config.position_embedding_type == "learned" and not torch.compiler.is_compiling():
            check_learned_positions(int(places.position.max()) + 1, self.config.max_position_embeddings)
        return places

    @property
    def compiling(self) -> Any:
        """Set its `enabled` to overrule when the package's runtime compiles the layers."""
        return self.executor.compiling  # type: ignore[attr-defined]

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
