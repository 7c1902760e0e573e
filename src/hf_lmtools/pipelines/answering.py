"""Answers any number of texts, in batches of similar length."""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ..models.xbridge.languages import is_english
from ..models.xbridge.limits import check_texts
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..nn.ragged import batches_by_length

Answer = dict[str, Any]
DEFAULT_BATCH_SIZE = 32


@torch.inference_mode()
def answer_texts(
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    texts: Sequence[str],
    sources: Sequence[str],
    targets: Sequence[Sequence[str]],
    batch_size: int = DEFAULT_BATCH_SIZE,
    progress: bool = False,
    **settings: Any,
) -> list[list[Answer]]:
    """Returns, for each text, its answer in each of its `targets`. An answer in English is the LLM's own text."""
    if batch_size < 1:
        raise ValueError(f"`batch_size` is {batch_size}; it must be at least 1.")
    if (
        max(settings.get("num_return_sequences", 1), settings.get("decoder_kwargs", {}).get("num_return_sequences", 1))
        > 1
    ):
        raise ValueError("The pipeline gives one answer a language. For several, call `model.generate`.")
    texts = check_texts(texts, "text", processor.limits["encoder"])
    foreign = [[language for language in languages if not is_english(language)] for languages in targets]

    # Tokenising everything first brings out any bad text or language before the slow part.
    batches = []
    for rows in batches_by_length(texts, batch_size):
        inputs = processor([texts[row] for row in rows], [sources[row] for row in rows])
        if width := max(len(foreign[row]) for row in rows):
            filler = next(foreign[row][0] for row in rows if foreign[row])
            inputs.update(processor.target_languages([(foreign[row] + [filler] * width)[:width] for row in rows]))
        batches.append((rows, width, inputs))

    answers: list[list[Answer]] = [[] for _ in texts]
    for rows, width, inputs in tqdm(batches, desc="Generating", unit=" batches", disable=not progress):
        output: Any = model.generate(**inputs.to(model.device), return_dict_in_generate=True, **settings)
        english, truncated = processor.decode_english(output.english_sequences), output.truncated.tolist()
        decoded = _decode(processor, output.sequences) if width else []
        for position, row in enumerate(rows):
            written = dict(zip(foreign[row], decoded[position * width :], strict=False))
            for language in targets[row]:
                text, cut = written.get(language, (english[position], False))
                answer = {"generated_text": text, "english_text": english[position], "tgt_lang": language}
                answers[row].append({**answer, "truncated": truncated[position] or cut})
    return answers


def _decode(processor: XBridgeProcessor, sequences: torch.Tensor) -> list[tuple[str, bool]]:
    """Each text, and whether the decoder was stopped before it ended. NLLB starts with its end token too."""
    cut = (sequences[:, 1:] != processor.translator_vocabulary.tokenizer.eos_token_id).all(1).tolist()
    return list(zip(map(str.strip, processor.batch_decode(sequences, skip_special_tokens=True)), cut, strict=True))
