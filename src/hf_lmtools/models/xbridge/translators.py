"""One interface over the translator families: NLLB and M2M100, mBART-50, T5 and MADLAD-400."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput

from ...nn.attention import attention_for_any_shape
from ...nn.blocked_weights import with_blocked_weights
from ...nn.cross_entropy import IGNORE_INDEX, chunked_cross_entropy
from ...nn.stack_room import with_stack_room
from ...nn.views import with_modules
from .attention import PACKED_ATTENTION
from .decoding import StackDecoding, TranslatorDecoding
from .stacks import decode_packed, encode_packed


@dataclass(frozen=True)
class Family:
    cross_attention: tuple[str, ...]
    """Endings of the names of the decoder's cross-attention modules and their layer norms."""
    marker_is_forced: bool
    """Whether the target language is the decoder's first token. If not, it goes into the decoder's memory."""
    has_plain_stacks: bool
    """Whether positions are added before the layers, which then work on packed rows and in a CUDA graph."""


_BART = Family(
    cross_attention=(".encoder_attn", ".encoder_attn_layer_norm"), marker_is_forced=True, has_plain_stacks=True
)
_T5 = Family(cross_attention=(".layer.1",), marker_is_forced=False, has_plain_stacks=False)
FAMILIES = {"m2m_100": _BART, "mbart": _BART, "t5": _T5}


def family_of(config: PreTrainedConfig) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"A {config.model_type!r} model cannot be the translator, which must be NLLB, M2M100, mBART-50, T5 or "
            "MADLAD-400. To read with it, pass it as `encoder=`."
        )
    return FAMILIES[config.model_type]


class Translator:
    """A translator's decoder, reading a memory that need not come from its own encoder."""

    def __init__(self, model: PreTrainedModel, compile: bool = False) -> None:
        self.model, self.compile = model, compile
        self.family = family_of(model.config)

    def enable_packing(self) -> None:
        """Unpacked input works as before."""
        if self.family.has_plain_stacks and self.model.config._attn_implementation == "sdpa":
            self.model.set_attn_implementation(PACKED_ATTENTION)

    @property
    def packs(self) -> bool:
        """In training mode, the model drops layers at random in a loop that packing replaces."""
        return self.model.config._attn_implementation == PACKED_ATTENTION and not self.model.training

    def cross_attention_names(self) -> list[str]:
        names = (name for name, _ in self.model.named_modules())
        return [name for name in names if "decoder." in name and name.endswith(self.family.cross_attention)]

    def copy_cross_attention(self) -> nn.ModuleList:
        """An fp32 copy for the bridge to train. It shares the configs, which say what kind of mask it gets."""
        configs = {id(module.config): module.config for module in self.model.modules() if hasattr(module, "config")}
        modules = [self.model.get_submodule(name) for name in self.cross_attention_names()]
        return nn.ModuleList(copy.deepcopy(modules, configs)).float()

    def with_cross_attention(self, modules: Iterable[nn.Module]) -> "Translator":
        """A view that shares every other module with this translator, which stays as it is."""
        replacements = dict(zip(self.cross_attention_names(), modules, strict=True))
        return Translator(with_modules(self.model, replacements), self.compile)

    @attention_for_any_shape()
    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        if self.packs:
            return encode_packed(self.model.get_encoder(), input_ids, attention_mask, self.compile)
        return self.model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    @torch.no_grad()
    def own_memory(self, input_ids: Tensor, attention_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor) -> Tensor:
        """The states of a text that the decoder reads in plain translation. T5's depend on the target language."""
        states = self.encode(*self._encoder_inputs(input_ids, attention_mask, marker_ids, marker_mask))
        return states[:, -input_ids.shape[1] :]

    def cross_entropy(
        self,
        memory: Tensor,
        memory_mask: Tensor,
        marker_ids: Tensor,
        marker_mask: Tensor,
        target_ids: Tensor,
        scores_marker: bool = False,
    ) -> Tensor:
        """The summed loss of `target_ids`. The language is given, so by default it is not scored."""
        memory, memory_mask, start_ids = self._condition(memory, memory_mask, marker_ids, marker_mask)
        if scores_marker:
            start_ids, target_ids = start_ids[:, :1], torch.cat([start_ids[:, 1:], target_ids], dim=1)
        labelled = target_ids != IGNORE_INDEX
        shifted = torch.cat([start_ids, target_ids.where(labelled, self.model.config.pad_token_id)[:, :-1]], dim=1)
        decoder, unscored = self.model.get_decoder(), start_ids.shape[1] - 1
        if self.packs:
            is_read = nn.functional.pad(labelled.flip(1).cumsum(1).flip(1) > 0, (unscored, 0), value=True)
            hidden = decode_packed(decoder, shifted, is_read, memory, memory_mask.bool(), self.compile)
        else:
            memory_inputs = {"encoder_hidden_states": memory, "encoder_attention_mask": memory_mask}
            hidden = decoder(input_ids=shifted, **memory_inputs, use_cache=False).last_hidden_state
        hidden, weights = hidden[:, unscored:][labelled], self.model.lm_head.parameters()
        return chunked_cross_entropy(self._logits, hidden, target_ids[labelled], weights, compile=self.compile)

    def write(
        self, memory: Tensor, memory_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor, **settings: Any
    ) -> Tensor:
        """Generates a text for each memory, in the marker's language."""
        lengths = memory_mask.sum(1)
        memory, memory_mask, start_ids = self._condition(memory, memory_mask, marker_ids, marker_mask)
        return self._generate(memory, memory_mask, start_ids, lengths, settings)

    def translate(
        self, input_ids: Tensor, attention_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor, **settings: Any
    ) -> Tensor:
        """Plain translation, as the translator's makers meant it."""
        ids, mask = self._encoder_inputs(input_ids, attention_mask, marker_ids, marker_mask)
        return self._generate(
            self.encode(ids, mask), mask, self._start_ids(marker_ids), attention_mask.sum(1), settings
        )

    @with_stack_room
    @attention_for_any_shape()
    def _generate(
        self, memory: Tensor, mask: Tensor, start_ids: Tensor, source_lengths: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Greedy unless told otherwise, whatever the checkpoint prefers: M2M100 would use five beams."""
        settings = GenerationConfig(num_beams=1, do_sample=False, use_cache=True)
        arguments = settings.update(**options)
        if settings.max_new_tokens is None and settings.max_length is None:
            limit = RowLimit(source_lengths, getattr(self.model.config, "max_position_embeddings", None))
            settings.max_length = int(limit.lengths.max()) + 1  # never reached, so mBART forces no end token there
            arguments["stopping_criteria"] = StoppingCriteriaList([*arguments.get("stopping_criteria", ()), limit])
        elif settings.max_new_tokens is not None:  # as a length, or the checkpoint's own `max_length` draws a warning
            settings.max_length, settings.max_new_tokens = start_ids.shape[1] + settings.max_new_tokens, None
        if TranslatorDecoding.supports(settings, arguments):
            arguments["custom_generate"] = StackDecoding() if self.family.has_plain_stacks else TranslatorDecoding()
        return with_blocked_weights(self.model).generate(
            encoder_outputs=BaseModelOutput(last_hidden_state=memory),
            attention_mask=mask,
            decoder_input_ids=start_ids,
            generation_config=settings,
            **arguments,
        )

    def _encoder_inputs(
        self, ids: Tensor, mask: Tensor, marker_ids: Tensor, marker_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.family.marker_is_forced:
            return ids, mask
        return torch.cat([marker_ids, ids], dim=1), torch.cat([marker_mask, mask], dim=1)

    def _condition(
        self, memory: Tensor, memory_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self.family.marker_is_forced:
            memory = torch.cat([self.encode(marker_ids, marker_mask).to(memory.dtype), memory], dim=1)
            memory_mask = torch.cat([marker_mask.bool(), memory_mask], dim=1)
        return memory, memory_mask, self._start_ids(marker_ids)

    def _start_ids(self, marker_ids: Tensor) -> Tensor:
        config = self.model.config
        if self.family.marker_is_forced:
            return nn.functional.pad(marker_ids, (1, 0), value=config.eos_token_id)
        start = getattr(config, "decoder_start_token_id", None)
        return torch.full_like(marker_ids[:, :1], config.pad_token_id if start is None else start)

    def _logits(self, hidden: Tensor) -> Tensor:
        if getattr(self.model.config, "scale_decoder_outputs", False):  # T5 with a tied head
            hidden = hidden * self.model.config.d_model**-0.5
        logits = self.model.lm_head(hidden)
        return logits + self.model.final_logits_bias if hasattr(self.model, "final_logits_bias") else logits


class RowLimit(StoppingCriteria):
    """Stops a translation that has run far past its source's length, and so is stuck in a loop.

    Each row has its own limit, so that its result does not depend on its batch.
    """

    RATIO, SLACK = 3, 16

    def __init__(self, source_lengths: Tensor, positions: int | None) -> None:
        self.lengths = self.RATIO * source_lengths + self.SLACK
        if positions:
            self.lengths = self.lengths.clamp(max=positions)

    @classmethod
    def most_tokens(cls, text: str) -> int:
        """Of the text and its translation together, if each character is a token."""
        return (1 + cls.RATIO) * len(text) + cls.SLACK

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        beams = len(input_ids) // len(self.lengths)
        return (input_ids.shape[1] >= self.lengths).repeat_interleave(beams)
