"""Runs greedy search and sampling, and drops each row from the batch when it has ended."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode

from .fallback import works

PROBE_STEPS, PROBE_ROWS, PROBE_TOKENS = 4, 2, 8
EXTRA_ARGUMENTS = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
FREE_GPU_ROWS = 64


class ShrinkingDecoding(ABC):
    """A loop for `generate(custom_generate=...)`, which still prepares all the usual settings for it."""

    lengths: Tensor
    """How many tokens each row generated. It is set when the loop has run."""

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
        """Keeps only these of the rows that were running, in this order. Most stay in their places."""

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
        pads = (each for each in (generation_config.pad_token_id, generation_config.eos_token_id) if each is not None)
        padding = torch.full_like(running, int(torch.as_tensor(next(pads, 0)).flatten()[0]))
        self.lengths, is_unfinished = torch.zeros_like(running), torch.ones_like(running, dtype=torch.bool)
        logits = self.start(model, input_ids, model_inputs)
        while True:
            scores = logits.float()
            if logits_processor:  # They may hold state for each row, so they get the whole batch.
                whole = scores.new_zeros(len(input_ids), scores.shape[-1]).index_copy_(0, running, scores)
                scores = logits_processor(input_ids, whole)[running]
            tokens = scores.softmax(-1).multinomial(1)[:, 0] if generation_config.do_sample else _argmax(scores)
            written = padding.index_copy(0, running, tokens).where(is_unfinished, padding)
            input_ids = torch.cat([input_ids, written[:, None]], dim=1)
            self.lengths += is_unfinished

            is_unfinished &= ~stopping_criteria(input_ids, None)
            if not (unfinished := int(is_unfinished.sum())):
                return input_ids
            if _shrinking_pays(len(running), unfinished, input_ids.device):
                kept = _closing_gaps(is_unfinished[running], unfinished)
                self.shrink(kept)
                running, tokens = running[kept], tokens[kept]
            logits = self.step(model, tokens[:, None], running)


def loop_works(
    model: PreTrainedModel, generate: Callable[..., Any], make_loop: Callable[[], ShrinkingDecoding]
) -> bool:
    """Returns whether a loop gives the stock loop's logits, when `generate` is made to write a few fixed tokens."""

    def logits(**loop: ShrinkingDecoding) -> Tensor:
        seen: list[Tensor] = []

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores.clone())
            return torch.zeros_like(scores).index_fill(1, ids.new_tensor([scores.shape[1] // 2 + len(seen) % 2]), 1)

        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "pad_token_id": 0}
        generate(**loop, **greedy, logits_processor=[force], max_new_tokens=PROBE_STEPS, max_length=None)
        return torch.stack(seen)

    name, variant = f"The fast decoding loop for {type(model).__name__}", (model.device.type, model.dtype)
    return works(name, variant, lambda: logits(custom_generate=make_loop()), logits, model)


def _argmax(scores: Tensor) -> Tensor:
    """Uses NumPy on a CPU, where its vectorised search is several times as fast as torch's."""
    return torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _closing_gaps(stays: Tensor, count: int) -> Tensor:
    """Returns the `count` rows that stay. The last ones fill the gaps, so that few rows of the KV cache move."""
    rows = torch.arange(len(stays), device=stays.device)
    return rows[:count].masked_scatter(~stays[:count], rows[count:][stays[count:]])


def _shrinking_pays(running: int, unfinished: int, device: torch.device) -> bool:
    """On a GPU, a step takes as long for a few rows as for one, and each new shape needs a new CUDA graph."""
    return unfinished < running and (device.type != "cuda" or (running > FREE_GPU_ROWS and unfinished <= running // 2))
