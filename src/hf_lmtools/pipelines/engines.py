"""The models' part in answering: any number of short texts in, batches of similar length, texts out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, StoppingCriteriaList

from ..models.common.padding import IGNORE_INDEX
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration, gather_segments
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.translators import RowLimit
from ..models.xbridge.vocabularies import token_range
from ..runtime.batching import batches_by_length, rows_at_once
from ..text.rendering import Written

Sentence = tuple[str, str, str]
"""A text, its language, and the language wanted."""
TEMPLATE_TOKENS = 64


@dataclass
class Draft:
    """What the LLM wrote, or was shown as its answer, with the states that chose each of `ids` if they were kept."""

    text: str
    truncated: bool = False
    ids: list[int] = field(default_factory=list)
    states: Tensor | None = None
    warnings: Sequence[str] = ()
    """About the translation of its request."""


@dataclass
class Engines:
    """`settings` are for the LLM's generation and `decoder_settings` for the translator's."""

    model: XBridgeForConditionalGeneration
    processor: XBridgeProcessor
    batch_size: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    decoder_settings: dict[str, Any] = field(default_factory=dict)

    def llm_rows(self, longest: str, answers: bool = False, languages: int = 1) -> int:
        """How many texts up to this long the LLM translates, or answers, at once."""
        if self.batch_size:
            return self.batch_size
        settings = self.model.llm_generation_config(self.settings.get("generation_config"), dict(self.settings))
        tokens = len(longest) + settings.max_new_tokens if answers else RowLimit.most_tokens(longest)
        copies = languages * (settings.num_beams or 1)
        return rows_at_once(self.model.llm, TEMPLATE_TOKENS + tokens, copies)

    def translator_rows(self, longest: str, languages: int = 1) -> int:
        copies = languages * (self.decoder_settings.get("num_beams") or 1)
        return self.batch_size or rows_at_once(self.model.translator, RowLimit.most_tokens(longest), copies)

    def ask_llm(
        self,
        inputs: BatchFeature,
        keep_states: bool = False,
        translates: Sequence[str] = (),
        watch: Callable[[str, Callable[[], Draft]], None] | None = None,
    ) -> list[Draft]:
        """Generates for one batch. What it `translates` bounds each row's length; `watch` sees the first row grow."""
        inputs, options = inputs.to(self.model.device), dict(self.settings)
        limit = None
        if translates and not (options.get("max_new_tokens") or options.get("max_length")):
            lengths = list(map(len, self.processor.llm_vocabulary.encode(translates)))
            limit = RowLimit(torch.tensor(lengths, device=self.model.device), None)
            options["max_new_tokens"] = int(limit.lengths.max())
            options["stopping_criteria"] = StoppingCriteriaList([*options.get("stopping_criteria", ()), limit])

        def report(ids: Tensor, states: Callable[[], Tensor]) -> None:
            assert watch is not None
            text = self._text(row := ids[0].tolist())
            watch(text, lambda: Draft(text, False, row, states()[0] if keep_states else None))

        options |= {"output_llm_states": keep_states, "on_step": report if watch else None}
        output: Any = self.model.generate_english(**inputs, **options)
        lengths = output.english_mask.sum(1)
        truncated = output.truncated if limit is None else output.truncated | (lengths > limit.lengths)
        rows = [ids[:length] for ids, length in zip(output.english_sequences.tolist(), lengths.tolist(), strict=True)]
        return [
            Draft(self._text(ids), cut, ids, output.llm_states[row, : len(ids)] if keep_states else None)
            for row, (ids, cut) in enumerate(zip(rows, truncated.tolist(), strict=True))
        ]

    def show_llm(self, sentences: Sequence[tuple[str, str]], english: Sequence[Written]) -> list[Draft]:
        """The states for translations that came from elsewhere, got as in training: after the mapped sentence."""
        texts, languages = zip(*sentences, strict=True)
        inputs = self.processor(texts, languages, english=[each.text for each in english], task="translate")
        rows = [[token for token in row if token != IGNORE_INDEX] for row in inputs["labels"].tolist()]
        states = self.model.answer_states(**inputs.to(self.model.device)).split(list(map(len, rows)))
        return [
            Draft(self._text(ids), written.truncated, ids, kept)
            for ids, written, kept in zip(rows, english, states, strict=True)
        ]

    def translate(self, sentences: Sequence[Sentence]) -> list[Written]:
        def run(batch: list[Sentence]) -> list[Written]:
            inputs = self.processor.translator_vocabulary.translation_inputs(*zip(*batch, strict=True))
            return self._written(self.model.translate(**inputs.to(self.model.device), **self.decoder_settings))

        return _in_batches(run, sentences, [text for text, _, _ in sentences], self.translator_rows)

    def translate_with_llm(self, sentences: Sequence[Sentence]) -> list[Written]:
        def run(batch: list[Sentence]) -> list[Written]:
            texts, sources, targets = zip(*batch, strict=True)
            drafts = self.ask_llm(self.processor.for_bare_llm(texts, sources, targets, "translate"), translates=texts)
            return list(map(_translation_in, drafts))

        return _in_batches(run, sentences, [text for text, _, _ in sentences], self.llm_rows)

    def decode(self, segments: Sequence[tuple[Draft, int, int]], languages: Sequence[Sequence[str]]) -> list[Written]:
        """Writes these characters of each draft in each of their languages, from the draft's states."""

        def run(batch: list[int]) -> list[list[Written]]:
            picks = [(place, language) for place, index in enumerate(batch) for language in languages[index]]
            markers = self.processor.translator_vocabulary.padded_markers([language for _, language in picks])
            places = torch.tensor([place for place, _ in picks])
            inputs = (tensor.to(self.model.device) for tensor in (places, *markers))
            gathered = self._gather([segments[index] for index in batch])
            ids = self.model.generate_from_states(*gathered, *inputs, **self.decoder_settings)
            written = iter(self._written(ids))
            return [[next(written) for _ in languages[index]] for index in batch]

        texts = [draft.text[start:end] for draft, start, end in segments]
        size = partial(self.translator_rows, languages=max(map(len, languages), default=1))
        return [each for row in _in_batches(run, range(len(segments)), texts, size) for each in row]

    def _gather(self, segments: Sequence[tuple[Draft, int, int]]) -> tuple[Tensor, Tensor, Tensor]:
        states, ids, lengths, spans = [], [], [], []
        for draft, start, end in segments:
            assert draft.states is not None
            first, last = token_range(len(draft.ids), partial(self._end_of_token, draft.ids), start, end)
            states.append(draft.states[first : last + 1])
            ids += draft.ids[first : last + 1]
            lengths.append(len(states[-1]))
            spans.append((0, last - first))
        tensors = ids, lengths, range(len(spans)), spans, [self.processor.end_id] * len(spans)
        return gather_segments(torch.cat(states), *(torch.tensor(each, device=states[0].device) for each in tensors))

    def _end_of_token(self, ids: list[int], index: int) -> int:
        return len(self._text(ids[: index + 1]))

    def _text(self, ids: list[int]) -> str:
        return self.processor.llm_vocabulary.decode([ids], True, clean_up_tokenization_spaces=False)[0]

    def _written(self, sequences: Tensor) -> list[Written]:
        """Decodes the translator's output. A row is truncated if it has no EOS after NLLB's own at position 0."""
        vocabulary = self.processor.translator_vocabulary
        cut = (sequences[:, 1:] != vocabulary.tokenizer.eos_token_id).all(1).tolist()
        return list(map(Written, vocabulary.decode(sequences, skip_special_tokens=True), cut))


@torch.inference_mode()
def translate_plainly(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, texts: Sequence[str], source: str, target: str
) -> list[str]:
    """Translates each text in one piece and greedily, with the translator alone."""
    return [
        each.text.strip() for each in Engines(model, processor).translate([(text, source, target) for text in texts])
    ]


def _in_batches[Item, Result](
    run: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    texts: Sequence[str],
    size: Callable[[str], int],
) -> list[Result]:
    results: dict[int, Result] = {}
    for batch in batches_by_length(texts, size):
        results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def _translation_in(draft: Draft) -> Written:
    """A chat model may announce its translation first, and a base model goes on after it."""
    lines = [line for line in draft.text.splitlines() if line.strip()] or [""]
    line = next((line for line in lines if not line.rstrip().endswith(":")), lines[0])
    return Written(line, draft.truncated and line == lines[-1])
