"""The translator at its own job, which data synthesis and the baselines need."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from ...nn.ragged import batches_by_length, pad_ids
from .translators import Translator
from .vocabularies import TranslatorVocabulary


@torch.inference_mode()
def translate_plainly(
    translator: PreTrainedModel,
    vocabulary: TranslatorVocabulary,
    texts: Sequence[str],
    src_lang: str,
    tgt_lang: str,
    batch_size: int = 64,
    **settings: Any,
) -> list[str]:
    """Translates with no bridge and no LLM; greedily, unless `settings` say otherwise."""
    translations = [""] * len(texts)
    for batch in batches_by_length(texts, batch_size):
        sources = vocabulary.sources([texts[index] for index in batch], [src_lang] * len(batch))
        markers = vocabulary.padded_markers([tgt_lang] * len(batch))
        inputs = (tensor.to(translator.device) for tensor in (*pad_ids(sources, vocabulary.pad_id), *markers))
        ids = Translator(translator).translate(*inputs, **settings)
        for index, text in zip(batch, vocabulary.decode(ids, skip_special_tokens=True), strict=True):
            translations[index] = text.strip()
    return translations
