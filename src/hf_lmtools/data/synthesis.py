"""Has the translator make the sides that a corpus lacks."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from tqdm.auto import tqdm

from ..models.common.loading import weight_checksum
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.vocabularies import check_lengths, check_texts
from ..pipelines.engines import translate_plainly
from ..text.languages import ENGLISH
from .cache import shows_progress, written_shards
from .corpus import Corpus

SHARD_SENTENCES = 1024  # what an interruption can lose


def check_can_make(missing: Sequence[str], model: XBridgeForConditionalGeneration) -> None:
    if missing and model.translator is None:
        raise ValueError(f"The data lacks {', '.join(missing)}. Add those sides, or a `translator` to make them.")


def complete_corpus(
    corpus: Corpus,
    languages: Sequence[str],
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    synthetic_sources: bool = False,
    accelerator: Any = None,
) -> Corpus:
    """Returns the corpus in all of `languages`. Translations are cached on disk.

    With `synthetic_sources`, the encoder reads machine translations even where the corpus has human ones, as in the
    paper. Sentences whose translation came out empty or too long for the models are dropped. The processes of an
    `accelerator` share the work, and each must make the same call.
    """
    missing = [language for language in languages if synthetic_sources or language not in corpus.sources]
    if not missing:
        return corpus
    if not corpus:
        return Corpus([], {language: [] for language in languages})
    check_can_make(missing, model)
    vocabulary, limit = processor.translator_vocabulary, processor.limits["translator"]
    codes = {language: vocabulary.target_code(language) for language in missing}
    english = check_texts(corpus.english, "english", limit)
    check_lengths(map(len, vocabulary.sources(english, [ENGLISH] * len(english))), english, "translator", limit)

    translator = (weight_checksum(model.translator), str(model.translator.dtype))
    parts = [english[start : start + SHARD_SENTENCES] for start in range(0, len(english), SHARD_SENTENCES)]
    shards = (
        ((translator, code, part), partial(translate_plainly, model, processor, part, ENGLISH, code))
        for code in codes.values()
        for part in parts
    )
    written = chain.from_iterable(written_shards(shards, accelerator))
    bar = {"total": len(english) * len(codes), "unit": " sentences", "disable": not shows_progress(accelerator)}
    flat = list(tqdm(written, "Translating", **bar))
    made = {language: flat[index * len(english) :][: len(english)] for index, language in enumerate(codes)}

    usable = set(range(len(english)))
    for language, texts in made.items():
        read = processor.encoder_vocabulary.sources(texts, [language] * len(texts))
        for index, (text, source, target) in enumerate(zip(texts, read, vocabulary.targets(texts), strict=True)):
            if not text or len(source) > processor.limits["encoder"] or len(target) >= limit:
                usable.discard(index)
    return Corpus(english, corpus.sources | made, made | corpus.targets).select(sorted(usable))
