"""Trains a tokenizer for a small model, or adapts an existing one to the model's objective."""

from collections.abc import Iterator, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..models.common.tokens import added_special_tokens

SPECIAL_TOKENS = {"eos_token": "<eos>", "pad_token": "<pad>", "mask_token": "<mask>"}
UNKNOWN_WORD = "<unk>"
DEFAULT_VOCAB_SIZE = 8192
MIN_VOCABULARY = {"bpe": 256 + len(SPECIAL_TOKENS), "word": 2 + len(SPECIAL_TOKENS)}


def tokenizer_for(
    objective: str, documents: Sequence[str] = (), name: str = "bpe", vocab_size: int = DEFAULT_VOCAB_SIZE
) -> PreTrainedTokenizerBase:
    """Trains or loads a tokenizer, and adds the special tokens that the objective needs.

    Args:
        objective: `"causal"`, `"masked"` or `"block_diffusion"`.
        documents: the texts to train a new tokenizer on.
        name: `"bpe"` trains a lossless byte-level BPE. `"word"` builds a vocabulary of the most frequent words and the
            line break. Anything else is the model id or folder of a tokenizer to reuse.
        vocab_size: the maximum vocabulary size of a new tokenizer.

    Returns:
        A tokenizer with BOS, EOS and padding tokens, and a mask token unless the objective is causal.

    Raises:
        ValueError: if a new tokenizer has no documents or too small a `vocab_size`.
    """
    is_new = name in MIN_VOCABULARY
    if is_new and (isinstance(documents, str) or not len(documents)):
        raise ValueError("Training a tokenizer takes a list of texts. Pass one as `documents`.")
    tokenizer = _train_tokenizer(documents, name, vocab_size) if is_new else AutoTokenizer.from_pretrained(name)
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or SPECIAL_TOKENS["eos_token"]})
    if objective != "causal" and tokenizer.mask_token is None:
        tokenizer.add_special_tokens({"mask_token": SPECIAL_TOKENS["mask_token"]})
    tokenizer.bos_token = tokenizer.bos_token or tokenizer.cls_token or tokenizer.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if objective != "masked":  # A prompt must start as the training documents do, and must not end in EOS.
        ids = [tokenizer.bos_token_id] if objective == "causal" else added_special_tokens(tokenizer)[0]
        start = tokenizer.convert_ids_to_tokens(ids)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=[*start, "$A"], pair=[*start, "$A", "$B"], special_tokens=list(zip(start, ids, strict=True))
        )
    if objective == "causal":
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # Only `init_kwargs` is saved.
    return tokenizer


def _train_tokenizer(documents: Sequence[str], kind: str, vocab_size: int) -> PreTrainedTokenizerBase:
    if vocab_size < MIN_VOCABULARY[kind]:
        raise ValueError(f"`vocab_size` is {vocab_size}. A {kind} tokenizer needs at least {MIN_VOCABULARY[kind]}.")
    specials = SPECIAL_TOKENS | ({"unk_token": UNKNOWN_WORD} if kind == "word" else {})
    backend = (_word_tokenizer if kind == "word" else _bpe_tokenizer)(documents, vocab_size, list(specials.values()))
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<eos>", model_input_names=names, **specials)


def _bpe_tokenizer(documents: Sequence[str], vocab_size: int, specials: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_lines(documents), trainer)
    return tokenizer


def _word_tokenizer(documents: Sequence[str], vocab_size: int, specials: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
    # Each word decodes with a leading space, since pipelines append the new text directly to the prompt.
    tokenizer.decoder = decoders.Replace(Regex(r"\A(?=\S)"), " ")
    trainer = trainers.WordLevelTrainer(vocab_size=vocab_size, show_progress=False)
    tokenizer.train_from_iterator(_lines(documents), trainer)
    # The ids are assigned here, because the trainer leaves a gap if the text has a special token, such as PTB's <unk>.
    by_frequency = sorted(counted := tokenizer.get_vocab(), key=counted.__getitem__)
    words = list(dict.fromkeys([*specials, *by_frequency]))[:vocab_size]
    tokenizer.model = models.WordLevel({word: index for index, word in enumerate(words)}, UNKNOWN_WORD)
    return tokenizer


def _lines(documents: Sequence[str]) -> Iterator[str]:
    """Splits documents into lines, since the trainer parallelises over its inputs and holds several copies of each."""
    return (line for document in documents for line in document.splitlines(keepends=True))
