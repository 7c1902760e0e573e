"""Chooses the template, the metadata and the fields of a model's card."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from huggingface_hub.repocard_data import eval_results_to_model_index

from ..models.lmtools.modeling_lmtools import LMToolsForSequenceClassification, LMToolsWithHead
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..text.languages import ENGLISH, as_tag, is_english, language_name, parse_tag
from .cards import Card
from .licences import choose_licence, credits_of
from .results import Table

Description = tuple[str, dict[str, Any], dict[str, Any]]
"""The template's file name, the card's metadata, and the template's fields."""


def card_for(
    model: Any,
    processor: Any,
    name: str,
    tables: list[Table],
    licence: str | None,
    tags: Sequence[str],
    token: str | bool | None,
) -> Card:
    config, base = model.config, model.get_base_model() if hasattr(model, "get_base_model") else model
    is_bridge = isinstance(config, XBridgeConfig)
    credits = credits_of(config, token) if is_bridge else []
    template, metadata, fields = _bridge(config, processor) if is_bridge else _small_model(base, processor)
    bases = list(dict.fromkeys(credit.hub_id for credit in credits if credit.hub_id))
    if base.has_adapter:
        template, bases = "adapter.md", [base.name_or_path]
    index = [entry for table in tables for entry in table.index]
    metadata |= {
        "library_name": "peft" if base.has_adapter else "transformers",
        "tags": ["hf-lmtools", config.model_type, *tags],
        "model-index": eval_results_to_model_index(name, index) if index else None,
    }
    if bases:  # Without a stated relation, the Hub shows a model with several bases as a merge.
        metadata |= {"base_model": bases, "base_model_relation": "adapter"}
    fields |= {"config": config, "credits": credits, "tables": tables, "bases": bases}
    return Card(template, metadata, fields, partial(choose_licence, credits, licence))


def _bridge(config: XBridgeConfig, processor: Any) -> Description:
    languages = {tag: found.language for tag in (ENGLISH, *config.languages) if (found := parse_tag(as_tag(tag)))}
    translates = "answer" not in config.routes if processor is None else processor.task == "translate"
    targets = [tag for tag in languages if config.has_decoder and not is_english(tag)]
    metadata = {
        "pipeline_tag": "translation" if translates else "text-generation",
        "language": list(dict.fromkeys(languages.values())),
    }
    fields = {
        "auto_class": "AutoModel",
        "translates": translates,
        "instruction": "" if processor is None else processor.instruction,
        "languages": [language_name(as_tag(tag)) for tag in languages if not is_english(tag)],
        "tgt_lang": (targets or [ENGLISH])[0],
    }
    return "xbridge.md", metadata, fields


def _small_model(model: Any, tokenizer: Any) -> Description:
    objective = model.config.objective
    if isinstance(model, LMToolsForSequenceClassification):
        auto_class, task = "AutoModelForSequenceClassification", "text-classification"
    elif not isinstance(model, LMToolsWithHead):
        auto_class, task = "AutoModel", "feature-extraction"
    else:
        auto_class = "AutoModelForCausalLM" if objective == "causal" else "AutoModelForMaskedLM"
        task = "fill-mask" if objective == "masked" else "text-generation"
    fields = {"auto_class": auto_class, "task": task, "has_tokenizer": tokenizer is not None}
    return "lmtools.md", {"pipeline_tag": task}, fields | {"parameters": f"{model.num_parameters():,}"}
