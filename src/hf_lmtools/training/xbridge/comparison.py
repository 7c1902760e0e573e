"""Compares a bridge's translations with those that its backbones produce without it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import AutoModelForSeq2SeqLM

from ...data.corpus import Corpus
from ...evaluation.scoring import References, generate_and_score
from ...metrics.translation import chrf
from ...models.common.loading import default_device
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...models.xbridge.translators import Translator
from ...models.xbridge.vocabularies import TranslatorVocabulary
from ...pipelines.engines import translate_plainly
from ...text.languages import ENGLISH, parse_tag


@dataclass
class Direction:
    """Holds the scores and the bridge's outputs for one pair of languages."""

    source: str
    target: str
    chrf: float
    plain_chrf: float | None
    """The backbones' own score, or `None` if they cannot translate this direction by themselves."""
    outputs: list[str]


def compare_with_plain_translation(model: Bridge, processor: XBridgeProcessor, corpus: Corpus) -> list[Direction]:
    """Scores the corpus's first two languages, translated through the mappings into English and into each other."""
    model.to(default_device())
    languages, references = list(corpus.sources)[:2], {ENGLISH: corpus.english, **corpus.targets}
    directions = []
    for source in languages:
        texts = corpus.sources[source]
        targets = [ENGLISH, *(language for language in languages if language != source and processor.use_decoder)]
        wanted = [References(tag, references[tag]) for tag in targets]
        plain = _plain_translator(model, processor, texts, source)
        results = generate_and_score(model, processor, texts, wanted, {"chrf": chrf}, src_lang=source, route="mappings")
        for target, result in zip(targets, results, strict=True):
            plain_chrf = chrf(plain(target), references[target], target).value if plain else None
            directions.append(Direction(source, target, result.scores["chrf"].value, plain_chrf, result.outputs))
    return directions


def _plain_translator(
    model: Bridge, processor: XBridgeProcessor, texts: Sequence[str], source: str
) -> Callable[[str], list[str]] | None:
    """Returns a function that translates `texts` into a given language without the bridge, or `None` if none can.

    It uses the translator alone. If the bridge has a separate T5 encoder, the full T5 model translates into English
    first, and the translator goes on from there.
    """
    if model.encoder is None:
        return lambda target: translate_plainly(model, processor, texts, source, target)
    vocabulary, language = processor.encoder_vocabulary, parse_tag(source)
    if not (isinstance(vocabulary, TranslatorVocabulary) and language and model.encoder.config.model_type == "t5"):
        return None
    record = model.config.backbones["encoder"]
    t5 = AutoModelForSeq2SeqLM.from_pretrained(record["name"], revision=record["revision"], dtype=model.encoder.dtype)
    if type(vocabulary) is TranslatorVocabulary:  # Flan-T5 takes its instruction in words.
        instruction = vocabulary.encode_markup(f"translate {language.language_name()} to English:")
        vocabulary = TranslatorVocabulary(vocabulary.tokenizer, {ENGLISH: instruction})
    inputs = vocabulary.translation_inputs(texts, [source] * len(texts), [ENGLISH] * len(texts)).to(model.device)
    ids = Translator(t5.to(model.device).requires_grad_(False), model.executor).translate(**inputs)
    english = [text.strip() for text in vocabulary.decode(ids, skip_special_tokens=True)]
    return lambda tag: english if tag == ENGLISH else translate_plainly(model, processor, english, ENGLISH, tag)
