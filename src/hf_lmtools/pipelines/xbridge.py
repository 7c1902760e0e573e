"""`pipeline("xbridge")`."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Pipeline

from ..models.common.mixins import UPLOAD_OPTIONS, HubReady
from .answering import Answer, answer_texts, prepare
from .requests import Chat, is_chat
from .streaming import stream_answer


class XBridgePipeline(Pipeline):
    """Answers texts through a bridge; one with only stage 1 translates them.

    ```python
    pipeline("xbridge", model=path)(["Ein Hund rennt."], src_lang="de", tgt_lang="fr")
    ```
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.defaults = {"batch_size": kwargs.get("batch_size")}
        super().__init__(*args, **kwargs)
        self._lock = threading.Lock()

    def __call__(self, texts: str | Chat | Iterable[str | Chat], **options: Any) -> list[Answer] | list[list[Answer]]:
        """Returns a dict a text: `generated_text`, `english_text`, `src_lang`, `tgt_lang`, `route`, `truncated`
        and `warnings`.

        Args:
            texts: one text or several. A chat, as a list of messages that ends with the user's, counts as one.
            src_lang: their language, or one for each; by default it is detected.
            tgt_lang: the language to answer in, or one for each; by default that of the text.
            tgt_langs: several languages for every text. Each text then gets a list of dicts.
            system_prompt: for every text, best in English.
            task: `"translate"` or `"answer"`; by default what the bridge was last trained for.
            route: `"mappings"`, `"cascade"`, `"direct"` or one a side, as in `"cascade/mappings"`; by default what
                training chose for each language.
            repair: whether each sentence is checked for its numbers, code and markup, and tried again if it fails.
            glossary: terms that stay as they are or have a fixed translation, as for `translate_document`.
            batch_size: texts, or segments of them, at a time. By default 32, and more where they are short enough.
            decoder_kwargs: generation settings for the translator's decoder.
            options: anything else is a generation setting for the LLM.
        """
        # Pipeline's own batching pads one text at a time in arrival order, so the whole list is one input here.
        items: list[Any] = [texts] if isinstance(texts, str) or is_chat(texts) else list(texts)
        with self._alone():
            return self._forward(items, **self._with_defaults(options))

    def stream(self, text: str | Chat, **options: Any) -> Iterator[Answer]:
        """Yields one text's answer in one language as such dicts, a segment each, whose texts add up to the whole."""
        options = self._with_defaults(options)
        if options.get("tgt_langs") or (options.get("num_beams") or 1) > 1:
            raise ValueError("A stream has one language and cannot take back a word. Drop `tgt_langs` and `num_beams`.")
        answerer, (request,) = prepare(self.model, self.processor, [text], **options)
        return stream_answer(answerer, request, self._alone)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Threads take turns: they would share one device anyway, and a CUDA graph cannot be captured beside one."""
        with self._lock, self.device_placement():
            yield

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | options

    def _forward(self, texts: list[str | Chat], **options: Any) -> list[Answer] | list[list[Answer]]:
        answers = answer_texts(self.model, self.processor, texts, **options)
        return answers if options.get("tgt_langs") else [answer for (answer,) in answers]

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        self.defaults |= options  # Only the constructor calls this.
        return {}, {}, {}

    def preprocess(self, texts: list[str]) -> list[str]:
        return texts

    def postprocess(self, answers: list[Answer]) -> list[Answer]:
        return answers

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Saves the model and its processor. The options are those of the model's `save_pretrained`."""
        # The base class would omit the processor, and write a config that demands `trust_remote_code`.
        upload = {name: kwargs.pop(name) for name in ("repo_id", "token", *UPLOAD_OPTIONS) if name in kwargs}
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(**{"repo_id": Path(save_directory).name} | upload)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads the model and its processor in one commit, with the checks and options of `hf_lmtools.publish`."""
        return HubReady.push_to_hub(self.model, repo_id, processor=self.processor, **options)
