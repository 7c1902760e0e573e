"""Has the LLM generate English training sentences, for runs that are given no data."""

import random
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.common.loading import weight_checksum
from ..models.common.padding import pad_ids
from ..models.xbridge.vocabularies import Vocabulary
from ..runtime.onednn import with_blocked_weights
from .cache import generate_shards, shows_progress

TEXTS_PER_BATCH = 96
TOKENS_PER_TEXT = 80
TOP_K = 40
SENTENCE = re.compile(r"[A-Z][A-Za-z0-9 ,'-]{14,110}[.?!]")
SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+|\n")

SENTENCE_STARTS = (
    "I", "We", "My mother", "My friend", "The man", "A woman", "The children", "Our teacher", "The doctor", "A girl",
    "The old farmer", "Two boys", "His wife", "Her brother", "The dog", "People", "You", "The students", "She", "He",
)  # fmt: skip
TOPICS = (
    "breakfast", "a train journey", "the weather", "school", "a birthday", "the market", "a garden", "football",
    "the sea", "a hospital", "music", "a new job", "the city", "winter", "cooking", "a library", "animals", "money",
    "a holiday", "the family", "a restaurant", "an old house", "the mountains", "a car", "a film", "clothes",
    "a letter", "the forest", "an office", "a river", "the police", "a computer", "the night", "a village", "a hotel",
    "painting", "a bicycle", "the government", "an airport", "shopping", "health", "a wedding", "history", "a park",
)  # fmt: skip
# The prompt is in short sentences, because base and chat models alike continue in the same style.
STORY_PROMPT = "A story for young children about {topic}.\n\nThe sun was up. {subject}"


def write_english(
    llm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int, seed: int, accelerator: Any = None
) -> list[str]:
    """Returns `count` distinct sentences. They are cached on disk, and the `accelerator`'s processes share the work."""
    key = (weight_checksum(llm), str(llm.dtype), STORY_PROMPT, SENTENCE_STARTS, TOPICS)
    generate = partial(_generate_batch, llm, Vocabulary(tokenizer))
    seeds = iter(partial(random.Random(seed).getrandbits, 32), None)
    batches = generate_shards((((key, each), partial(generate, each)) for each in seeds), accelerator)
    sentences: dict[str, None] = {}
    with tqdm(desc="Writing English", total=count, unit=" sentences", disable=not shows_progress(accelerator)) as bar:
        while (before := len(sentences)) < count:
            pieces = (piece.strip() for text in next(batches) for piece in SENTENCE_BREAK.split(text))
            sentences |= dict.fromkeys(piece for piece in pieces if SENTENCE.fullmatch(piece))
            if len(sentences) == before:
                raise ValueError("The LLM writes no usable English sentences. Pass some as `data`.")
            bar.update(min(count, len(sentences)) - before)
    return list(sentences)[:count]


@torch.inference_mode()
def _generate_batch(llm: PreTrainedModel, vocabulary: Vocabulary, seed: int) -> list[str]:
    rng = random.Random(seed)
    starts = rng.choices(SENTENCE_STARTS, k=TEXTS_PER_BATCH)
    bos = vocabulary.tokenizer.bos_token or ""
    prompts = [bos + STORY_PROMPT.format(topic=rng.choice(TOPICS), subject=start) for start in starts]
    ids, mask = pad_ids([vocabulary.encode_markup(prompt) for prompt in prompts], vocabulary.pad_id, left=True)
    generator = torch.Generator(llm.device).manual_seed(seed)

    def sample_top_k(ids: Tensor, scores: Tensor) -> Tensor:
        """Samples from the top k logits. `do_sample` would draw a random number for every token in the vocabulary."""
        top = scores.topk(TOP_K)
        drawn = top.values.softmax(-1).multinomial(1, generator=generator)
        return scores.scatter_(1, top.indices.gather(1, drawn), torch.inf)

    output_ids = with_blocked_weights(llm).generate(
        input_ids=ids.to(llm.device),
        attention_mask=mask.to(llm.device),
        logits_processor=[sample_top_k],
        do_sample=False,
        max_new_tokens=TOKENS_PER_TEXT,
        pad_token_id=vocabulary.pad_id,
    )
    continuations = vocabulary.decode(output_ids[:, ids.shape[1] :], skip_special_tokens=True)
    return [start + continuation for start, continuation in zip(starts, continuations, strict=True)]
