"""Fills a card's template, and keeps what its owner has added on the Hub."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import CardData, RepoCard
from markupsafe import Markup

from .._version import __version__

CARD_FILE = "README.md"
TEMPLATES = Path(__file__).parents[1] / "model_cards"
BEGIN, END = "<!-- hf-lmtools rewrites this card from here -->", "<!-- to here, and keeps the rest -->"
MARKUP = re.compile(r"[\\`*_\[\]<>|#!&~$]")


def as_text(value: Any) -> str:
    """On one line, with nothing that Markdown or HTML would act on."""
    return value if isinstance(value, Markup) else MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, finalize=as_text, trim_blocks=True
)
ENVIRONMENT.filters |= {"python": lambda value: Markup(repr(value)), "verbatim": Markup}


@dataclass
class Card:
    """A template's fields are written as plain text, unless it passes them through `python` or `verbatim`."""

    template: str
    metadata: dict[str, Any]
    """`None` removes what an earlier card said."""
    fields: dict[str, Any]
    choose_licence: Callable[[str | None], str | None]
    """Gets the earlier card's."""

    def render(self, repo_id: str, earlier: RepoCard | None = None) -> str:
        earlier = earlier or RepoCard("---\n{}\n---\n")
        metadata = earlier.data.to_dict() | self.metadata
        metadata["license"] = self.choose_licence(earlier.data.get("license"))
        metadata["tags"] = list(dict.fromkeys([*self.metadata["tags"], *(earlier.data.get("tags") or ())]))
        body = ENVIRONMENT.get_template(self.template).render(repo_id=repo_id, version=__version__, **self.fields)
        before, after = earlier.text.partition(BEGIN)[0], earlier.text.partition(END)[2]
        parts = (f"---\n{CardData(**metadata).to_yaml()}\n---", before, BEGIN, body, END, after)
        return "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"
