"""Greedy search and sampling in which a row that has ended leaves the batch."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode

EXTRA_ARGUMENTS = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}


class ShrinkingDecoding(ABC):
    """A loop for `generate(custom_generate=...)`, which still prepares all the usual settings for it."""

    @staticmethod
    def supports(settings: GenerationConfig, other_arguments: dict[str, Any]) -> bool:
        return (
            settings.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
            and not (settings.cache_implementation or settings.prefill_chunk_size or settings.guidance_scale)
            and not settings.return_dict_in_generate
            and other_arguments.keys() <= EXTRA_ARGUMENTS
        )

    @abstractmethod
    def start(self, model: PreTrainedModel, input_ids: Tensor, model_inputs: dict[str, Any]) -> Tensor:
        """Returns every row's logits for its first new token."""

    @abstractmethod
    def step(self, model: PreTrainedModel, tokens: Tensor, running: Tensor) -> Tensor:
        """Reads a token for each row that is `running`, and returns their next logits."""

    @abstractmethod
    def shrink(self, kept: Tensor) -> None:
        """Keeps only these of the rows that were running."""

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_inputs: Any,
    ) -> Tensor:
        running = torch.arange(len(input_ids), device=input_ids.device)
        padding = torch.full_like(running, generation_config.pad_token_id or 0)
        logits = self.start(model, input_ids, model_inputs)
        while True:
            odds = logits.float()
            if logits_processor:  # they may hold something for each row, so they get the whole batch
                whole = odds.new_zeros(len(input_ids), odds.shape[-1]).index_put_((running,), odds)
                odds = logits_processor(input_ids, whole)[running]
            tokens = odds.softmax(-1).multinomial(1)[:, 0] if generation_config.do_sample else odds.argmax(-1)
            input_ids = torch.cat([input_ids, padding.index_put((running,), tokens)[:, None]], dim=1)

            kept = (~stopping_criteria(input_ids, None)[running]).nonzero()[:, 0]
            if not len(kept):
                return input_ids
            if len(kept) < len(running):
                self.shrink(kept)
                running, tokens = running[kept], tokens[kept]
            logits = self.step(model, tokens[:, None], running)
