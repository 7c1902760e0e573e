"""Runs a bridge's models on any number of short texts, in batches of similar length."""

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
from ..text.rendering import TextOutput

Sentence = tuple[str, str, str]
"""Holds a text, its source language and its target language."""
Segment = tuple["Draft", int, int]
"""Holds a draft, and the start and end of a range of its characters."""
OnStep = Callable[[str, Callable[[], "Draft"]], None]
"""Is called after each token with the text so far, and with a function that returns it as a `Draft`."""
TEMPLATE_TOKENS = 64


@dataclass
class Draft:
    """Holds the text that the output side starts from and, if they were kept, the LLM states that predict its `ids`."""

    text: str
    truncated: bool = False
    ids: list[int] = field(default_factory=list)
    states: Tensor | None = None
    warnings: Sequence[str] = ()
    """The warnings from translating the request into English."""


@dataclass
class Engines:
    """Calls a bridge's LLM and translator, with `settings` and `decoder_settings` as their generation settings."""

    model: XBridgeForConditionalGeneration
    processor: XBridgeProcessor
    batch_size: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    decoder_settings: dict[str, Any] = field(default_factory=dict)

    def llm_batch_size(self, longest: str, answers: bool = False, languages: int = 1) -> int:
        """Returns the LLM's batch size for translating or answering texts that are no longer than `longest`."""
        if self.batch_size:
            return self.batch_size
        settings = self.model.llm_generation_config(self.settings.get("generation_config"), dict(self.settings))
        tokens = len(longest) + settings.max_new_tokens if answers else RowLimit.max_tokens(longest)
        copies = languages * (settings.num_beams or 1)
        return rows_at_once(self.model.llm, TEMPLATE_TOKENS + tokens, copies)

    def translator_batch_size(self, longest: str, languages: int = 1) -> int:
        copies = languages * (self.decoder_settings.get("num_beams") or 1)
        return self.batch_size or rows_at_once(self.model.translator, RowLimit.max_tokens(longest), copies)

    def generate_with_llm(
        self,
        inputs: BatchFeature,
        keep_states: bool = False,
        translates: Sequence[str] = (),
        on_step: OnStep | None = None,
    ) -> list[Draft]:
        """Generates a draft for each row of one batch.

        Args:
            inputs: a batch from the processor.
            keep_states: whether the drafts keep the LLM's states, which the decoder mapping needs.
            translates: if the task is translation, the source texts. Their lengths limit each row's output.
            on_step: follows the first row while it is generated.
        """
        inputs, options = inputs.to(self.model.device), dict(self.settings)
        limit = None
        if translates and not (options.get("max_new_tokens") or options.get("max_length")):
            lengths = list(map(len, self.processor.llm_vocabulary.encode(translates)))
            limit = RowLimit(torch.tensor(lengths, device=self.model.device), None)
            options["max_new_tokens"] = int(limit.lengths.max())
            options["stopping_criteria"] = StoppingCriteriaList([*options.get("stopping_criteria", ()), limit])

        def report(ids: Tensor, states: Callable[[], Tensor]) -> None:
            assert on_step is not None
            text = self._text(row := ids[0].tolist())
            on_step(text, lambda: Draft(text, False, row, states()[0] if keep_states else None))

        options |= {"output_llm_states": keep_states, "on_step": report if on_step else None}
        output: Any = self.model.generate_english(**inputs, **options)
        lengths = output.english_mask.sum(1)
        truncated = output.truncated if limit is None else output.truncated | (lengths > limit.lengths)
        rows = [ids[:length] for ids, length in zip(output.english_sequences.tolist(), lengths.tolist(), strict=True)]
        return [
            Draft(self._text(ids), cut, ids, output.llm_states[row, : len(ids)] if keep_states else None)
            for row, (ids, cut) in enumerate(zip(rows, truncated.tolist(), strict=True))
        ]

    def teacher_force(self, sentences: Sequence[tuple[str, str]], english: Sequence[TextOutput]) -> list[Draft]:
        """Returns drafts with the LLM's states for given English translations.

        As in training, the LLM reads the mapped source sentence and then the English as its answer.
        """
        texts, languages = zip(*sentences, strict=True)
        inputs = self.processor(texts, languages, english=[each.text for each in english], task="translate")
        rows = [[token for token in row if token != IGNORE_INDEX] for row in inputs["labels"].tolist()]
        states = self.model.answer_states(**inputs.to(self.model.device)).split(list(map(len, rows)))
        return [
            Draft(self._text(ids), written.truncated, ids, kept)
            for ids, written, kept in zip(rows, english, states, strict=True)
        ]

    def translate(self, sentences: Sequence[Sentence]) -> list[TextOutput]:
        def run(batch: list[Sentence]) -> list[TextOutput]:
            inputs = self.processor.translator_vocabulary.translation_inputs(*zip(*batch, strict=True))
            return self._decode_outputs(self.model.translate(**inputs.to(self.model.device), **self.decoder_settings))

        return _in_batches(run, sentences, [text for text, _, _ in sentences], self.translator_batch_size)

    def translate_with_llm(self, sentences: Sequence[Sentence]) -> list[TextOutput]:
        def run(batch: list[Sentence]) -> list[TextOutput]:
            texts, sources, targets = zip(*batch, strict=True)
            inputs = self.processor.for_bare_llm(texts, sources, targets, "translate")
            return list(map(_translation_in, self.generate_with_llm(inputs, translates=texts)))

        return _in_batches(run, sentences, [text for text, _, _ in sentences], self.llm_batch_size)

    def decode(self, segments: Sequence[Segment], languages: Sequence[Sequence[str]]) -> list[TextOutput]:
        """Writes each segment in each of its languages, from the LLM's states through the decoder mapping."""

        def run(batch: list[int]) -> list[list[TextOutput]]:
            picks = [(place, language) for place, index in enumerate(batch) for language in languages[index]]
            markers = self.processor.translator_vocabulary.padded_markers([language for _, language in picks])
            places = torch.tensor([place for place, _ in picks])
            inputs = (tensor.to(self.model.device) for tensor in (places, *markers))
            gathered = self._gather([segments[index] for index in batch])
            ids = self.model.generate_from_states(*gathered, *inputs, **self.decoder_settings)
            written = iter(self._decode_outputs(ids))
            return [[next(written) for _ in languages[index]] for index in batch]

        texts = [draft.text[start:end] for draft, start, end in segments]
        size = partial(self.translator_batch_size, languages=max(map(len, languages), default=1))
        return [each for row in _in_batches(run, range(len(segments)), texts, size) for each in row]

    def _gather(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor, Tensor]:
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

    def _decode_outputs(self, sequences: Tensor) -> list[TextOutput]:
        """Decodes the translator's ids. A row is truncated if it has no EOS after position 0, where NLLB puts one."""
        vocabulary = self.processor.translator_vocabulary
        cut = (sequences[:, 1:] != vocabulary.tokenizer.eos_token_id).all(1).tolist()
        return list(map(TextOutput, vocabulary.decode(sequences, skip_special_tokens=True), cut))


@torch.inference_mode()
def translate_plainly(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, texts: Sequence[str], source: str, target: str
) -> list[str]:
    """Translates with the translator alone, by greedy search, and without sentence splitting or checks."""
    outputs = Engines(model, processor).translate([(text, source, target) for text in texts])
    return [each.text.strip() for each in outputs]


def _in_batches[Item, Result](
    run: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    texts: Sequence[str],
    size: Callable[[str], int],
) -> list[Result]:
    """Calls `run` on batches of items whose `texts` have similar lengths, and returns the results in input order."""
    results: dict[int, Result] = {}
    for batch in batches_by_length(texts, size):
        results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def _translation_in(draft: Draft) -> TextOutput:
    """Picks the line that holds the translation. A chat model may announce it first, and a base model runs on."""
    lines = [line for line in draft.text.splitlines() if line.strip()] or [""]
    line = next((line for line in lines if not line.rstrip().endswith(":")), lines[0])
    return TextOutput(line, draft.truncated and line == lines[-1])
