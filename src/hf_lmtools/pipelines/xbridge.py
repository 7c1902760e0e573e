"""`pipeline("xbridge")`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from transformers import Pipeline

from ..models.xbridge.languages import ENGLISH
from ..models.xbridge.limits import Texts, per_text, targets_per_text
from .answering import DEFAULT_BATCH_SIZE, Answer, answer_texts


class XBridgePipeline(Pipeline):
    """Answers texts through a bridge; one with only stage 1 translates them.

    ```python
    pipeline("xbridge", model=path)(["Ein Hund rennt."], src_lang="de", tgt_lang="fr")
    ```
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _pipeline_calls_generate = False

    def __call__(self, texts: str | Iterable[str], **options: Any) -> list[Answer] | list[list[Answer]]:
        """Returns a dict a text, with `generated_text`, `english_text`, `tgt_lang` and `truncated`.

        Args:
            texts: one text or several.
            src_lang: their language, or one for each.
            tgt_lang: the language to answer in, or one for each; by default that of the text.
            tgt_langs: several languages for every text. Each text then gets a list of dicts.
            batch_size: texts at a time.
            options: anything else goes to `model.generate`.
        """
        # Pipeline's own batching pads one text at a time in arrival order, so the whole list is one input here.
        texts = [texts] if isinstance(texts, str) else list(texts)
        options = {"batch_size": self._batch_size or DEFAULT_BATCH_SIZE, **self._forward_params, **options}
        with self.device_placement():
            return self._forward(texts, **options) if texts else []

    def _forward(
        self,
        texts: list[str],
        src_lang: Texts | None = None,
        tgt_lang: Texts | None = None,
        tgt_langs: Sequence[str] | None = None,
        **settings: Any,
    ) -> list[Answer] | list[list[Answer]]:
        sources = per_text(src_lang, "src_lang", len(texts))
        if tgt_lang is None and tgt_langs is None:
            tgt_lang = sources if self.processor.use_decoder else ENGLISH
        targets = targets_per_text(tgt_lang, tgt_langs, len(texts))
        answers = answer_texts(self.model, self.processor, texts, sources, targets, **settings)
        return answers if tgt_langs else [answer for (answer,) in answers]

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, options, {}

    def preprocess(self, texts: list[str]) -> list[str]:
        return texts

    def postprocess(self, answers: list[Answer]) -> list[Answer]:
        return answers

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """The base class would omit the processor, and write a config that demands `trust_remote_code`."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
