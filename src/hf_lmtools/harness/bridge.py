"""Implements the harness backend that generates with a bridge."""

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
    """Runs a bridge on the harness's generation tasks.

    Args:
        pretrained: the bridge's id or folder.
        dtype: the dtype of its backbones.
        device: where to run it. The default is the accelerator, if there is one.
        batch_size: the pipeline's batch size, or `"auto"`.
        max_batch_size: the batch size to use if `batch_size` is `"auto"` or unset.
        options: the pipeline's options, such as `src_lang`, `tgt_lang`, `route` and `task`. A task's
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
        groups, answers = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        for indices in groups.values():
            stops, options = self._settings(requests[indices[0]].args[1])
            replies = self.pipeline([requests[index].args[0] for index in indices], **options)
            for index, reply in zip(indices, replies, strict=True):
                # Stop strings are in the task's language, so they apply to the final text and not to the English.
                answers[index] = postprocess_generated_text(reply["generated_text"], stops, None)
        return answers

    def loglikelihood(self, requests: list[Instance]) -> NoReturn:
        raise NotImplementedError(
            "A bridge gives no likelihood for an answer, since that would be a sum over all English answers. Choose "
            "tasks whose `output_type` is generate_until."
        )

    loglikelihood_rolling = loglikelihood

    def _settings(self, task_options: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """Splits a task's `generation_kwargs` into its stop strings and the pipeline's options."""
        options = dict(normalize_gen_kwargs(self.options | task_options, DEFAULT_MAX_NEW_TOKENS))
        options["max_new_tokens"] = options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        return options.pop("until"), options
