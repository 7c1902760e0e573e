"""Defines the Transformer backbone that every head and objective shares."""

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
from .masks import AttentionPattern, TokenPositions, cached_length, locate

FINAL_GAIN = 0.5
# Without this, a KV cache passed as `past_key_values` would be silently dropped into `**kwargs`.
accepts_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def pads_to_canvas(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an MDLM pad a short text with mask tokens up to `canvas_length`, the only length that it was trained on.

    The added positions are cut from the output. Nothing is added if the caller passes positions, a KV cache or a 4D
    mask, as the loss and the sampler do.
    """

    @functools.wraps(forward)
    def padded_forward(
        self: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        has_positions = any(each is not None for each in (*args, *map(kwargs.get, ("position_ids", "cache", "places"))))
        size = self.config.canvas_length if self.config.objective == "block_diffusion" else None
        if not size or input_ids is None or has_positions or (attention_mask is not None and attention_mask.ndim != 2):
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        missing = size - is_real.sum(1, keepdim=True)
        if (most := int(missing.max())) <= 0:
            return forward(self, input_ids, attention_mask, *args, **kwargs)
        is_added = torch.arange(most, device=input_ids.device) < missing
        ids, mask = F.pad(input_ids, (0, most), value=self.config.mask_token_id), torch.cat([is_real, is_added], dim=1)
        wants_tuple = kwargs.pop("return_dict", None) is False
        output = self.crop_states(forward(self, ids, mask, *args, **kwargs, return_dict=True), input_ids.shape[1])
        return output.to_tuple() if wants_tuple else output

    return padded_forward


class FinalNorm(nn.LayerNorm):
    """Is a layer norm whose gains start with alternating signs.

    A new model's last hidden state is mostly its input embedding, so with equal gains a tied head would predict the
    input token. The signs cancel that. Tiny gains would too, but they must grow before the model can be confident.
    """


class LMToolsPreTrainedModel(HubReady, Adaptable):
    """Initialises the weights of the small models, and tells Transformers what they support."""

    config: LMToolsConfig
    config_class = LMToolsConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["LMToolsLayer"]
    _supports_sdpa = True
    _can_record_outputs = {"hidden_states": LMToolsLayer, "attentions": Attention}

    def train(self, mode: bool = True) -> Self:
        """Sets the mode only if it differs, which is quicker. Trainer calls this at every step while the GPU waits."""
        return super().train(mode) if any(part.training != mode for part in self.modules()) else self

    def _init_weights(self, module: nn.Module) -> None:
        """Gives embeddings a norm of about 1, so that times `sqrt(hidden_size)` they are as large as the sinusoids."""
        width = self.config.hidden_size
        if isinstance(module, nn.Embedding | Head):
            init.normal_(module.weight, std=width**-0.5)
        elif isinstance(module, nn.Linear):
            gain = 0.5 / math.sqrt(2 * self.config.num_hidden_layers) if hasattr(module, "writes_residual") else 0.5
            init.normal_(module.weight, std=gain * module.in_features**-0.5)
        elif isinstance(module, FinalNorm):
            init.copy_(module.weight, FINAL_GAIN * (1 - 2 * (torch.arange(width) % 2)))
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
        if isinstance(module, Head) and module.correction_up is not None:
            init.zeros_(module.correction_up)
            init.normal_(module.correction_down, std=width**-0.5)


class LMToolsModel(LMToolsPreTrainedModel):
    """Runs the embeddings, the layers and the final norm of a small model, without a head.

    Args:
        config: the model's configuration. Its `objective` sets the attention pattern, which is causal by default.
    """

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

    @pads_to_canvas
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
        places: TokenPositions | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Computes the hidden states.

        Args:
            input_ids: the token ids, `(batch, seq)`.
            attention_mask: 0 at padding, which may be on either side, and 1 elsewhere. A 4D mask of shape
                `(batch, 1, queries, keys)` replaces the objective's attention pattern.
            position_ids: each token's position. By default they count the tokens that are not padding. Where they
                restart, a new document begins, which cannot attend to the earlier ones.
            cache: the KV cache of the earlier tokens.
            inputs_embeds: embeddings `(batch, seq, hidden)` in place of `input_ids`.
            use_cache: whether to start a KV cache. Only causal models and diffusion models with blocks can use one.
            places: the result of `locate` for this mask and these positions, if the caller already has it.
            kwargs: Transformers' usual options, such as `output_hidden_states`.

        Returns:
            The last hidden states `(batch, seq, hidden)`, and any KV cache.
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
    ) -> TokenPositions:
        """Returns each token's document and position. Refuses a position beyond the learned position embeddings."""
        places = locate(tokens, attention_mask, position_ids, cached_length(cache))
        if self.config.position_embedding_type == "learned" and not torch.compiler.is_compiling():
            check_learned_positions(int(places.position.max()) + 1, self.config.max_position_embeddings)
        return places

    @staticmethod
    def crop_states(output: Any, length: int) -> BaseModelOutputWithPast:
        """Cuts an output's hidden states to their first `length` positions, in place."""
        output.last_hidden_state = output.last_hidden_state[:, :length]
        if output.hidden_states:
            output.hidden_states = tuple(each if each is None else each[:, :length] for each in output.hidden_states)
        return output

    @property
    def compiling(self) -> Any:
        """Returns the runtime's compile settings. Set their `enabled` to `True` or `False` to overrule the default."""
        return self.executor.compiling  # type: ignore[attr-defined]

    def training_flops(self, tokens: int) -> float:
        """Estimates the FLOPs of a forward and a backward pass: those of the linear layers and the head only."""
        config = self.config
        assert config.intermediate_size is not None
        layer = 4 * config.hidden_size + 2 * config.intermediate_size
        return 6.0 * tokens * config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)

    def _add_positions(self, embeds: Tensor, positions: Tensor) -> Tensor:
        """Scales the embeddings and adds the positions in at least fp32, and then rounds once to the layers' dtype."""
        config, device = self.config, embeds.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else embeds.dtype
        scale = math.sqrt(config.hidden_size)
        hidden = embeds.to(torch.promote_types(embeds.dtype, torch.float32)) * scale
        if config.position_embedding_type == "sinusoidal":
            hidden = hidden + sinusoidal_positions(positions, config.hidden_size, hidden.dtype)
        elif config.position_embedding_type == "learned":
            hidden = hidden + self.embed_positions(positions) * scale
        elif config.objective != "causal":
            # Rotary positions are relative, so in a fully masked text every position would get the same logits.
            start = sinusoidal_positions(positions.new_zeros(()), config.hidden_size, hidden.dtype)
            hidden = hidden + start * (positions == 0)[..., None]
        return hidden.to(dtype)
