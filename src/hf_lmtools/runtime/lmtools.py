"""Runs the small models compiled, with FlexAttention on a GPU, and decodes over a KV cache of fixed shape."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers import GenerationMixin
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..models.common.padding import IGNORE_INDEX
from ..models.lmtools.executor import BlockDecoder, LMToolsExecutor, Rotation
from ..models.lmtools.heads import Head
from ..models.lmtools.layers import AttentionInputs, check_learned_positions
from ..models.lmtools.masks import AttentionPattern, TokenPositions, attends_to, dense_mask
from .attention import attend
from .compiling import Compiling, compiled, fast_layer
from .cross_entropy import chunked_cross_entropy
from .cuda_graphs import Replay, is_capturing
from .decoding import PROBE_ROWS, PROBE_TOKENS, ShrinkingDecoding, loop_works
from .fallback import runs_plainly, works
from .kv_cache import DecodeRunner, SlotLayer
from .onednn import with_blocked_weights

MIN_FLEX_HEAD_WIDTH = 16
ALIGNED_VOCABULARY = 64  # A GPU runs at a fraction of its speed on 50,257 columns.
COMPILED_GPU_LOGITS = 210_000_000  # This many at once take under a GiB, with their gradient and no fp32 copy.


class FastLMToolsExecutor(LMToolsExecutor):
    """Speeds up a small model. It runs the plain code for a caller who compiles or exports the whole model."""

    def __init__(self) -> None:
        self.compiling, self.ran_compiled, self.is_causal = Compiling(), False, False

    def run_layers(self, backbone: Any, hidden: Tensor, pattern: AttentionPattern, rotation: Rotation) -> Tensor:
        if torch.compiler.is_compiling():
            return super().run_layers(backbone, hidden, pattern, rotation)
        cache, trains = pattern.cache, backbone.training and pattern.cache is None
        self.compiling.add_work(trains * backbone.training_flops(hidden.shape[:2].numel()))
        self.ran_compiled, self.is_causal = trains and self.compiling.is_on(hidden.device), pattern.block_size == 1
        compile = self.ran_compiled or self._infers_compiled(backbone, hidden, cache)
        has_flex = self.ran_compiled and hidden.is_cuda and backbone.config.head_width >= MIN_FLEX_HEAD_WIDTH
        # Looking at the rows to see if they need a mask waits for the GPU, which costs more than FlexAttention does.
        needs_mask = pattern.block_size not in (1, None) or not pattern.is_one_document
        is_given = pattern.attention_mask is not None and pattern.attention_mask.ndim == 4
        if has_flex and needs_mask and not is_given and _flex_works(pattern):
            shared = AttentionInputs(sparse_mask(pattern.places, pattern.block_size), False, rotation, attend)
        else:
            shared = AttentionInputs(*pattern.as_mask(hidden.dtype), rotation, attend)
        for index, layer in enumerate(backbone.layers):
            hidden = fast_layer(layer, compile, None if trains else True, index)(hidden, shared, cache=cache)
        return hidden

    def _infers_compiled(self, backbone: Any, hidden: Tensor, cache: Any) -> bool:
        """Inference is compiled only on request, and not over a cache that grows, which would have to be traced too."""
        if not self.compiling.enabled or backbone.training or torch.is_grad_enabled() or is_capturing(hidden):
            return False
        is_fixed = cache is None or {getattr(layer, "is_fixed", False) for layer in cache.layers} == {True}
        return is_fixed and runs_plainly(backbone)

    def summed_loss(self, head: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().summed_loss(head, hidden, targets, weights)
        # Picking out the targets waits for the GPU, which does not pay where nearly every position is one.
        if not (self.ran_compiled and self.is_causal):
            picked = (targets != IGNORE_INDEX).nonzero()[:, 0]
            hidden, targets, weights = hidden.index_select(0, picked), targets[picked], weights[picked]
        chunked = partial(chunked_cross_entropy, weights=weights, compile=self.ran_compiled)

        def loss(head: Head, hidden: Tensor) -> Tensor:
            if not self.ran_compiled:
                return chunked(head.logits, hidden, targets, head.parameters())
            table = F.pad(head.rows().to(hidden.dtype), (0, 0, 0, -head.out_features % ALIGNED_VOCABULARY))
            rows = max(COMPILED_GPU_LOGITS // len(table) // 1024, 1) * 1024 if hidden.is_cuda else None
            return chunked(partial(F.linear, weight=table, bias=head.logit_bias(table)), hidden, targets, [table], rows)

        # An adapter around the head must run itself.
        return head(hidden, loss) if isinstance(head, Head) else chunked(head, hidden, targets, head.parameters())

    def generate(self, model: Any, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        view = model if self.compiling.enabled else with_blocked_weights(model)
        generate, ids = partial(super().generate, view), kwargs.get("input_ids", inputs)
        if ids is not None and not args and CausalDecoding.suits(model, ids, kwargs):
            probe = partial(
                generate, sample := ids[:PROBE_ROWS, -PROBE_TOKENS:], attention_mask=torch.ones_like(sample)
            )
            kwargs |= {"custom_generate": CausalDecoding()} if loop_works(model, probe, CausalDecoding) else {}
        return generate(inputs, *args, **kwargs)

    def block_decoder(self, model: Any, ids: Tensor, is_real: Tensor, block_size: int, use_cache: bool) -> BlockDecoder:
        def probe(decoder_class: type[BlockDecoder]) -> Tensor:
            part = slice(PROBE_ROWS), slice(3 * block_size)
            reader = decoder_class(model, ids[part], is_real[part], block_size, use_cache)
            starts = (start for start in range(0, reader.ids.shape[1], block_size) for _ in range(2))
            return torch.cat([reader.states(start)[is_real[part][:, start : start + block_size]] for start in starts])

        checks, variant = (
            (partial(probe, each) for each in (FastBlockDecoder, BlockDecoder)),
            (ids.device.type, model.dtype),
        )
        decoder_class = (
            FastBlockDecoder
            if works("Block diffusion's fast KV cache", variant, next(checks), next(checks), model)
            else BlockDecoder
        )
        return decoder_class(
            model if self.compiling.enabled else with_blocked_weights(model), ids, is_real, block_size, use_cache
        )


def sparse_mask(places: TokenPositions, block_size: int | None) -> BlockMask:
    """Returns the pattern for FlexAttention, which skips the tiles in which no token sees another."""
    batch, length = places.position.shape
    # `allows` must capture tensors alone: a number that differs between two models breaks its compilation.
    labels = [label.int().contiguous() for label in places.labels(block_size)]

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return attends_to([label[row, query] for label in labels], [label[row, key] for label in labels])

    return compiled(create_block_mask)(allows, batch, None, length, length, device=places.position.device)


def _flex_works(pattern: AttentionPattern) -> bool:
    places, size = pattern.places, pattern.block_size

    def run(make_mask: Any) -> Tensor:
        states = (places.position[:, None, :, None] * torch.arange(MIN_FLEX_HEAD_WIDTH).to(places.position)).sin()
        return attend(states, states, states, make_mask(places, size))

    return works("FlexAttention", None, partial(run, sparse_mask), partial(run, partial(dense_mask, places)))


class CausalDecoding(ShrinkingDecoding):
    @classmethod
    def suits(cls, model: Any, ids: Tensor, kwargs: dict[str, Any]) -> bool:
        """Returns whether this loop can serve a call. A streamer, a given cache or an adapter needs the stock one."""
        config = copy.deepcopy(kwargs.get("generation_config") or model.generation_config)
        config.update(**model.generation_config.to_dict(), defaults_only=True)
        inputs = ("input_ids", "attention_mask", "position_ids", "generation_config")
        others = {
            name: each for name, each in config.update(**kwargs).items() if name not in inputs and each is not None
        }
        return (
            cls.supports(config, others)
            and ids.device == model.device
            and not (config.use_cache is False or model.has_adapter or is_fsdp_managed_module(model))
            and getattr(model.prepare_inputs_for_generation, "__func__", None)
            is GenerationMixin.prepare_inputs_for_generation
            # With no end token, the stock loop lets a row write on after another criterion has stopped it.
            and (config.eos_token_id is not None or not others.get("stopping_criteria"))
        )

    def start(self, model: Any, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        cache, mask, positions = (model_inputs[name] for name in ("cache", "attention_mask", "position_ids"))
        logits = model(input_ids, mask, positions, cache, logits_to_keep=1).logits[:, -1]
        document, positions, _ = model.model.locate(input_ids, mask, positions)
        self.longest = int(positions[:, -1].max()) + 1

        def forward(tokens: Tensor, seen: Tensor, position: Tensor) -> Tensor:
            places = TokenPositions(tokens, position.add_(1), tokens)  # Under a 4D mask, only the position is read.
            return model(tokens, seen[:, None, None], cache=cache, places=places).logits[:, -1]

        self.runner = DecodeRunner(forward, cache, document == document[:, -1:], model, positions[:, -1:].clone())
        return logits

    def step(self, model: Any, tokens: Tensor, running: Tensor) -> Tensor:
        self.longest += 1
        if model.config.position_embedding_type == "learned":
            check_learned_positions(self.longest, model.config.max_position_embeddings)
        return self.runner(tokens)

    def shrink(self, kept: Tensor) -> None:
        self.runner.shrink(kept)


class FastBlockDecoder(BlockDecoder):
    """Gives each position a fixed slot in the KV cache, so that a denoising step can be replayed as a CUDA graph."""

    def __init__(self, model: Any, ids: Tensor, *args: Any) -> None:
        super().__init__(model, ids, *args)
        self.replay = Replay() if ids.is_cuda and runs_plainly(model) else None

    def states(self, start: int) -> Tensor:
        stop, first = start + self.size, self.finished
        if not self.cache.layers:
            first, states = 0, self.read(self.columns[:stop], keys=stop)
            self.cache.layers = [SlotLayer(layer, self.columns) for layer in self.cache.layers]
            for layer in self.cache.layers:
                layer.add_room(len(self.columns) - stop)
        elif self.replay is not None and start - self.finished <= self.size:
            # The graph always reads two blocks, since the one before may have just been finished.
            first = max(start - self.size, 0)
            states = self.replay(self.read, self.columns[first : first + 2 * self.size])
        else:
            states = self.read(self.columns[first:stop])
        self.finished = start
        return states[:, start - first : stop - first]

    def read(self, columns: Tensor, keys: int | None = None) -> Tensor:
        for layer in self.cache.layers:
            layer.cursor = columns.to(layer.keys.device)
        return super().read(columns, keys)
