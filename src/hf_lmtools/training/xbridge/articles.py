"""Drops the articles from some source sentences.

A bridge that has seen only languages with articles learns to copy them. It then writes English without articles for
Czech or Chinese input.
"""

import random
from collections import Counter
from dataclasses import replace

import regex

from ...data.corpus import Corpus
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from .alignment import align_corpus

ENGLISH_ARTICLES = ("a", "an", "the")
SAMPLE_SENTENCES = 1000
# A word is an article if it is aligned with an English one this often, and in this share of its occurrences.
MIN_OCCURRENCES, MIN_SHARE = 20, 0.4


def with_some_articles_dropped(
    model: Bridge, processor: XBridgeProcessor, corpus: Corpus, share: float, seed: int
) -> Corpus:
    """Returns the corpus without the articles in a random `share` of its sources. The targets are unchanged."""
    rng, sources = random.Random(seed), dict(corpus.sources)
    for language, words in find_articles(model, processor, corpus.sample(SAMPLE_SENTENCES, seed)).items():
        if words:
            article = regex.compile(r"(?i)(?<!\S)\L<words>(?: |['\u2019])(?=\w)", words=words)
            sources[language] = [_drop(article, text) if rng.random() < share else text for text in sources[language]]
    return replace(corpus, sources=sources)


def find_articles(model: Bridge, processor: XBridgeProcessor, corpus: Corpus) -> dict[str, set[str]]:
    """Returns each language's frequent words that are often aligned with an English article."""
    alignments, articles = align_corpus(model, processor, corpus)[1], {}
    for language in corpus.sources:
        ids, llm_ids = alignments[language]
        words = processor.encoder_vocabulary.decode(ids[llm_ids >= 0, None], skip_special_tokens=True)
        meanings = processor.llm_vocabulary.decode(llm_ids[llm_ids >= 0, None], skip_special_tokens=True)
        pairs = [(word.strip().lower(), meaning.strip().lower()) for word, meaning in zip(words, meanings, strict=True)]
        counts = Counter(word for word, _ in pairs)
        as_article = Counter(word for word, meaning in pairs if meaning in ENGLISH_ARTICLES and word.isalpha())
        articles[language] = {
            word for word, count in as_article.items() if count >= max(MIN_OCCURRENCES, MIN_SHARE * counts[word])
        }
    return articles


def _drop(article: regex.Pattern, text: str) -> str:
    rest = article.sub("", text)
    return rest[0].upper() + rest[1:] if text[0].isupper() else rest
