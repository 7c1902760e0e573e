"""Makes backbones with random weights: Llama-3-8B's and NLLB-1.3B's shapes on a GPU, and small ones on a CPU."""

import string
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf
from timing import DEVICE, sized
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor
from hf_lmtools.models.common.loading import fast_dtype

LLM = sized((128_256, 4096, 14_336, 32, 32, 8), (49_152, 576, 1536, 30, 9, 3), (2100, 16, 16, 2, 2, 1))
TRANSLATOR = sized((256_206, 1024, 8192, 24, 16), (8000, 256, 1024, 3, 4), (2100, 16, 16, 1, 2))
CODES = {"en": "eng_Latn", "de": "deu_Latn", "fr": "fra_Latn", "cs": "ces_Latn"}
SPACE, SPECIALS = "▁", ["<s>", "<pad>", "</s>", "<unk>"]
COMMON_WORDS, MEDIAN_WORDS, SIGMA = sized(7000, 7000, 1000), 22, 0.5


def backbones() -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip((*names, "num_key_value_heads"), LLM, strict=True))
    llm = hf.LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    vocabulary, width, *sizes = TRANSLATOR
    stack = dict(zip(("ffn_dim", "layers", "attention_heads"), sizes, strict=True))
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    translator = hf.M2M100Config(vocab_size=vocabulary, d_model=width, **stacks)
    with DEVICE:
        return {
            "llm": hf.AutoModelForCausalLM.from_config(llm, dtype=fast_dtype()),
            "translator": hf.AutoModelForSeq2SeqLM.from_config(translator, dtype=fast_dtype()),
        }


def words(number: int) -> list[str]:
    """Returns the shortest strings of letters."""
    every = chain.from_iterable(product(string.ascii_lowercase, repeat=length) for length in count(1))
    return list(map("".join, islice(every, number)))


def word_pieces(size: int) -> dict[str, Any]:
    """Returns a BPE in which each of `words` is a token."""
    letters = [*SPECIALS, SPACE, *string.ascii_letters, *string.punctuation]
    pieces = [SPACE + word for word in words(size - len(letters))]
    vocab = {piece: index for index, piece in enumerate(letters + pieces)}
    return {"vocab": vocab, "merges": [(piece[:-1], piece[-1]) for piece in pieces]}


def save_bridge(folder: Path) -> None:
    """Saves a bridge in `folder/bridge`, with its backbones beside it."""
    pieces = Tokenizer(models.BPE(**word_pieces(LLM[0]), unk_token="<unk>"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    codes = list(CODES.values())
    tokenizers = {
        "llm": hf.PreTrainedTokenizerFast(tokenizer_object=pieces, bos_token="<s>", eos_token="</s>"),
        "translator": hf.NllbTokenizer(**word_pieces(TRANSLATOR[0] - len(codes) - 1), extra_special_tokens=codes),
    }
    for role, model in backbones().items():
        for part in (model, tokenizers[role]):
            part.save_pretrained(folder / role)
    with DEVICE:
        for kind in (XBridgeForConditionalGeneration, XBridgeProcessor):
            kind.from_backbones(folder / "translator", folder / "llm").save_pretrained(folder / "bridge")


def save_text(folder: Path, sentences: int) -> None:
    """Writes `folder/text.en` and so on. A sentence is about equally long in all languages."""
    random, vocabulary = np.random.default_rng(0), np.array(words(COMMON_WORDS))
    lengths = (MEDIAN_WORDS * random.lognormal(0, SIGMA, sentences)).clip(3, 80)
    for language in ("en", "de", "fr"):
        sizes = (lengths * random.uniform(0.85, 1.15, sentences)).astype(int)
        (folder / f"text.{language}").write_text("".join(" ".join(random.choice(vocabulary, n)) + ".\n" for n in sizes))
