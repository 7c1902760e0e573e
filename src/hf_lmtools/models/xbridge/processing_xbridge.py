"""The processor: all tokenising, for training, the pipeline and the command line."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from ...nn.cross_entropy import IGNORE_INDEX
from ...nn.ragged import pad_ids
from .backbones import HUB_OPTIONS
from .languages import ENGLISH
from .limits import Texts, check_lengths, check_texts, per_text, targets_per_text, token_limit
from .prompts import Prompt, default_prompts
from .vocabularies import TranslatorVocabulary, Vocabulary, vocabulary_for

EXTRA_TOKENIZERS = ("translator_tokenizer", "encoder_tokenizer")
LOADER_FILE = "processing_xbridge.py"


class XBridgeProcessor(ProcessorMixin):
    """Turns texts and languages into a bridge's inputs, and its outputs into texts.

    Args:
        tokenizer: the LLM's tokenizer.
        translator_tokenizer: the translator's.
        encoder_tokenizer: a separate encoder's.
        prompts: the LLM's prompt for each task. `{source}` stands for the mapped text and `{text}` for the text as
            it was typed.
        task: the prompt used by default: `"translate"` after stage 1, `"answer"` after training on task data.
        end_token: the token that ends the LLM's answer.
        use_decoder: whether the bridge has a decoder, and so whose ids `decode` gets.
        limits: the most tokens that the `"encoder"`, the `"llm"` and the `"translator"` take.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        translator_tokenizer: PreTrainedTokenizerBase | None = None,
        encoder_tokenizer: PreTrainedTokenizerBase | None = None,
        prompts: dict[str, str] | None = None,
        task: str = "translate",
        end_token: str | None = None,
        use_decoder: bool = True,
        limits: dict[str, int] | None = None,
    ) -> None:
        reading = translator_tokenizer if encoder_tokenizer is None else encoder_tokenizer
        if reading is None:
            raise ValueError("A bridge needs something to read with. Pass `translator=` or `encoder=`.")
        super().__init__(tokenizer)
        self.translator_tokenizer, self.encoder_tokenizer = translator_tokenizer, encoder_tokenizer
        templates, template_end = default_prompts(tokenizer)
        self.prompts = templates | (prompts or {})
        self.task = task
        self.end_token = end_token or template_end
        self.use_decoder = use_decoder and translator_tokenizer is not None
        tokenizers = {"encoder": reading, "llm": tokenizer, "translator": translator_tokenizer}
        self.limits = {role: token_limit(t) for role, t in tokenizers.items() if t is not None} | (limits or {})
        # Without this entry, AutoProcessor silently returns a bare tokenizer until the package is imported.
        self.auto_map = {"AutoProcessor": f"{Path(LOADER_FILE).stem}.{type(self).__name__}"}

        self.llm_vocabulary = Vocabulary(tokenizer)
        self.encoder_vocabulary = vocabulary_for(reading)
        self._translator_vocabulary = None if translator_tokenizer is None else vocabulary_for(translator_tokenizer)
        for name in self.prompts:
            self._prompt(name)

    @classmethod
    def from_backbones(
        cls,
        translator: str | Path | None = None,
        llm: str | Path | None = None,
        encoder: str | Path | None = None,
        *,
        use_decoder: bool = True,
        use_chat_template: bool = True,
        prompts: dict[str, str] | None = None,
        revisions: dict[str, str | None] | None = None,
        **hub_options: Any,
    ) -> "XBridgeProcessor":
        """Builds the processor for the bridge that has these backbones.

        `use_chat_template=False` gives the paper's prompts, as does an LLM that has no chat template.
        """
        if llm is None:
            raise ValueError("A bridge needs an LLM. Pass `llm=`.")
        tokenizers, limits = {}, {}
        for role, name in {"llm": llm, "translator": translator, "encoder": encoder}.items():
            if name is not None:
                options = {"revision": (revisions or {}).get(role), **hub_options}
                tokenizers[role] = AutoTokenizer.from_pretrained(name, **options)
                limits[role] = token_limit(tokenizers[role], AutoConfig.from_pretrained(name, **options))
        if "translator" in limits:
            limits.setdefault("encoder", limits["translator"])
        templates, end_token = default_prompts(tokenizers["llm"], use_chat_template)
        return cls(
            tokenizers["llm"],
            tokenizers.get("translator"),
            tokenizers.get("encoder"),
            prompts=templates | (prompts or {}),
            end_token=end_token,
            use_decoder=use_decoder,
            limits=limits,
        )

    @property
    def translator_vocabulary(self) -> TranslatorVocabulary:
        if not isinstance(self._translator_vocabulary, TranslatorVocabulary):
            raise ValueError(
                "No translator's languages are at hand. Pass NLLB, M2M100, mBART-50 or T5 as `translator=`."
            )
        return self._translator_vocabulary

    @property
    def end_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(self.end_token)

    @property
    def pad_token_id(self) -> int:
        """What `Seq2SeqTrainer` pads generated ids with."""
        return self.translator_vocabulary.pad_id if self.use_decoder else self.end_id

    def __call__(
        self,
        text: Texts,
        src_lang: Texts | None = None,
        tgt_lang: Texts | None = None,
        *,
        tgt_langs: Sequence[str] | None = None,
        english: Texts | None = None,
        text_target: Texts | None = None,
        task: str | None = None,
        return_tensors: str = "pt",
        padding: bool | str = True,
    ) -> BatchFeature:
        """Returns padded tensors for `forward` and `generate`.

        Args:
            text: the texts to read.
            src_lang: their language, or one for each: a translator's code or an ISO tag.
            tgt_lang: the language to answer in, or one for each text.
            tgt_langs: several languages to answer every text in, from one pass of the LLM.
            english: for training, the English answers.
            text_target: for training, those answers in `tgt_lang`.
            task: the prompt to use in place of the default.
            return_tensors: only `"pt"`.
            padding: accepted for symmetry with tokenizers; the processor always pads.
        """
        if return_tensors != "pt" or padding not in (True, "longest"):
            raise ValueError("The processor returns padded torch tensors only. Drop `return_tensors` and `padding`.")
        texts = check_texts(text, "text", self.limits["encoder"])
        sources = self.encoder_vocabulary.sources(texts, per_text(src_lang, "src_lang", len(texts)))
        check_lengths(map(len, sources), texts, "encoder", self.limits["encoder"])
        prompts = self._prompt(task or self.task).fill(texts, sources)

        batch = {}
        batch["input_ids"], batch["attention_mask"] = pad_ids(sources, self.encoder_vocabulary.pad_id)
        batch["prompt_ids"], batch["prompt_attention_mask"] = pad_ids(prompts, self.llm_vocabulary.pad_id, left=True)
        batch["end_ids"] = torch.full((len(texts),), self.end_id)
        lengths = [len(prompt) + 1 for prompt in prompts]
        if english is not None:
            english = check_texts(english, "english", self.limits["llm"], count=len(texts))
            answers = [[*ids, self.end_id] for ids in self.llm_vocabulary.encode(english)]
            batch["labels"], _ = pad_ids(answers, IGNORE_INDEX)
            lengths = [len(prompt) + len(answer) for prompt, answer in zip(prompts, answers, strict=True)]
        check_lengths(lengths, texts, "llm", self.limits["llm"])
        if tgt_lang is not None or tgt_langs is not None:
            batch |= self.target_languages(targets_per_text(tgt_lang, tgt_langs, len(texts)))
        if text_target is not None:
            if english is None or tgt_lang is None:
                raise ValueError("`text_target` needs its language as `tgt_lang` and its English side as `english`.")
            batch |= self._targets(list(english), text_target)
        return BatchFeature(batch)

    def target_languages(self, languages: Sequence[Sequence[str]]) -> dict[str, torch.Tensor]:
        """The part of a batch that says which languages, equally many for each text, the decoder writes."""
        if not self.use_decoder:
            raise ValueError("This bridge has no decoder and answers in English only. Leave out the target language.")
        markers = self.translator_vocabulary.padded_markers([tag for tags in languages for tag in tags])
        ids, mask = (tensor.unflatten(0, (len(languages), -1)) for tensor in markers)
        return {"tgt_lang_ids": ids, "tgt_lang_mask": mask}

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False, **kwargs: Any) -> list[str]:
        """Decodes what `generate` returns."""
        vocabulary = self.translator_vocabulary if self.use_decoder else self.llm_vocabulary
        return vocabulary.decode(sequences, skip_special_tokens, **kwargs)

    def decode(self, token_ids: Any, **kwargs: Any) -> str | list[str]:
        if torch.as_tensor(token_ids[0]).ndim:
            return self.batch_decode(token_ids, **kwargs)
        return self.batch_decode([token_ids], **kwargs)[0]

    def decode_english(self, sequences: Any) -> list[str]:
        """Decodes the `english_sequences` of `generate`'s output."""
        return [text.strip() for text in self.llm_vocabulary.decode(sequences, skip_special_tokens=True)]

    def _prompt(self, task: str) -> Prompt:
        if task not in self.prompts:
            raise ValueError(f"Unknown task {task!r}. This processor has prompts for {', '.join(self.prompts)}.")
        return Prompt(self.prompts[task], self.llm_vocabulary)

    def _targets(self, english: list[str], text_target: Texts) -> dict[str, torch.Tensor]:
        vocabulary, limit = self.translator_vocabulary, self.limits["translator"]
        texts = check_texts(text_target, "text_target", limit, count=len(english))
        targets = vocabulary.targets(texts)
        check_lengths((len(ids) + 1 for ids in targets), texts, "translator", limit)
        references = vocabulary.sources(english, [ENGLISH] * len(english))
        check_lengths(map(len, references), english, "translator", limit)
        english_ids, english_mask = pad_ids(references, vocabulary.pad_id)
        target_ids, _ = pad_ids(targets, IGNORE_INDEX)
        return {"target_ids": target_ids, "english_ids": english_ids, "english_attention_mask": english_mask}

    # ProcessorMixin has no optional tokenizers, and loads the LLM's in place of one whose folder is missing.
    # So it handles only the LLM's, and the methods below handle the others.

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["tokenizer"]

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoProcessor") -> None:
        """Does nothing, or Transformers would copy this file alone into checkpoints."""

    def to_dict(self) -> dict[str, Any]:
        settings = ("prompts", "task", "end_token", "use_decoder", "limits", "auto_map")
        return {
            "processor_class": type(self).__name__,
            **{name: getattr(self, name) for name in settings},
            **{name: getattr(self, name) is not None for name in EXTRA_TOKENIZERS},
        }

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> list[str]:
        directory = Path(save_directory)
        files = super().save_pretrained(str(directory))
        for name in EXTRA_TOKENIZERS:
            if (tokenizer := getattr(self, name)) is not None:
                tokenizer.save_pretrained(directory / name)
        (directory / LOADER_FILE).write_text("from hf_lmtools import XBridgeProcessor\n")
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", directory.name), **kwargs)
        return files

    @classmethod
    def _resolve_subprocessors(
        cls, pretrained_model_name_or_path: str | Path, processor_dict: dict[str, Any], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        options = {key: kwargs[key] for key in (*HUB_OPTIONS, "revision") if key in kwargs}
        for name in EXTRA_TOKENIZERS:
            folder = os.path.join(kwargs.get("subfolder", ""), name)  # noqa: PTH118 - a path on the Hub, too
            if not processor_dict.get(name):
                processor_dict[name] = None
                continue
            try:
                processor_dict[name] = AutoTokenizer.from_pretrained(
                    pretrained_model_name_or_path, subfolder=folder, **options
                )
            except (OSError, ValueError) as error:
                raise OSError(
                    f"The folder {folder!r} of {pretrained_model_name_or_path} is missing or damaged. Restore it, or "
                    "rebuild the processor with `XBridgeProcessor.from_backbones`."
                ) from error
        return super()._resolve_subprocessors(pretrained_model_name_or_path, processor_dict, **kwargs)
