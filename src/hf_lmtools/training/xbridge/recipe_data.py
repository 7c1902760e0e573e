"""The data of a recipe: read, checked, completed and split."""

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
from ...data.synthesis import check_can_make, complete_corpus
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
    """One task's rows."""

    training: Sequence[Row]
    validation: Sequence[Row]
    routing: Sequence[Row]
    """The validation rows, with the languages that only get a route."""


@dataclass
class RecipeData:
    """The user's data, read and checked before any model loads."""

    recipe: Recipe
    processor: XBridgeProcessor
    languages: list[str]
    unseen: list[str]
    corpus: Corpus | None
    validation: Corpus | None
    task_rows: list[Row]

    @classmethod
    def read(cls, recipe: Recipe, processor: XBridgeProcessor, languages: Sequence[str]) -> "RecipeData":
        code = processor.encoder_vocabulary.source_code
        trained, unseen = (
            {code(tag): tag for tag in map(as_tag, tags) if not is_english(tag)}
            for tags in (languages, recipe.unseen_languages)
        )
        if not trained:
            raise ValueError("No language besides English is given. Pass some, as in `--languages de fr`.")
        every = list((trained | unseen | trained).values())
        if processor.use_decoder:
            processor.target_languages([every])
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
        task_rows = [] if recipe.task_data is None else read_task_rows(recipe.task_data)
        XBridgeCollator(processor, task="answer").check(row for row in task_rows if "source" in row)
        return cls(recipe, processor, every[: len(trained)], every[len(trained) :], corpus, validation, task_rows)

    def translations(self, model: Bridge) -> tuple[Corpus, Corpus]:
        """Returns the training corpus, and the validation corpus, which has the unseen languages too."""
        recipe, corpus, validation = self.recipe, self.corpus, self.validation
        missing = [language for language in self.languages if corpus is None or language not in corpus.sources]
        check_can_make(missing, model)  # before the LLM writes for minutes
        if corpus is None:
            count, tokenizer = recipe.written_sentences, self.processor.tokenizer
            corpus = Corpus(write_english(model.llm, tokenizer, count, recipe.seed, PartialState()))
        elif missing:
            logger.info("The data has no %s, so the translator makes that", ", ".join(missing))
        if validation is None:
            corpus, validation = corpus.hold_out(self._held_out(len(corpus)), recipe.seed)
        complete = partial(complete_corpus, model=model, processor=self.processor, accelerator=PartialState())
        corpus = complete(corpus.only(self.languages), self.languages, synthetic_sources=recipe.synthetic_sources)
        return corpus, complete(validation, self.languages + self.unseen)

    def translation_split(self, model: Bridge, corpus: Corpus, validation: Corpus) -> Split:
        if share := self.recipe.articleless_share:
            corpus = with_some_articles_dropped(model, self.processor, corpus, share, self.recipe.seed)
        return Split(*map(TranslationRows, (corpus, validation.only(self.languages), validation)))

    def task_split(self, model: Bridge) -> Split:
        """Rows are held out by their request, before it is translated, so that none is trained on in any language."""
        recipe = self.recipe
        rows = random.Random(recipe.seed).sample(
            self.task_rows, min(len(self.task_rows), recipe.max_task_rows or len(self.task_rows))
        )
        if model.translator is None and any("request" in row for row in rows):
            raise ValueError("The task data is in English. Pass a `translator` to make the other languages.")
        held = rows[: self._held_out(len(rows))]
        seen = set(map(_request_of, held))
        training = self._complete(
            [row for row in rows if _request_of(row) not in seen], model, self.languages, recipe.languages_per_row
        )
        if not training:
            raise ValueError("No task row is left to train on. Raise `max_answer_tokens`, or pass shorter texts.")
        routing = self._complete(held, model, self.languages + self.unseen)
        return Split(training, [row for row in routing if row["src_lang"] not in self.unseen], routing)

    def _complete(self, rows: list[Row], model: Bridge, languages: list[str], count: int | None = None) -> list[Row]:
        wanted = sum(min(count or len(languages), len(languages)) if "request" in row else 1 for row in rows)
        fitting = [row for row in rows if "source" in row or self._fits_in_english(row)]
        limit = self.recipe.max_answer_tokens
        made = complete_task_rows(fitting, languages, model, self.processor, count, limit, PartialState())
        usable = XBridgeCollator(self.processor, task="answer").usable(made)
        if len(usable) < wanted:
            logger.warning("Left out %d of %d task rows, which were cut off or too long", wanted - len(usable), wanted)
        return usable

    def _fits_in_english(self, row: Row) -> bool:
        try:
            self.processor.for_bare_llm([row["request"]], [ENGLISH], [ENGLISH], "answer", [row.get("context")])
        except ValueError:
            return False
        return True

    def _held_out(self, size: int) -> int:
        return min(self.recipe.validation_sentences, int(size * MAX_HELD_OUT_SHARE))


def _request_of(row: Row) -> str:
    return digest([row.get("request", row.get("source")), row.get("context")])
