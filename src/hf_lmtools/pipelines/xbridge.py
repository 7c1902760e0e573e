"""Defines the class behind `pipeline("xbridge")`."""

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
    """Translates or answers texts and chats with a bridge, in any of its translator's languages.

    Create one with `pipeline("xbridge", model=path)` after importing `hf_lmtools`. Unlike `model.generate`, it detects
    languages, chooses a route for each, keeps a document's markup and checks every sentence. By default, a bridge that
    has had only stage 1 translates, and one that was trained on a task answers.

    Args:
        args: the model and other positional arguments, as for Transformers' `Pipeline`.
        kwargs: `processor`, `device` and the like, as for `Pipeline`. Any option of `__call__` that is given here
            becomes the default for every call.

    Example:
        ```python
        from transformers import pipeline

        from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor

        backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        model = XBridgeForConditionalGeneration.from_backbones(**backbones)
        bridge = pipeline("xbridge", model=model, processor=XBridgeProcessor.from_backbones(**backbones))

        (answer,) = bridge("Ein Hund rennt.", src_lang="de", tgt_lang="fr")
        print(answer["generated_text"], answer["route"])  # An untrained bridge takes the cascade.

        chat = [{"role": "user", "content": "Warum ist der Himmel blau?"}]
        for piece in bridge.stream(chat, max_new_tokens=20):
            print(piece["generated_text"], end="")
        ```
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.defaults = {"batch_size": kwargs.get("batch_size")}
        super().__init__(*args, **kwargs)
        self._lock = threading.Lock()

    def __call__(self, texts: str | Chat | Iterable[str | Chat], **options: Any) -> list[Answer] | list[list[Answer]]:
        """Translates or answers one or more texts.

        Args:
            texts: one text or several. A chat, which is a list of messages ending with the user's, counts as one text.
            src_lang: the language of the texts, or a list with one per text. By default it is detected.
            tgt_lang: the language to answer in, or a list with one per text. The default is the text's own language, or
                English for a bridge without a decoder.
            tgt_langs: several languages to answer every text in.
            system_prompt: a system prompt for every text, preferably in English.
            task: `"translate"` or `"answer"`. The default is the task that the bridge was last trained for.
            route: `"mappings"`, `"cascade"` or `"direct"`, or an input and an output route such as
                `"cascade/mappings"`. The default is the route that training chose for each language.
            repair: whether to check each sentence's numbers, code and markup, and to retry the sentences that fail.
            glossary: terms to keep or to translate in a fixed way, as for `translate_document`.
            batch_size: the number of texts or segments per batch. The default starts at 32 for the LLM and 64 for the
                translator, and doubles while the estimated memory fits a budget.
            progress: whether to show a progress bar.
            decoder_kwargs: generation settings for the translator's decoder.
            options: any other option is a generation setting for the LLM, such as `max_new_tokens`.

        Returns:
            A list with one dict per text or, with `tgt_langs`, one list of dicts per text. Each dict has the keys
            `generated_text`, `english_text`, `src_lang`, `tgt_lang`, `route`, `truncated` and `warnings`.

        Raises:
            ValueError: if a text, chat, language or route is invalid, or a request is too long for the LLM.
        """
        # The base class batches texts in arrival order, so it is bypassed to batch them by length.
        items: list[Any] = [texts] if isinstance(texts, str) or is_chat(texts) else list(texts)
        with self._exclusive():
            return self._forward(items, **self.defaults | options)

    def stream(self, text: str | Chat, **options: Any) -> Iterator[Answer]:
        """Translates or answers one text, and yields each segment as soon as it is ready.

        Args:
            text: one text or one chat.
            options: as for `__call__`, except for `tgt_langs` and `num_beams`.

        Returns:
            An iterator of dicts with the same keys as those of `__call__`. Their texts concatenate to the whole answer.
            Closing the iterator stops generation.

        Raises:
            ValueError: if several target languages or beam search are requested.
        """
        options = self.defaults | options
        if options.get("tgt_langs") or (options.get("num_beams") or 1) > 1:
            raise ValueError("Streaming supports one language and no beam search. Drop `tgt_langs` and `num_beams`.")
        answerer, (request,) = prepare(self.model, self.processor, [text], **options)
        return stream_answer(answerer, request, self._exclusive)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lets one thread run at a time. They share a device, and other work on it would break CUDA graph capture."""
        with self._lock, self.device_placement():
            yield

    def _forward(self, texts: list[str | Chat], **options: Any) -> list[Answer] | list[list[Answer]]:
        answers = answer_texts(self.model, self.processor, texts, **options)
        return answers if options.get("tgt_langs") else [answer for (answer,) in answers]

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        self.defaults |= options  # Only the constructor calls this.
        return {}, {}, {}

    def preprocess(self, texts: list[str]) -> list[str]:
        """Returns its input. `Pipeline` requires this method, but `_forward` does all the work."""
        return texts

    def postprocess(self, answers: list[Answer]) -> list[Answer]:
        """Returns its input, as `preprocess` does."""
        return answers

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Saves the model and its processor, so that `pipeline("xbridge", model=save_directory)` loads them.

        Args:
            save_directory: the folder to write.
            push_to_hub: whether to upload them too, to `repo_id` or else to a repository named after the folder.
            kwargs: options of the model's `save_pretrained`, and upload options such as `repo_id` and `token`.
        """
        # The base class would omit the processor, and write a config that demands `trust_remote_code`.
        upload = {name: kwargs.pop(name) for name in ("repo_id", "token", *UPLOAD_OPTIONS) if name in kwargs}
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(**{"repo_id": Path(save_directory).name} | upload)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads the model and its processor to the Hub in one commit.

        Args:
            repo_id: the repository to upload to.
            options: those of `hf_lmtools.publish`, whose checks also apply.

        Returns:
            The same as the model's `push_to_hub`.
        """
        return HubReady.push_to_hub(self.model, repo_id, processor=self.processor, **options)
