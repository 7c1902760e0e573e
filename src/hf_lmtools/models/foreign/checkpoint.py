"""Turns another project's diffusion checkpoint into a native Transformers model and tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE

from ..common.loading import find_file
from .conventions import CONFIG_FIELD, Conventions, Overrides
from .families import FAMILIES, Family, Fields, check_is_scorable, check_required
from .stored_weights import StoredWeights


def config_fields(source: str | Path) -> Fields:
    """Returns the raw config.json of a model id or a folder, or an empty dict if there is none."""
    return PreTrainedConfig.get_config_dict(source)[0]


@contextmanager
def reporting_missing_fields(source: str) -> Iterator[None]:
    """Turns a `KeyError` from reading the config of `source` into an error that names the missing field."""
    try:
        yield
    except KeyError as name:
        raise ValueError(f"The config.json of {source} lacks {name}. Restore it from the original.") from name


class ForeignCheckpoint:
    """Represents an unconverted checkpoint of one of the known `FAMILIES`."""

    def __init__(self, source: str, family: Family, fields: Fields) -> None:
        self.source, self.family, self.fields = source, family, fields
        check_required(source, fields, family.required)
        self._native_fields = family.config(fields)
        self._block_size = self._native_fields.pop("block_size", None)
        self._default_tokenizer = self._native_fields.pop("tokenizer", None)

    @classmethod
    def find(cls, source: str | Path) -> Self | None:
        """Identifies a checkpoint without reading weights. Returns `None` if it is unknown or already converted."""
        source, fields = str(source), config_fields(source)
        check_is_scorable(source, fields)
        with reporting_missing_fields(source):
            for family in () if CONFIG_FIELD in fields else FAMILIES:
                if fields.get("model_type") in family.model_types and family.applies(source, fields):
                    return cls(source, family, fields)
        return None

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Loads the tokenizer, or returns `None` if the checkpoint neither holds nor implies one."""
        if not find_file(self.source, TOKENIZER_CONFIG_FILE):
            return self._default_tokenizer and AutoTokenizer.from_pretrained(self._default_tokenizer)
        # An empty config keeps Transformers from asking for the checkpoint's own config class.
        options = {"tokenizer_type": self.family.tokenizer_type, "config": PreTrainedConfig()}
        tokenizer = AutoTokenizer.from_pretrained(self.source, **options, trust_remote_code=False)
        tokenizer.init_kwargs.pop("auto_map", None)  # Otherwise a saved copy would point to missing remote code.
        return tokenizer

    def conventions(self, overrides: Overrides, tokenizer: Any = None) -> Conventions:
        """Combines the family's conventions with the user's, so that a missing option fails before the weights load."""
        mask_id = self._native_fields.get("mask_token_id")
        if mask_id is None and overrides.mask_token_id is None and tokenizer is None:
            tokenizer = self.tokenizer()
        own = replace(self.family.conventions, block_size=self._block_size, mask_token_id=mask_id)
        return own.completed(overrides, None if tokenizer is None else self._default_mask_id(tokenizer))

    def _default_mask_id(self, tokenizer: Any) -> int | None:
        """Returns the tokenizer's mask id, or the extra id that MDLM's code appends to a vocabulary without one."""
        if tokenizer.mask_token_id is None and self._native_fields["vocab_size"] == len(tokenizer) + 1:
            return len(tokenizer)
        return tokenizer.mask_token_id

    def model(self, conventions: Conventions, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
        """Reads the weights into the native class, and records `conventions` in its config."""
        model_class = getattr(transformers, self.family.native_class)
        config = model_class.config_class(**self._native_fields | {"is_causal": False, "use_cache": False})
        if conventions.mask_token_id not in range(config.vocab_size):
            raise ValueError(
                f"The mask token's id is {conventions.mask_token_id}, but {self.source} has {config.vocab_size} "
                "tokens. Pass the right `mask_token_id`."
            )
        conventions.record_in(config)
        stored = StoredWeights(self.source)
        with torch.device("meta"):
            native = model_class(config)
        weights = self.family.weights(stored, native, self.fields)
        stored.check_none_left()
        model = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
        model.name_or_path = model.config.name_or_path = self.source
        return model
