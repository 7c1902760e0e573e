"""Describes a model in a card, and keeps the text and metadata that its owner added on the Hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import CardData, RepoCard
from huggingface_hub.repocard_data import eval_results_to_model_index
from markupsafe import Markup

from .._version import __version__
from ..models.lmtools.modeling_lmtools import LMToolsForSequenceClassification, LMToolsWithHead
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..text.languages import ENGLISH, as_tag, is_english, language_name, parse_tag
from .licences import Credit, choose_licence, credits_of
from .results import Table

TEMPLATES = Path(__file__).parents[1] / "model_cards"
BEGIN, END = "<!-- hf-lmtools rewrites this card from here -->", "<!-- to here, and keeps the rest -->"
MARKUP = re.compile(r"[\\`*_\[\]<>|#!&~$]")


def as_text(value: Any) -> str:
    """Puts a value on one line and escapes Markdown and HTML in it, unless it is marked as `Markup`."""
    return value if isinstance(value, Markup) else MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, finalize=as_text, trim_blocks=True
)
ENVIRONMENT.filters |= {"python": lambda value: Markup(repr(value)), "verbatim": Markup}


@dataclass
class Card:
    """A card to be rendered. Its fields are escaped, unless the template filters them with `python` or `verbatim`."""

    template: str
    metadata: dict[str, Any]
    """The YAML header. A value of `None` removes that entry from the repository's earlier card."""
    fields: dict[str, Any]
    credits: list[Credit] = field(default_factory=list)
    """A bridge's backbones. Their licences restrict the `license` in `metadata`, and stand in if it is `None`."""

    def render(self, repo_id: str, earlier: RepoCard | None = None) -> str:
        """Returns the README. The text of `earlier` outside the two marker comments is kept."""
        earlier = earlier or RepoCard("---\n{}\n---\n")
        metadata = earlier.data.to_dict() | self.metadata
        metadata["license"] = choose_licence(self.credits, self.metadata["license"], earlier.data.get("license"))
        metadata["tags"] = list(dict.fromkeys([*self.metadata["tags"], *(earlier.data.get("tags") or ())]))
        body = ENVIRONMENT.get_template(self.template).render(repo_id=repo_id, version=__version__, **self.fields)
        before, after = earlier.text.partition(BEGIN)[0], earlier.text.partition(END)[2]
        parts = (f"---\n{CardData(**metadata).to_yaml()}\n---", before, BEGIN, body, END, after)
        return "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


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
    card = _bridge(config, processor, token) if isinstance(config, XBridgeConfig) else _small_model(base, processor)
    bases = list(dict.fromkeys(credit.hub_id for credit in card.credits if credit.hub_id))
    if base.has_adapter:
        card.template, bases = "adapter.md", [base.name_or_path]
    index = [entry for table in tables for entry in table.index]
    card.metadata |= {
        "library_name": "peft" if base.has_adapter else "transformers",
        "tags": ["hf-lmtools", config.model_type, *tags],
        "model-index": eval_results_to_model_index(name, index) if index else None,
    }
    if bases:  # Without a stated relation, the Hub shows a model with several bases as a merge.
        card.metadata |= {"base_model": bases, "base_model_relation": "adapter"}
    card.metadata["license"] = licence
    card.fields |= {"config": config, "credits": card.credits, "tables": tables, "bases": bases}
    return card


def _bridge(config: XBridgeConfig, processor: Any, token: str | bool | None) -> Card:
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
    return Card("xbridge.md", metadata, fields, credits_of(config, token))


def _small_model(model: Any, tokenizer: Any) -> Card:
    objective = model.config.objective
    if isinstance(model, LMToolsForSequenceClassification):
        auto_class, task = "AutoModelForSequenceClassification", "text-classification"
    elif not isinstance(model, LMToolsWithHead):
        auto_class, task = "AutoModel", "feature-extraction"
    else:
        auto_class = "AutoModelForCausalLM" if objective == "causal" else "AutoModelForMaskedLM"
        task = "fill-mask" if objective == "masked" else "text-generation"
    fields = {"auto_class": auto_class, "task": task, "has_tokenizer": tokenizer is not None}
    return Card("lmtools.md", {"pipeline_tag": task}, fields | {"parameters": f"{model.num_parameters():,}"})
