"""Decoding over a cache whose shapes stay the same, so that a GPU can replay a step as a graph."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin

from ...nn.decoding import ShrinkingDecoding
from ...nn.placement import runs_plainly
from ...nn.replay import Replay
from ...nn.steps import SlotLayer, Steps
from .masks import Places, dense_mask
from .positions import check_learned_positions

PLAIN_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


class CausalDecoding(ShrinkingDecoding):
    @classmethod
    def suits(
        cls,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        tokenizer: Any = None,
        **inputs: Any,
    ) -> bool:
        """A streamer, a caller's cache or an adapter, which may prepare inputs or go by row, gets the stock loop."""
        prepare, cache = model.prepare_inputs_for_generation, inputs.get("cache")
        return (
            cls.supports(generation_config, {})
            and input_ids.device == model.device
            and inputs.keys() <= PLAIN_INPUTS
            and not (synced_gpus or model.has_adapter or cache is None or hasattr(cache, "_is_user_defined"))
            and getattr(prepare, "__func__", None) is GenerationMixin.prepare_inputs_for_generation
            # With no end token, the stock loop lets a row write on after another criterion has stopped it.
            and (generation_config.eos_token_id is not None or len(stopping_criteria) == 1)
        )

    def start(self, model: Any, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        cache, mask, positions = (model_inputs[name] for name in ("cache", "attention_mask", "position_ids"))
        logits = model(input_ids, mask, positions, cache, logits_to_keep=1).logits[:, -1]
        document, positions, _ = model.model.locate(input_ids, mask, positions)
        self.longest = int(positions[:, -1].max()) + 1

        def forward(tokens: Tensor, seen: Tensor, position: Tensor) -> Tensor:
            places = Places(tokens, position.add_(1), tokens)  # under a 4D mask, only the position is read
            return model(tokens, seen[:, None, None], cache=cache, places=places).logits[:, -1]

        self.steps = Steps(forward, cache, document == document[:, -1:], model, positions[:, -1:].clone())
        return logits

    def step(self, model: Any, tokens: Tensor, running: Tensor) -> Tensor:
        self.longest += 1
        if model.config.position_embedding_type == "learned":
            check_learned_positions(self.longest, model.config.max_position_embeddings)
        return self.steps(tokens)

    def shrink(self, kept: Tensor) -> None:
        self.steps.shrink(kept)


class BlockReader:
    """Gives a block's states as `ids` now stand. Each column has a slot in the cache, which a reading overwrites."""

    def __init__(self, backbone: Any, ids: Tensor, is_real: Tensor, block_size: int, use_cache: bool) -> None:
        self.backbone, self.ids, self.size = backbone, ids, block_size
        self.places, self.columns = backbone.locate(ids, is_real, None), torch.arange(ids.shape[1], device=ids.device)
        self.cache, self.use_cache, self.finished = DynamicCache(), use_cache, 0
        self.replay = Replay() if ids.is_cuda and runs_plainly(backbone) else None

    def states(self, start: int) -> Tensor:
        stop, first = start + self.size, self.finished
        if not self.cache.layers:
            first, states = 0, self._read(self.columns[:stop], keys=stop)
            self.cache.layers = [SlotLayer(layer, self.columns) for layer in self.cache.layers]
            for layer in self.cache.layers:
                layer.add_room(len(self.columns) - stop)
        elif self.replay is not None and start - self.finished <= self.size:
            # Always two blocks: the one before may have just been finished, and a GPU takes no longer for it.
            first = max(start - self.size, 0)
            states = self.replay(self._read, self.columns[first : first + 2 * self.size])
        else:
            states = self._read(self.columns[first:stop])
        self.finished = start
        return states[:, start - first : stop - first]

    def _read(self, columns: Tensor, keys: int | None = None) -> Tensor:
        for layer in self.cache.layers:
            layer.cursor = columns.to(layer.keys.device)
        places, seen = (Places(*(field[:, part] for field in self.places)) for part in (columns, slice(keys)))
        mask, cache = dense_mask(places, seen, self.backbone.config.block_size), self.cache if self.use_cache else None
        return self.backbone(self.ids[:, columns], mask, cache=cache, use_cache=False, places=places)[0]
