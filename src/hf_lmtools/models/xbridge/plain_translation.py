"""The translator at its own job, which the cascade and data synthesis need."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...nn.batch_sizes import rows_at_once
from ...nn.ragged import batches_by_length, pad_ids
from .limits import Texts, per_text
from .translators import RowLimit, Translator
from .vocabularies import TranslatorVocabulary


@torch.inference_mode()
def translate_plainly(
    translator: PreTrainedModel,
    vocabulary: TranslatorVocabulary,
    texts: Sequence[str],
    src_lang: Texts,
    tgt_lang: Texts,
    batch_size: int | None = None,
    **settings: Any,
) -> list[str]:
    """Translates each text in one piece, with no bridge and no LLM; greedily, unless `settings` say otherwise."""
    sides = texts, per_text(src_lang, "src_lang", len(texts)), per_text(tgt_lang, "tgt_lang", len(texts))
    translations = [""] * len(texts)
    for batch in batches_by_length(texts, batch_size or partial(translator_rows, translator, settings)):
        ids = translated_ids(translator, vocabulary, *([side[index] for index in batch] for side in sides), **settings)
        for index, text in zip(batch, vocabulary.decode(ids, skip_special_tokens=True), strict=True):
            translations[index] = text.strip()
    return translations


def translator_rows(translator: PreTrainedModel, settings: dict[str, Any], longest: str, languages: int = 1) -> int:
    return rows_at_once(translator, RowLimit.most_tokens(longest), languages * (settings.get("num_beams") or 1))


def translated_ids(
    translator: PreTrainedModel,
    vocabulary: TranslatorVocabulary,
    texts: Sequence[str],
    sources: Sequence[str],
    targets: Sequence[str],
    **settings: Any,
) -> Tensor:
    inputs = *pad_ids(vocabulary.sources(texts, sources), vocabulary.pad_id), *vocabulary.padded_markers(targets)
    return Translator(translator).translate(*(tensor.to(translator.device) for tensor in inputs), **settings)
