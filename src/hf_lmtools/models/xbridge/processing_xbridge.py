"""The processor: all tokenising, for training, the pipeline and the command line."""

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
from .prompts import FROM, INTO, SOURCE, TEXT, Context, PromptWriter, default_templates, opening_the_answer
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

MAX_SEGMENT_TOKENS = 200  # about the longest sentences that NLLB was trained on
MAX_SOURCE_RATIO = 2  # A source of more tokens than this for each of the LLM's is not translated to see if it fits.
EXTRA_TOKENIZERS = ("translator_tokenizer", "encoder_tokenizer")
Chats = Sequence[Sequence[dict[str, str]] | None]


class XBridgeProcessor(HubReady, ProcessorMixin):
    """Turns texts and languages into a bridge's inputs, and its outputs into texts.

    Args:
        tokenizer: the LLM's tokenizer.
        translator_tokenizer: the translator's.
        encoder_tokenizer: a separate encoder's.
        prompts: the LLM's prompt for each task. `{source}` stands for the mapped text and `{text}` for the text as
            it was typed; `{system}` and `{history}` for a system prompt and earlier turns.
        bare_prompts: those for the other routes, with `{source_language}` and `{target_language}` for `{source}`.
        turn: one earlier turn, from `{user}` by way of `{assistant}` to where the next request starts.
        instruction: what the bridge's task is, such as to summarise. It leads the system prompt on every route.
        task: the prompt used by default: `"translate"` after stage 1, `"answer"` after training on task data.
        end_token: the token that ends the LLM's answer.
        use_decoder: whether the bridge has a decoder, and so whose ids `decode` gets.
        limits: the most tokens that the `"encoder"`, the `"llm"` and the `"translator"` take.
        split_sentences: whether the encoder and the decoder work sentence by sentence. The paper's take whole texts.
        language_profiles: by language, the letter statistics of the training text, by which that language is detected.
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
        reading = translator_tokenizer if encoder_tokenizer is None else encoder_tokenizer
        if reading is None:
            raise ValueError("A bridge needs something to read with. Pass `translator=` or `encoder=`.")
        super().__init__(tokenizer)
        self.translator_tokenizer, self.encoder_tokenizer = translator_tokenizer, encoder_tokenizer
        defaults = default_templates(tokenizer)
        self.prompts = defaults["prompts"] | (prompts or {})
        self.bare_prompts = defaults["bare_prompts"] | opening_the_answer(tokenizer, bare_prompts or {})
        self.turn, self.end_token = turn or defaults["turn"], end_token or defaults["end_token"]
        self.task, self.instruction, self.split_sentences = task, instruction, split_sentences
        self.language_profiles = language_profiles or {}
        self.use_decoder = use_decoder and translator_tokenizer is not None
        tokenizers = {"encoder": reading, "llm": tokenizer, "translator": translator_tokenizer}
        self.limits = {role: token_limit(t) for role, t in tokenizers.items() if t is not None} | (limits or {})

        self.llm_vocabulary = Vocabulary(tokenizer)
        self.encoder_vocabulary = vocabulary_for(reading)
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
            translator: a model id or a folder, as are the next two.
            use_decoder: as for the model.
            use_chat_template: `False` gives the paper's prompts, as does an LLM that has no chat template.
            revisions: Hub revisions by role, such as `{"llm": "main"}`.
            options: this class's own arguments, such as `prompts`, and Hub options such as `token`.

        Returns:
            The processor.
        """
        if llm is None:
            raise ValueError("A bridge needs an LLM. Pass `llm=`.")
        fetching = {key: options.pop(key) for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
        if unknown := sorted(options.keys() - set(cls.saved_settings)):
            raise ValueError(f"The processor has no option {unknown[0]!r}. It takes {', '.join(cls.saved_settings)}.")
        tokenizers, limits, sources = {}, {}, {"llm": llm, "translator": translator, "encoder": encoder}
        check_revisions(revisions, sources)
        for role, name in sources.items():
            if name is not None:
                loading = {"revision": (revisions or {}).get(role), **fetching}
                tokenizers[role] = load_tokenizer(str(name), **loading)
                limits[role] = token_limit(tokenizers[role], load_config(str(name), **loading))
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
        """
        name, options, root = pretrained_model_name_or_path, hub_options(kwargs), kwargs.get("subfolder", "")
        asking = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
        options["revision"] = resolve_revision(name, options.get("revision") or "main", **asking)
        saved, _ = cls.get_processor_dict(name, subfolder=root, **options)
        check_format(saved.get("format_version", FORMAT_VERSION))
        tokenizers = {role: kwargs[role] for role in ("tokenizer", *EXTRA_TOKENIZERS) if role in kwargs}
        if "tokenizer" not in tokenizers:
            # Trust in the bridge's code is none in its LLM's. With a blank config, the tokenizer needs neither.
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
        """`ProcessorMixin` saves only the LLM's tokenizer, since the others may be `None`."""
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
        context: Chats | None = None,
        task: str | None = None,
        return_tensors: str = "pt",
        padding: bool | str = True,
    ) -> BatchFeature:
        """Returns padded tensors for `forward` and `generate`.

        Args:
            text: the texts to read.
            src_lang: their language, or one for each: a name, an ISO tag or the translator's code.
            tgt_lang: the language to answer in, or one for each text.
            tgt_langs: several languages to answer every text in, from one pass of the LLM.
            english: for training, the English answers.
            text_target: for training, those answers in `tgt_lang`.
            context: for each text, the chat messages before it, best in English.
            task: the prompt to use in place of the default.
            return_tensors: only `"pt"`.
            padding: accepted for symmetry with tokenizers; the processor always pads.

        Returns:
            The tensors that the model's `forward` describes.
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
            check_lengths(
                (batch["prompt_attention_mask"].sum(1) + mask.sum(1)).tolist(), texts, "llm", self.limits["llm"]
            )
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
        """Makes the prompt for a chat whose last message, the user's, goes through the mappings.

        Args:
            conversation: a list of messages with a `role` and a `content`, or a list of such chats. The LLM reads the
                earlier messages as they are, so they are best in English.
            tokenize: whether to return the model's inputs, for which `kwargs` must have `src_lang`.
            add_generation_prompt: only `True`, since a bridge's prompt always ends where the answer starts.
            return_dict: only `True`, since the model needs more than ids.
            kwargs: as for calling the processor, such as `src_lang` and `tgt_lang`.

        Returns:
            The model's inputs. Without `tokenize`, each prompt as text, with `{source}` where the mapped text goes.
        """
        if not (add_generation_prompt and return_dict):
            raise ValueError(
                "A bridge's prompt is always a whole batch for `generate`. Leave out the option that is False."
            )
        is_batch = bool(conversation) and not isinstance(conversation[0], dict)
        chats = list(conversation) if is_batch else [conversation]
        if not all(chat and isinstance(chat[-1], dict) and chat[-1].get("role") == "user" for chat in chats):
            raise ValueError('A chat must end with a message of the form {"role": "user", "content": "some text"}.')
        texts, context = [chat[-1].get("content") for chat in chats], [chat[:-1] for chat in chats]
        kwargs = {"task": "answer"} | kwargs
        if tokenize:
            return self(texts, context=context, **kwargs)
        texts, templates = (
            check_texts(texts, "content", self.limits["llm"]),
            [self.template(kwargs["task"])] * len(chats),
        )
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
        """The prompts that ask the LLM itself, with no mapped text, to translate or to answer in `targets`."""
        template = self.bare_prompts.get(task, self.bare_prompts["answer"])
        templates = [
            template.replace(FROM, language_name(source)).replace(INTO, language_name(target))
            for source, target in zip(sources, targets, strict=True)
        ]
        texts = check_texts(texts, "text", self.limits["llm"])
        return BatchFeature(self._prompts(texts, templates, [0] * len(texts), context, task))

    def check_may_fit_in_english(self, texts: Sequence[str]) -> None:
        """Refuses, without translating them, foreign texts that together are far too long for the LLM.

        The translator's tokens measure a text's content about alike in all languages. The LLM's do not, but they are
        the right measure for code, which is not translated.
        """
        whole, limit = "\n".join(texts), self.limits["llm"]
        if len(whole.encode(errors="replace")) > limit:  # A token covers at least a byte.
            check_texts(whole.strip() or ".", "text", limit)
            (own,), (read,) = (each.encode([whole]) for each in (self.translator_vocabulary, self.llm_vocabulary))
            if len(own) > MAX_SOURCE_RATIO * limit:
                check_lengths([len(read)], [whole], "llm", limit)

    def layout(self, text: str, language: str, reader: str) -> Layout:
        """Cuts a text into the segments that the `"encoder"`, the `"translator"` or the `"llm"` takes at a time."""
        lacking, vocabulary = set(), self.llm_vocabulary
        if reader != "llm":
            vocabulary = self.encoder_vocabulary if reader == "encoder" else self.translator_vocabulary
            lacking = vocabulary.lacking(
                text if text.isascii() and "&" not in text else text + normalise(html.unescape(text))
            )
        most = min(MAX_SEGMENT_TOKENS, self.limits[reader] * 3 // 4)  # a translation may be longer

        def is_too_long(sentence: str) -> bool:
            """A token covers at least a byte, and seldom dozens."""
            size = len(sentence.encode(errors="replace"))
            return size > most and (size > 32 * most or len(vocabulary.encode([sentence])[0]) > most)

        return Layout.of(text, as_tag(language), is_too_long, lacking)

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

    def template(self, task: str) -> str:
        if task not in self.prompts:
            raise ValueError(f"Unknown task {task!r}. This processor has prompts for {', '.join(self.prompts)}.")
        if self.prompts[task].count(SOURCE) != 1:
            raise ValueError(f"The prompt {self.prompts[task]!r} must hold {SOURCE} exactly once.")
        return self.prompts[task]

    def _sources(self, texts: list[str], languages: list[str]) -> list[list[list[int]]]:
        """The encoder's ids for each sentence of each text."""
        rows = [[text] for text in texts]
        for row, text, language in zip(rows, texts, languages, strict=True):
            if self.split_sentences:  # a text of code or numbers alone has no sentence, and its start has to do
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
        vocabulary, limit = self.translator_vocabulary, self.limits["translator"]
        texts = check_texts(text_target, "text_target", self.limits["llm"], count=len(english))
        wholes = [[((0, len(answer)), (0, len(text)))] for answer, text in zip(english, texts, strict=True)]
        pairs = wholes
        if self.split_sentences:
            pairs = [
                pair_segments(self.layout(answer, ENGLISH, "translator"), self.layout(text, language, "translator"))
                for answer, text, language in zip(english, texts, languages, strict=True)
            ]
        said = [answer[slice(*part)] for answer, row in zip(english, pairs, strict=True) for part, _ in row]
        written = [text[slice(*part)] for text, row in zip(texts, pairs, strict=True) for _, part in row]
        targets, references = vocabulary.targets(written), vocabulary.sources(said, [ENGLISH] * len(said))
        check_lengths((len(ids) + 1 for ids in targets), written, "translator", limit)
        check_lengths(map(len, references), said, "translator", limit)
        english_ids, english_segments = pad_numbered(_regroup(references, pairs), vocabulary.pad_id)
        target_ids, target_segments = pad_numbered(_regroup(targets, pairs), IGNORE_INDEX)
        batch = {
            "target_ids": target_ids,
            "english_ids": english_ids,
            "english_attention_mask": english_segments.sign(),
        }
        if pairs != wholes:
            spans = []
            for tokens, row in zip(self.llm_vocabulary.spans(english), pairs, strict=True):
                ends = [end for _, end in tokens]
                spans.append([place for part, _ in row for place in token_range(len(ends), ends.__getitem__, *part)])
            batch["segment_spans"] = pad_ids(spans, 0)[0].unflatten(1, (-1, 2))
            batch |= {"target_segments": target_segments, "english_segments": english_segments}
        return batch


def _regroup(flat: list[Any], rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    items = iter(flat)
    return [list(islice(items, len(row))) for row in rows]
