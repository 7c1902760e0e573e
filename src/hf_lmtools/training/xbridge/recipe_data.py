"""The data of a recipe: read, checked, completed and split."""

import logging
import random
from dataclasses import dataclass

from ...data.collator import XBridgeCollator
from ...data.corpus import Corpus, Row, TranslationRows, read_corpus, read_task_rows
from ...data.llm_english import write_english
from ...data.synthesis import complete_corpus
from ...models.xbridge.languages import ENGLISH, is_english
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from .recipe import Recipe

logger = logging.getLogger(__name__)

MAX_HELD_OUT_SHARE = 0.1


@dataclass
class RecipeData:
    """The user's data, read and checked before any model loads."""

    languages: list[str]
    corpus: Corpus | None
    validation: Corpus | None
    task_rows: list[Row]

    @classmethod
    def read(cls, recipe: Recipe, processor: XBridgeProcessor) -> "RecipeData":
        codes = {processor.encoder_vocabulary.source_code(tag): tag for tag in recipe.languages if not is_english(tag)}
        if not (languages := list(codes.values())):
            raise ValueError("No language besides English is given. Pass some, as in `--languages de fr`.")
        if processor.use_decoder:
            processor.target_languages([languages])
        corpus, validation = (
            None if data is None else read_corpus(data, languages) for data in (recipe.data, recipe.validation_data)
        )
        if corpus is not None:
            corpus = corpus.sample(recipe.max_sentences or len(corpus), recipe.seed)
        if validation is not None:
            validation = validation.sample(recipe.validation_sentences, recipe.seed)
        collator = XBridgeCollator(processor)
        for part in filter(None, (corpus, validation)):
            collator.check(TranslationRows(part if part.sources else Corpus(part.english, {ENGLISH: part.english})))
        task_rows = [] if recipe.task_data is None else read_task_rows(recipe.task_data, processor.use_decoder)
        processor.task = "answer"
        collator.check(task_rows)
        processor.task = "translate"
        return cls(languages, corpus, validation, task_rows)

    def complete(self, recipe: Recipe, model: Bridge, processor: XBridgeProcessor) -> tuple[Corpus, Corpus]:
        """Returns the training and validation corpora, each in all languages."""
        corpus, validation = self.corpus, self.validation
        missing = [language for language in self.languages if corpus is None or language not in corpus.sources]
        if missing and model.translator is None:
            raise ValueError(f"The data lacks {', '.join(missing)}. Add those sides, or a `translator` to make them.")
        if corpus is None:
            corpus = Corpus(write_english(model.llm, processor.tokenizer, recipe.written_sentences, recipe.seed))
        elif missing:
            logger.info("The data has no %s, so the translator makes that", ", ".join(missing))
        if validation is None:
            corpus, validation = corpus.hold_out(_held_out(len(corpus), recipe), recipe.seed)
        corpus = complete_corpus(corpus, self.languages, model, processor, recipe.synthetic_sources)
        return corpus, complete_corpus(validation, self.languages, model, processor)

    def split_task_rows(self, recipe: Recipe) -> tuple[list[Row], list[Row]]:
        rows = random.Random(recipe.seed).sample(self.task_rows, len(self.task_rows))
        count = _held_out(len(rows), recipe)
        return rows[count:], rows[:count]


def _held_out(size: int, recipe: Recipe) -> int:
    return min(recipe.validation_sentences, int(size * MAX_HELD_OUT_SHARE))
