"""Gives the translator families one interface: NLLB and M2M100, mBART-50, and T5 and MADLAD-400."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from ..common.modules import with_modules
from ..common.padding import IGNORE_INDEX
from .executor import ForwardResult, XBridgeExecutor


@dataclass(frozen=True)
class Family:
    """Describes how a family of translators differs from the others.

    Attributes:
        cross_attention: the name suffixes of the decoder's cross-attention modules and of their layer norms.
        marker_is_forced: whether the target language is forced as the decoder's first token. If not, it is a prefix
            of the encoder's input.
    """

    cross_attention: tuple[str, ...]
    marker_is_forced: bool


_BART = Family(cross_attention=(".encoder_attn", ".encoder_attn_layer_norm"), marker_is_forced=True)
_T5 = Family(cross_attention=(".layer.1",), marker_is_forced=False)
FAMILIES = {"m2m_100": _BART, "mbart": _BART, "t5": _T5}


def family_of(config: PreTrainedConfig) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"A {config.model_type!r} model cannot be the translator, which must be NLLB, M2M100, mBART-50, T5 or "
            "MADLAD-400. To use only its encoder, pass it as `encoder=`."
        )
    return FAMILIES[config.model_type]


def cross_attention_names(translator: PreTrainedModel) -> list[str]:
    endings = family_of(translator.config).cross_attention
    return [name for name, _ in translator.named_modules() if "decoder." in name and name.endswith(endings)]


def copy_cross_attention(translator: PreTrainedModel) -> nn.ModuleList:
    """Returns an fp32 copy to train. It shares the translator's configs, whose attention type sets the mask format."""
    configs = {id(module.config): module.config for module in translator.modules() if hasattr(module, "config")}
    modules = [translator.get_submodule(name) for name in cross_attention_names(translator)]
    return nn.ModuleList(copy.deepcopy(modules, configs)).float()


def with_cross_attention(translator: PreTrainedModel, modules: Iterable[nn.Module]) -> PreTrainedModel:
    """Returns a view of the translator with these cross-attention modules. The translator itself is unchanged."""
    return with_modules(translator, dict(zip(cross_attention_names(translator), modules, strict=True)))


class Translator:
    """Runs a translator whose decoder can attend to a memory that does not come from its own encoder.

    The memory is the sequence of states that the decoder's cross-attention reads. A marker is the token ids that name
    the target language: NLLB's language token, or T5's prefix.
    """

    def __init__(self, model: PreTrainedModel, executor: XBridgeExecutor) -> None:
        self.model, self.executor, self.family = model, executor, family_of(model.config)

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.executor.run_encoder(self.model.get_encoder(), input_ids, attention_mask)

    @torch.no_grad()
    def encoder_memory(
        self, input_ids: Tensor, attention_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor
    ) -> Tensor:
        """Returns the memory that the translator's own encoder makes of a text. T5's depends on the target language."""
        states = self.encode(*self._encoder_inputs(input_ids, attention_mask, marker_ids, marker_mask))
        return states[:, -input_ids.shape[1] :]

    def score(
        self,
        memory: Tensor,
        memory_mask: Tensor,
        marker_ids: Tensor,
        marker_mask: Tensor,
        target_ids: Tensor,
        scores_marker: bool = False,
    ) -> ForwardResult:
        """Returns the summed loss of `target_ids`. The marker is given, so it counts only with `scores_marker`."""
        memory, memory_mask, start_ids = self._condition(memory, memory_mask, marker_ids, marker_mask)
        ids, start = torch.cat([start_ids, target_ids], dim=1), 1 if scores_marker else start_ids.shape[1]
        labels = nn.functional.pad(ids[:, start:], (start - 1, 0), value=IGNORE_INDEX)
        ids = ids.where(ids != IGNORE_INDEX, self.model.config.pad_token_id)[:, :-1]
        scored = self.executor.run_decoder(self.model, ids, memory, memory_mask, labels)
        return scored if scored.logits is None else scored._replace(logits=scored.logits[:, -target_ids.shape[1] :])

    def generate(
        self, memory: Tensor, memory_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor, **settings: Any
    ) -> Tensor:
        """Generates a text for each memory, in the marker's language."""
        lengths = memory_mask.sum(1)
        memory, memory_mask, start_ids = self._condition(memory, memory_mask, marker_ids, marker_mask)
        return self._generate(memory, memory_mask, start_ids, lengths, settings)

    def translate(
        self, input_ids: Tensor, attention_mask: Tensor, tgt_lang_ids: Tensor, tgt_lang_mask: Tensor, **settings: Any
    ) -> Tensor:
        """Translates with the translator's own encoder and decoder."""
        ids, mask = self._encoder_inputs(input_ids, attention_mask, tgt_lang_ids, tgt_lang_mask)
        start_ids = self._start_ids(tgt_lang_ids)
        return self._generate(self.encode(ids, mask), mask, start_ids, attention_mask.sum(1), settings)

    def _generate(
        self, memory: Tensor, mask: Tensor, start_ids: Tensor, source_lengths: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Decodes greedily by default, whatever the checkpoint prefers. M2M100, for example, would use five beams."""
        settings = GenerationConfig(num_beams=1, do_sample=False, use_cache=True)
        arguments = settings.update(**options)
        if settings.max_new_tokens is None and settings.max_length is None:
            limit = RowLimit(source_lengths, getattr(self.model.config, "max_position_embeddings", None))
            settings.max_length = int(limit.lengths.max()) + 1  # mBART would force EOS at the last position.
            arguments["stopping_criteria"] = StoppingCriteriaList([*arguments.get("stopping_criteria", ()), limit])
        elif settings.max_new_tokens is not None:  # Beside the checkpoint's `max_length`, it would cause a warning.
            settings.max_length, settings.max_new_tokens = start_ids.shape[1] + settings.max_new_tokens, None
        return self.executor.generate_with_decoder(self.model, start_ids, memory, mask, settings, **arguments)

    def _encoder_inputs(
        self, ids: Tensor, mask: Tensor, marker_ids: Tensor, marker_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.family.marker_is_forced:
            return ids, mask
        return torch.cat([marker_ids, ids], dim=1), torch.cat([marker_mask, mask], dim=1)

    def _condition(
        self, memory: Tensor, memory_mask: Tensor, marker_ids: Tensor, marker_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Adds the target language to a memory. Returns the memory, its mask and the decoder's first ids."""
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


class RowLimit(StoppingCriteria):
    """Stops a translation that is far longer than its source, and so is stuck in a loop.

    Each row has its own limit, so that its result does not depend on the rest of the batch.
    """

    RATIO, SLACK = 3, 16

    def __init__(self, source_lengths: Tensor, positions: int | None) -> None:
        self.lengths = self.RATIO * source_lengths + self.SLACK
        if positions:
            self.lengths = self.lengths.clamp(max=positions)

    @classmethod
    def max_tokens(cls, text: str) -> int:
        """Estimates the most tokens of a text and its translation together, counting each character as a token."""
        return (1 + cls.RATIO) * len(text) + cls.SLACK

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        beams = len(input_ids) // len(self.lengths)
        return (input_ids.shape[1] >= self.lengths).repeat_interleave(beams)
