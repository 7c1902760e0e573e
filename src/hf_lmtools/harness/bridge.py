"""The backend that answers through a bridge."""

import json
from collections import defaultdict
from typing import Any, NoReturn

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from transformers import pipeline

from ..models.xbridge.generation_xbridge import DEFAULT_MAX_NEW_TOKENS
from .options import chosen_batch_size, chosen_device


@register_model("xbridge")
class XBridgeLM(LM):
    """A bridge, for tasks that generate.

    Args:
        pretrained: its id or folder.
        dtype: for its backbones.
        options: those of the pipeline, such as `src_lang`, `tgt_lang`, `route` and `task`. A task's
            `generation_kwargs` override them.
    """

    def __init__(
        self,
        pretrained: str,
        dtype: str = "auto",
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._device, self.options = chosen_device(device), {"progress": True, **options}
        batch_size = chosen_batch_size(batch_size) or max_batch_size
        self.pipeline = pipeline("xbridge", model=pretrained, dtype=dtype, device=self.device, batch_size=batch_size)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike, answers = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        for indices in alike.values():
            stops, options = self._settings(requests[indices[0]].args[1])
            replies = self.pipeline([requests[index].args[0] for index in indices], **options)
            for index, reply in zip(indices, replies, strict=True):
                # Stop strings are in the task's language, which the LLM's English does not show.
                answers[index] = postprocess_generated_text(reply["generated_text"], stops, None)
        return answers

    def loglikelihood(self, requests: list[Instance]) -> NoReturn:
        raise NotImplementedError(
            "A bridge has no likelihood of an answer, which would be a sum over all English answers. Choose tasks "
            "whose `output_type` is generate_until."
        )

    loglikelihood_rolling = loglikelihood

    def _settings(self, of_task: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """The stop strings, and the pipeline's options."""
        options = dict(normalize_gen_kwargs(self.options | of_task, DEFAULT_MAX_NEW_TOKENS))
        options["max_new_tokens"] = options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        return options.pop("until"), options
