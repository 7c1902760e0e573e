"""Uses the translator to add the languages that a corpus lacks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..models.common.loading import weight_checksum
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.vocabularies import check_lengths, check_texts
from ..pipelines.engines import translate_plainly
from ..text.languages import ENGLISH
from .cache import generate_texts
from .corpus import Corpus

SHARD_SENTENCES = 1024  # An interruption loses at most one shard of this size.


def check_can_translate(missing: Sequence[str], model: XBridgeForConditionalGeneration) -> None:
    if missing and model.translator is None:
        raise ValueError(f"The data lacks {', '.join(missing)}. Add them, or pass a `translator` to make them.")


def complete_corpus(
    corpus: Corpus,
    languages: Sequence[str],
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    synthetic_sources: bool = False,
    accelerator: Any = None,
) -> Corpus:
    """Adds the languages that a corpus lacks by translating its English with the bridge's translator.

    The translations are cached on disk. A sentence is dropped from every language if one of its translations is empty
    or too long for the models.

    Args:
        corpus: the corpus to complete.
        languages: the languages that it should have besides English.
        model: the bridge whose translator is used.
        processor: the bridge's processor.
        synthetic_sources: whether the encoder reads machine translations even where the corpus has human ones, as in
            the paper. The human ones remain the decoder's targets.
        accelerator: an `Accelerator` whose processes share the work. Each of them must make the same call.

    Returns:
        A corpus that has all of `languages`.

    Raises:
        ValueError: if a language is missing and the bridge has no translator, or an English text is too long.
    """
    missing = [language for language in languages if synthetic_sources or language not in corpus.sources]
    if not missing:
        return corpus
    if not corpus:
        return Corpus([], {language: [] for language in languages})
    check_can_translate(missing, model)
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
    flat = generate_texts(shards, len(english) * len(codes), "Translating", accelerator)
    translations = {language: flat[index * len(english) :][: len(english)] for index, language in enumerate(codes)}

    usable = set(range(len(english)))
    for language, texts in translations.items():
        sources = processor.encoder_vocabulary.sources(texts, [language] * len(texts))
        for index, (text, source, target) in enumerate(zip(texts, sources, vocabulary.targets(texts), strict=True)):
            if not text or len(source) > processor.limits["encoder"] or len(target) >= limit:
                usable.discard(index)
    return Corpus(english, corpus.sources | translations, translations | corpus.targets).select(sorted(usable))
