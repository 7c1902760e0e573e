"""Reads, checks, completes and splits a recipe's data."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from accelerate import PartialState

from ...data.cache import digest
from ...data.collator import XBridgeCollator
from ...data.corpus import Corpus, Row, TranslationRows, read_corpus
from ...data.llm_english import write_english
from ...data.synthesis import check_can_translate, complete_corpus
from ...data.task_synthesis import complete_task_rows
from ...data.tasks import read_task_rows
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...text.languages import ENGLISH, as_tag, is_english
from .articles import with_some_articles_dropped
from .recipe import Recipe

logger = logging.getLogger(__name__)

MAX_HELD_OUT_SHARE = 0.1


@dataclass
class Split:
    """Holds the rows of one task."""

    training: Sequence[Row]
    validation: Sequence[Row]
    routing: Sequence[Row]
    """The rows that routes are chosen on: the validation rows, plus rows in the unseen languages."""


class RecipeData:
    """Reads and checks the user's data on construction, so that mistakes show before any model loads."""

    def __init__(self, recipe: Recipe, processor: XBridgeProcessor, languages: Sequence[str]) -> None:
        self.recipe, self.processor = recipe, processor
        code = processor.encoder_vocabulary.source_code
        trained, unseen = (
            {code(tag): tag for tag in map(as_tag, tags) if not is_english(tag)}
            for tags in (languages, recipe.unseen_languages)
        )
        if not trained:
            raise ValueError("No language besides English is given. Pass some, as in `--languages de fr`.")
        every = list((trained | unseen | trained).values())
        self.languages, self.unseen = every[: len(trained)], every[len(trained) :]
        if processor.use_decoder:
            processor.target_languages([every])  # This raises for a language that the translator cannot write.
        corpus, validation = (
            None if data is None else read_corpus(data, every) for data in (recipe.data, recipe.validation_data)
        )
        if corpus is not None:
            corpus = corpus.sample(recipe.max_sentences or len(corpus), recipe.seed)
        if validation is not None:
            validation = validation.sample(recipe.validation_sentences, recipe.seed)
        for part in filter(None, (corpus, validation)):
            rows = TranslationRows(part if part.sources else Corpus(part.english, {ENGLISH: part.english}))
            XBridgeCollator(processor, task="translate").check(rows)
        self.corpus, self.validation = corpus, validation
        self.task_rows = [] if recipe.task_data is None else read_task_rows(recipe.task_data)
        XBridgeCollator(processor, task="answer").check(row for row in self.task_rows if "source" in row)

    def translations(self, model: Bridge) -> tuple[Corpus, Corpus]:
        """Returns the training corpus, and the validation corpus, which has the unseen languages too."""
        recipe, corpus, validation = self.recipe, self.corpus, self.validation
        missing = [language for language in self.languages if corpus is None or language not in corpus.sources]
        check_can_translate(missing, model)  # This fails before the LLM spends minutes generating.
        if corpus is None:
            count, tokenizer = recipe.written_sentences, self.processor.tokenizer
            corpus = Corpus(write_english(model.llm, tokenizer, count, recipe.seed, PartialState()))
        elif missing:
            logger.info("The data has no %s, so the translator generates it", ", ".join(missing))
        if validation is None:
            corpus, validation = corpus.hold_out(self._validation_size(len(corpus)), recipe.seed)
        complete = partial(complete_corpus, model=model, processor=self.processor, accelerator=PartialState())
        corpus = complete(corpus.only(self.languages), self.languages, synthetic_sources=recipe.synthetic_sources)
        return corpus, complete(validation, self.languages + self.unseen)

    def translation_split(self, model: Bridge, corpus: Corpus, validation: Corpus) -> Split:
        """Returns stage 1's rows, with the articles dropped from some of the training sources."""
        if share := self.recipe.articleless_share:
            corpus = with_some_articles_dropped(model, self.processor, corpus, share, self.recipe.seed)
        return Split(*map(TranslationRows, (corpus, validation.only(self.languages), validation)))

    def task_split(self, model: Bridge) -> Split:
        """Returns the task's rows. Requests are held out before translation, so none leaks in another language."""
        recipe, size = self.recipe, len(self.task_rows)
        rows = random.Random(recipe.seed).sample(self.task_rows, min(size, recipe.max_task_rows or size))
        if model.translator is None and any("request" in row for row in rows):
            raise ValueError("The task data is in English. Pass a `translator` to make the other languages.")
        held = rows[: self._validation_size(len(rows))]
        seen = set(map(_request_key, held))
        remaining = [row for row in rows if _request_key(row) not in seen]
        training = self._complete(remaining, model, self.languages, recipe.languages_per_row)
        if not training:
            raise ValueError("No task row is left to train on. Raise `max_answer_tokens`, or pass shorter texts.")
        routing = self._complete(held, model, self.languages + self.unseen)
        return Split(training, [row for row in routing if row["src_lang"] not in self.unseen], routing)

    def _complete(self, rows: list[Row], model: Bridge, languages: list[str], count: int | None = None) -> list[Row]:
        wanted = sum(min(count or len(languages), len(languages)) if "request" in row else 1 for row in rows)
        fitting = [row for row in rows if "source" in row or self._fits_in_english(row)]
        limit = self.recipe.max_answer_tokens
        completed = complete_task_rows(fitting, languages, model, self.processor, count, limit, PartialState())
        usable = XBridgeCollator(self.processor, task="answer").usable(completed)
        if len(usable) < wanted:
            logger.warning("Left out %d of %d task rows, which were cut off or too long", wanted - len(usable), wanted)
        return usable

    def _fits_in_english(self, row: Row) -> bool:
        try:
            self.processor.for_bare_llm([row["request"]], [ENGLISH], [ENGLISH], "answer", [row.get("context")])
        except ValueError:
            return False
        return True

    def _validation_size(self, size: int) -> int:
        return min(self.recipe.validation_sentences, int(size * MAX_HELD_OUT_SHARE))


def _request_key(row: Row) -> str:
    return digest([row.get("request", row.get("source")), row.get("context")])
