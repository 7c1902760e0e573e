"""Defines the processor, which does all of a bridge's tokenising: for training, the pipeline and the command line."""

import html
import posixpath
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.hub import resolve_revision

from ...text.languages import ENGLISH, as_tag, language_name
from ...text.layout import Layout, pair_segments
from ...text.sentences import normalise
from ..common.loading import check_revisions, hub_options, load_config, load_tokenizer
from ..common.mixins import FORMAT_VERSION, HUB_OPTIONS, HubReady, check_format, export_classes
from ..common.padding import IGNORE_INDEX, pad_ids, pad_numbered
from .executor import TokenType
from .prompts import FROM, INTO, SOURCE, TEXT, Context, PromptWriter, default_templates, skip_reasoning
from .vocabularies import (
    EXCERPT_CHARACTERS,
    Texts,
    TranslatorVocabulary,
    Vocabulary,
    check_lengths,
    check_texts,
    per_text,
    targets_per_text,
    token_limit,
    token_range,
    vocabulary_for,
)

MAX_SEGMENT_TOKENS = 200  # The longest sentences that NLLB was trained on have about this many.
MAX_SOURCE_RATIO = 2  # A source of over this many times the LLM's token limit will not fit in English either.
EXTRA_TOKENIZERS = ("translator_tokenizer", "encoder_tokenizer")
Chats = Sequence[Sequence[dict[str, str]] | None]


class XBridgeProcessor(HubReady, ProcessorMixin):
    """Turns texts and languages into a bridge's inputs, and its outputs into texts.

    Create one with `from_backbones` or `from_pretrained`.

    Args:
        tokenizer: the LLM's tokenizer.
        translator_tokenizer: the translator's tokenizer.
        encoder_tokenizer: the tokenizer of a separate encoder, if the bridge has one.
        prompts: the LLM's prompt template for each task. `{source}` stands for the mapped text, `{text}` for the text
            as it was typed, `{system}` for a system prompt and `{history}` for earlier turns.
        task: the default task: `"translate"` after stage 1, and `"answer"` after training on task data.
        end_token: the token that ends the LLM's answer.
        use_decoder: whether the bridge has a decoder. If so, `decode` expects the translator's ids, and otherwise the
            LLM's.
        limits: the most tokens that the `"encoder"`, the `"llm"` and the `"translator"` each take.
        bare_prompts: the templates for the routes without mapped text. They have no `{source}`, and may use
            `{source_language}` and `{target_language}`.
        turn: the template of one earlier turn, with `{user}` and `{assistant}`, up to where the next request starts.
        instruction: a description of the bridge's task, such as summarising. It starts the system prompt on every
            route, for every task but `"translate"`.
        split_sentences: whether the encoder and the decoder work sentence by sentence. The paper uses whole texts.
        language_profiles: the letter statistics of each language's training text, which help to detect that language.

    Example:
        ```python
        from hf_lmtools import XBridgeProcessor

        processor = XBridgeProcessor.from_backbones(
            translator="facebook/nllb-200-distilled-600M", llm="HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        inputs = processor(["Ein Hund rennt."], src_lang="de", tgt_lang="fr")  # These are for `generate`.
        batch = processor(["Ein Hund."], "de", "fr", english=["A dog."], text_target=["Un chien."])  # This is to train.
        print(processor.batch_decode(batch["target_ids"], skip_special_tokens=True))  # ['Un chien.']
        ```
    """

    saved_settings = (
        *("prompts", "bare_prompts", "turn", "task", "instruction", "end_token"),
        *("use_decoder", "limits", "split_sentences", "language_profiles"),
    )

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
        bare_prompts: dict[str, str] | None = None,
        turn: str | None = None,
        instruction: str = "",
        split_sentences: bool = True,
        language_profiles: dict[str, Any] | None = None,
    ) -> None:
        source_tokenizer = translator_tokenizer if encoder_tokenizer is None else encoder_tokenizer
        if source_tokenizer is None:
            raise ValueError("A bridge needs a model that encodes its input. Pass `translator=` or `encoder=`.")
        super().__init__(tokenizer)
        self.translator_tokenizer, self.encoder_tokenizer = translator_tokenizer, encoder_tokenizer
        defaults = default_templates(tokenizer)
        self.prompts = defaults["prompts"] | (prompts or {})
        self.bare_prompts = defaults["bare_prompts"] | skip_reasoning(tokenizer, bare_prompts or {})
        self.turn, self.end_token = turn or defaults["turn"], end_token or defaults["end_token"]
        self.task, self.instruction, self.split_sentences = task, instruction, split_sentences
        self.language_profiles = language_profiles or {}
        self.use_decoder = use_decoder and translator_tokenizer is not None
        tokenizers = {"encoder": source_tokenizer, "llm": tokenizer, "translator": translator_tokenizer}
        self.limits = {role: token_limit(t) for role, t in tokenizers.items() if t is not None} | (limits or {})

        self.llm_vocabulary = Vocabulary(tokenizer)
        self.encoder_vocabulary = vocabulary_for(source_tokenizer)
        self._translator_vocabulary = None if translator_tokenizer is None else vocabulary_for(translator_tokenizer)
        self._writer = PromptWriter(self.llm_vocabulary, self.turn)
        for name in (*self.prompts, task):
            self.template(name)

    @classmethod
    def from_backbones(
        cls,
        translator: str | Path | None = None,
        llm: str | Path | None = None,
        encoder: str | Path | None = None,
        *,
        use_decoder: bool = True,
        use_chat_template: bool = True,
        revisions: dict[str, str | None] | None = None,
        **options: Any,
    ) -> "XBridgeProcessor":
        """Builds the processor for the bridge that has these backbones.

        Args:
            translator: the translator's model id or folder.
            llm: the LLM's model id or folder.
            encoder: the model id or folder of a separate encoder, if the bridge has one.
            use_decoder: whether the translator's decoder writes the answers. It must match the model's setting.
            use_chat_template: whether to build the prompts from the LLM's chat template. With `False`, or if the LLM
                has no template, the paper's prompts are used.
            revisions: Hub revisions by role, such as `{"llm": "main"}`.
            options: this class's own arguments, such as `prompts`, and Hub options such as `token`.

        Returns:
            The processor.

        Raises:
            ValueError: if a backbone is missing or an option is unknown.
        """
        if llm is None:
            raise ValueError("A bridge needs an LLM. Pass `llm=`.")
        fetch_options = {key: options.pop(key) for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
        if unknown := sorted(options.keys() - set(cls.saved_settings)):
            raise ValueError(f"The processor has no option {unknown[0]!r}. It takes {', '.join(cls.saved_settings)}.")
        tokenizers, limits, sources = {}, {}, {"llm": llm, "translator": translator, "encoder": encoder}
        check_revisions(revisions, sources)
        for role, name in sources.items():
            if name is not None:
                load_options = {"revision": (revisions or {}).get(role), **fetch_options}
                tokenizers[role] = load_tokenizer(str(name), **load_options)
                limits[role] = token_limit(tokenizers[role], load_config(str(name), **load_options))
        if "translator" in limits:
            limits.setdefault("encoder", limits["translator"])
        settings: dict[str, Any] = default_templates(tokenizers["llm"], use_chat_template) | {"limits": limits}
        for name, value in options.items():
            if value is not None:
                settings[name] = settings[name] | value if isinstance(settings.get(name), dict) else value
        others = tokenizers.get("translator"), tokenizers.get("encoder")
        return cls(tokenizers["llm"], *others, use_decoder=use_decoder, **settings)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> "XBridgeProcessor":
        """Loads a saved processor.

        Args:
            pretrained_model_name_or_path: the bridge's folder or model id.
            kwargs: Hub options such as `revision`, and arguments of this class that override the saved ones.

        Returns:
            The processor.

        Raises:
            OSError: if the processor's files, or the folder of one of its tokenizers, are missing or damaged.
        """
        name, options, root = pretrained_model_name_or_path, hub_options(kwargs), kwargs.get("subfolder", "")
        lookup = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
        options["revision"] = resolve_revision(name, options.get("revision") or "main", **lookup)
        saved, _ = cls.get_processor_dict(name, subfolder=root, **options)
        check_format(saved.get("format_version", FORMAT_VERSION))
        tokenizers = {role: kwargs[role] for role in ("tokenizer", *EXTRA_TOKENIZERS) if role in kwargs}
        if "tokenizer" not in tokenizers:
            # A blank config lets the tokenizer load without `trust_remote_code`, for the bridge's code or the LLM's.
            tokenizers["tokenizer"] = AutoTokenizer.from_pretrained(
                name, subfolder=root, config=PreTrainedConfig(), **options
            )
        for role in (role for role in EXTRA_TOKENIZERS if saved.get(role) and role not in tokenizers):
            try:
                tokenizers[role] = AutoTokenizer.from_pretrained(name, subfolder=posixpath.join(root, role), **options)
            except (OSError, ValueError) as error:
                raise OSError(
                    f"The folder {role!r} of {name} is missing or damaged. Restore it, or rebuild the processor with "
                    "`XBridgeProcessor.from_backbones`."
                ) from error
        return cls(**tokenizers, **{key: value for key, value in (saved | kwargs).items() if key in cls.saved_settings})

    @classmethod
    def get_attributes(cls) -> list[str]:
        """Tells `ProcessorMixin` of the LLM's tokenizer only, since the other two may be `None`."""
        return ["tokenizer"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "processor_class": type(self).__name__,
            "format_version": FORMAT_VERSION,
            "auto_map": getattr(self, "auto_map", {}),
            **{name: getattr(self, name) for name in self.saved_settings},
            **{name: getattr(self, name) is not None for name in EXTRA_TOKENIZERS},
        }

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> list[str]:
        """Saves the tokenizers, the settings and the processor's code.

        Args:
            save_directory: the folder to write, which is usually the model's.
            args: as in Transformers.
            kwargs: as in Transformers, such as `push_to_hub`.

        Returns:
            The files that Transformers reports as written.
        """
        folder = Path(save_directory)
        for name in EXTRA_TOKENIZERS:
            if (tokenizer := getattr(self, name)) is not None:
                tokenizer.save_pretrained(folder / name)
        # Without this entry, AutoProcessor silently returns a bare tokenizer until the package is imported.
        self.auto_map = export_classes(Path(__file__), {"AutoProcessor": "XBridgeProcessor"}, folder)
        return super().save_pretrained(str(folder), *args, **kwargs)

    @property
    def translator_vocabulary(self) -> TranslatorVocabulary:
        if not isinstance(self._translator_vocabulary, TranslatorVocabulary):
            raise ValueError("This processor has no translator. Pass NLLB, M2M100, mBART-50 or T5 as `translator=`.")
        return self._translator_vocabulary

    @property
    def end_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(self.end_token)

    @property
    def pad_token_id(self) -> int:
        """Returns the id with which `Seq2SeqTrainer` pads generated sequences."""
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
        context: Chats | None = None,
        task: str | None = None,
        return_tensors: str = "pt",
        padding: bool | str = True,
    ) -> BatchFeature:
        """Tokenises and pads a batch for the model's `forward` or `generate`.

        Args:
            text: the source text, or a list of them.
            src_lang: the source language, or one per text. A language is a name, an ISO tag or the translator's code.
            tgt_lang: the language to answer in, or one per text.
            tgt_langs: several languages to answer every text in, from one pass of the LLM. It replaces `tgt_lang`.
            english: the English answers, for training.
            text_target: the same answers in `tgt_lang`, for training the decoder side.
            context: for each text, the chat messages before it. The LLM gets them untranslated, so English works best.
            task: the task whose prompt to use in place of the default.
            return_tensors: must be `"pt"`.
            padding: must be `True` or `"longest"`, since the processor always pads.

        Returns:
            The tensors that the model's `forward` describes.

        Raises:
            ValueError: if a language is missing or unknown, or a text is empty or too long.
        """
        if return_tensors != "pt" or padding not in (True, "longest"):
            raise ValueError("The processor returns padded torch tensors only. Drop `return_tensors` and `padding`.")
        texts, task = check_texts(text, "text", self.limits["llm"]), task or self.task
        sentences = self._sources(texts, per_text(src_lang, "src_lang", len(texts)))
        templates, slots = [self.template(task)] * len(texts), [sum(map(len, row)) for row in sentences]
        batch = self._prompts(texts, templates, slots, context, task)
        batch["input_ids"], batch["sentence_ids"] = pad_numbered(sentences, self.encoder_vocabulary.pad_id)
        batch["attention_mask"] = batch["sentence_ids"].sign()
        if english is not None:
            english = check_texts(english, "english", self.limits["llm"], count=len(texts))
            answers = [[*ids, self.end_id] for ids in self.llm_vocabulary.encode(english)]
            batch["labels"], mask = pad_ids(answers, IGNORE_INDEX)
            lengths = batch["prompt_attention_mask"].sum(1) + mask.sum(1)
            check_lengths(lengths.tolist(), texts, "llm", self.limits["llm"])
        if tgt_lang is not None or tgt_langs is not None:
            batch |= self.target_languages(targets_per_text(tgt_lang, tgt_langs, len(texts)))
        if text_target is not None:
            if english is None or tgt_lang is None:
                raise ValueError("`text_target` needs its language as `tgt_lang` and its English side as `english`.")
            batch |= self._targets(list(english), text_target, per_text(tgt_lang, "tgt_lang", len(texts)))
        return BatchFeature(batch)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = False,
        add_generation_prompt: bool = True,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> str | list[str] | BatchFeature:
        """Builds the prompt for a chat. Its last message must be the user's, and goes through the mappings.

        Args:
            conversation: a list of messages with a `role` and a `content`, or a list of such chats. The LLM gets the
                earlier messages untranslated, so English works best for them.
            tokenize: whether to return the model's inputs instead of text. `kwargs` must then include `src_lang`.
            add_generation_prompt: must be `True`, since a bridge's prompt always ends where the answer starts.
            return_dict: must be `True`, since the model needs more than token ids.
            kwargs: arguments for calling the processor, such as `src_lang` and `tgt_lang`.

        Returns:
            The model's inputs. Without `tokenize`, each prompt as text, with `{source}` where the mapped text goes.

        Raises:
            ValueError: if a chat does not end with a user's message, or its roles do not alternate.
        """
        if not (add_generation_prompt and return_dict):
            raise ValueError("`add_generation_prompt` and `return_dict` cannot be False for a bridge. Leave them out.")
        is_batch = bool(conversation) and not isinstance(conversation[0], dict)
        chats = list(conversation) if is_batch else [conversation]
        if not all(chat and isinstance(chat[-1], dict) and chat[-1].get("role") == "user" for chat in chats):
            raise ValueError('A chat must end with a message of the form {"role": "user", "content": "some text"}.')
        texts, context = [chat[-1].get("content") for chat in chats], [chat[:-1] for chat in chats]
        kwargs = {"task": "answer"} | kwargs
        if tokenize:
            return self(texts, context=context, **kwargs)
        texts = check_texts(texts, "content", self.limits["llm"])
        templates = [self.template(kwargs["task"])] * len(chats)
        batch, prompts = self._prompts(texts, templates, [0] * len(chats), context, kwargs["task"]), []
        for ids, mask, types, _ in zip(*batch.values(), strict=True):
            start, slot = int(mask.argmax()), int((types == TokenType.SOURCE).nonzero())
            prompts.append(SOURCE.join(self.llm_vocabulary.decode([ids[start:slot], ids[slot + 1 :]], False)))
        return prompts if is_batch else prompts[0]

    def for_bare_llm(
        self,
        texts: Sequence[str],
        sources: Sequence[str],
        targets: Sequence[str],
        task: str,
        context: Chats | None = None,
    ) -> BatchFeature:
        """Builds prompts without mapped text, which ask the LLM itself to translate or to answer.

        Args:
            texts: the source texts.
            sources: each text's language.
            targets: the language in which the LLM should write each answer.
            task: the key into `bare_prompts`. A task that has no entry there uses the prompt for `"answer"`.
            context: for each text, the chat messages before it.

        Returns:
            The inputs for the model's `generate_english`.
        """
        template = self.bare_prompts.get(task, self.bare_prompts["answer"])
        templates = [
            template.replace(FROM, language_name(source)).replace(INTO, language_name(target))
            for source, target in zip(sources, targets, strict=True)
        ]
        texts = check_texts(texts, "text", self.limits["llm"])
        return BatchFeature(self._prompts(texts, templates, [0] * len(texts), context, task))

    def check_may_fit_in_english(self, texts: Sequence[str]) -> None:
        """Refuses non-English texts that together are far too long for the LLM, before time is spent translating them.

        The texts must be too long in both the translator's and the LLM's tokens. The translator's count is about the
        same in every language. The LLM's is not, but it is the right measure for code, which is not translated.
        """
        whole, limit = "\n".join(texts), self.limits["llm"]
        if len(whole.encode(errors="replace")) > limit:  # A token covers at least a byte.
            check_texts(whole.strip() or ".", "text", limit)
            if len(self.translator_vocabulary.encode([whole])[0]) > MAX_SOURCE_RATIO * limit:
                check_lengths(map(len, self.llm_vocabulary.encode([whole])), [whole], "llm", limit)

    def layout(self, text: str, language: str, reader: str) -> Layout:
        """Splits a text into segments that fit the `reader`, which is `"encoder"`, `"translator"` or `"llm"`."""
        unknown_characters, vocabulary = set(), self.llm_vocabulary
        if reader != "llm":
            vocabulary = self.encoder_vocabulary if reader == "encoder" else self.translator_vocabulary
            normalised = "" if text.isascii() and "&" not in text else normalise(html.unescape(text))
            unknown_characters = vocabulary.unknown_characters(text + normalised)
        limit = min(MAX_SEGMENT_TOKENS, self.limits[reader] * 3 // 4)  # A translation may be longer than its source.

        def is_too_long(sentence: str) -> bool:
            """Tokenises only if the size leaves doubt: a token covers at least one byte, and seldom dozens."""
            size = len(sentence.encode(errors="replace"))
            return size > limit and (size > 32 * limit or len(vocabulary.encode([sentence])[0]) > limit)

        return Layout.of(text, as_tag(language), is_too_long, unknown_characters)

    def target_languages(self, languages: Sequence[Sequence[str]]) -> dict[str, torch.Tensor]:
        """Returns a batch's `tgt_lang_ids` and `tgt_lang_mask`. Every text must have the same number of languages."""
        if not self.use_decoder:
            raise ValueError("This bridge has no decoder and answers in English only. Leave out the target language.")
        markers = self.translator_vocabulary.padded_markers([tag for tags in languages for tag in tags])
        ids, mask = (tensor.unflatten(0, (len(languages), -1)) for tensor in markers)
        return {"tgt_lang_ids": ids, "tgt_lang_mask": mask}

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False, **kwargs: Any) -> list[str]:
        """Turns the ids that the model's `generate` returns into texts.

        Args:
            sequences: the rows of token ids. Negative ids, such as Trainer's padding, are ignored.
            skip_special_tokens: whether to leave out padding, EOS and language tokens.
            kwargs: further options for the tokenizer's `decode`.

        Returns:
            One text per row.
        """
        vocabulary = self.translator_vocabulary if self.use_decoder else self.llm_vocabulary
        return vocabulary.decode(sequences, skip_special_tokens, **kwargs)

    def decode(self, token_ids: Any, **kwargs: Any) -> str | list[str]:
        """Decodes one row of ids, or a batch of them.

        Args:
            token_ids: the ids from the model's `generate`.
            kwargs: the options of `batch_decode`.

        Returns:
            A text for one row, and a list of texts for a batch.
        """
        if torch.as_tensor(token_ids[0]).ndim:
            return self.batch_decode(token_ids, **kwargs)
        return self.batch_decode([token_ids], **kwargs)[0]

    def decode_english(self, sequences: Any) -> list[str]:
        """Turns the LLM's ids into texts, without special tokens.

        Args:
            sequences: the `english_sequences` from `generate(return_dict_in_generate=True)`.

        Returns:
            One English answer per row.
        """
        return [text.strip() for text in self.llm_vocabulary.decode(sequences, skip_special_tokens=True)]

    def template(self, task: str) -> str:
        """Returns a task's prompt template. Refuses an unknown task, and a template without exactly one `{source}`."""
        if task not in self.prompts:
            raise ValueError(f"Unknown task {task!r}. This processor has prompts for {', '.join(self.prompts)}.")
        if self.prompts[task].count(SOURCE) != 1:
            raise ValueError(f"The prompt {self.prompts[task]!r} must hold {SOURCE} exactly once.")
        return self.prompts[task]

    def _sources(self, texts: list[str], languages: list[str]) -> list[list[list[int]]]:
        """Returns the encoder's ids for each sentence of each text."""
        rows = [[text] for text in texts]
        for row, text, language in zip(rows, texts, languages, strict=True):
            if self.split_sentences:  # Code or numbers alone have no sentence, so the text's start is encoded.
                layout = self.layout(text, language, "encoder")
                row[:] = [layout.sentence(*segment) for segment in layout.segments] or [text[:EXCERPT_CHARACTERS]]
        sentences = [sentence for row in rows for sentence in row]
        tags = [language for row, language in zip(rows, languages, strict=True) for _ in row]
        sources = self.encoder_vocabulary.sources(sentences, tags)
        check_lengths(map(len, sources), sentences, "encoder", self.limits["encoder"])
        return _regroup(sources, rows)

    def _prompts(
        self, texts: list[str], templates: list[str], slots: list[int], chats: Chats | None, task: str
    ) -> dict[str, torch.Tensor]:
        """Returns the batch's prompt columns, padded on the left. `slots` is the length of each mapped text."""
        if chats is not None and len(chats) != len(texts):
            raise ValueError(f"`context` has {len(chats)} entries for {len(texts)} texts. Pass a list for each.")
        lead = [{"role": "system", "content": self.instruction}] if task != "translate" else []
        contexts = [Context.of([*lead, *(chat or ())]) for chat in chats or [None] * len(texts)]
        typed = self.llm_vocabulary.encode(texts) if TEXT in templates[0] else [[]] * len(texts)
        prompts = [self._writer.fill(*row) for row in zip(templates, texts, typed, slots, contexts, strict=True)]
        check_lengths((len(prompt) + 1 for prompt in prompts), texts, "llm", self.limits["llm"])
        ids, mask = pad_ids([[token for token, _ in row] for row in prompts], self.llm_vocabulary.pad_id, left=True)
        types, _ = pad_ids([[kind for _, kind in row] for row in prompts], TokenType.TEXT, left=True)
        end_ids = torch.full((len(texts),), self.end_id)
        return {"prompt_ids": ids, "prompt_attention_mask": mask, "prompt_token_types": types, "end_ids": end_ids}

    def _targets(self, english: list[str], text_target: Texts, languages: list[str]) -> dict[str, torch.Tensor]:
        """Returns the batch's columns for the decoder side, with each English segment paired with its translation."""
        vocabulary, limit = self.translator_vocabulary, self.limits["translator"]
        texts = check_texts(text_target, "text_target", self.limits["llm"], count=len(english))
        wholes = [[((0, len(answer)), (0, len(text)))] for answer, text in zip(english, texts, strict=True)]
        pairs = wholes
        if self.split_sentences:
            pairs = [
                pair_segments(self.layout(answer, ENGLISH, "translator"), self.layout(text, language, "translator"))
                for answer, text, language in zip(english, texts, languages, strict=True)
            ]
        english_parts = [answer[slice(*part)] for answer, row in zip(english, pairs, strict=True) for part, _ in row]
        target_parts = [text[slice(*part)] for text, row in zip(texts, pairs, strict=True) for _, part in row]
        targets = vocabulary.targets(target_parts)
        references = vocabulary.sources(english_parts, [ENGLISH] * len(english_parts))
        check_lengths((len(ids) + 1 for ids in targets), target_parts, "translator", limit)
        check_lengths(map(len, references), english_parts, "translator", limit)
        english_ids, english_segments = pad_numbered(_regroup(references, pairs), vocabulary.pad_id)
        target_ids, target_segments = pad_numbered(_regroup(targets, pairs), IGNORE_INDEX)
        english_mask = english_segments.sign()
        batch = {"target_ids": target_ids, "english_ids": english_ids, "english_attention_mask": english_mask}
        if pairs != wholes:
            spans = []
            for tokens, row in zip(self.llm_vocabulary.spans(english), pairs, strict=True):
                ends = [end for _, end in tokens]
                spans.append([place for part, _ in row for place in token_range(len(ends), ends.__getitem__, *part)])
            batch["segment_spans"] = pad_ids(spans, 0)[0].unflatten(1, (-1, 2))
            batch |= {"target_segments": target_segments, "english_segments": english_segments}
        return batch


def _regroup(flat: list[Any], rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Splits a flat list into lists that are as long as `rows`."""
    items = iter(flat)
    return [list(islice(items, len(row))) for row in rows]
