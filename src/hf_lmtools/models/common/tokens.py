"""Tokenises users' text so that a special token typed in it is treated as ordinary text."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


def encode_as_text(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Returns each text's ids, with no special tokens.

    A special token that is typed in a text is split into pieces. In a vocabulary of whole words it becomes unknown.
    """
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    rows, unknown = tokenizer(list(texts), **options, verbose=False)["input_ids"], tokenizer.unk_token_id
    specials = set() if unknown is None else set(tokenizer.all_special_ids) - {unknown}
    return [row if specials.isdisjoint(row) else [unknown if id in specials else id for id in row] for row in rows]


def added_special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before and after a text, such as BERT's [CLS] and [SEP]."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]
