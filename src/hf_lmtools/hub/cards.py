"""Renders a model card from a template, and keeps the text and metadata that its owner added on the Hub."""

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
    choose_licence: Callable[[str | None], str | None]
    """Takes the earlier card's licence, if there is one, and returns the licence to state."""

    def render(self, repo_id: str, earlier: RepoCard | None = None) -> str:
        """Returns the README. The text of `earlier` outside the two marker comments is kept."""
        earlier = earlier or RepoCard("---\n{}\n---\n")
        metadata = earlier.data.to_dict() | self.metadata
        metadata["license"] = self.choose_licence(earlier.data.get("license"))
        metadata["tags"] = list(dict.fromkeys([*self.metadata["tags"], *(earlier.data.get("tags") or ())]))
        body = ENVIRONMENT.get_template(self.template).render(repo_id=repo_id, version=__version__, **self.fields)
        before, after = earlier.text.partition(BEGIN)[0], earlier.text.partition(END)[2]
        parts = (f"---\n{CardData(**metadata).to_yaml()}\n---", before, BEGIN, body, END, after)
        return "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"
