"""Keeps this machine's paths and the user's token out of published files."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from ..models.xbridge.backbones import BackboneRecord

TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
MIN_TOKEN_LENGTH = 12  # A placeholder such as "test" is not a secret, and could occur in a file by chance.
ORIGIN_KEY = re.compile(r"_?name_or_path|\w+_file")
"""Matches the keys under which Transformers records where a config or tokenizer came from. Loading ignores them."""


def local_backbones(model: Any) -> list[str]:
    """Returns the roles of the backbones that are neither on the Hub nor bundled in the checkpoint."""
    records = {role: BackboneRecord(**fields) for role, fields in getattr(model.config, "backbones", {}).items()}
    return [role for role, record in records.items() if record.is_local and not record.bundled]


def check_loadable_by_others(model: Any, bundle_local: bool = False) -> None:
    """Raises if the model depends on a base model or a backbone that exists only on this machine."""
    if model.has_adapter:
        if not model.name_or_path or Path(model.name_or_path).exists():
            raise ValueError(
                f"This adapter's base model, {model.name_or_path or 'which has no name'}, exists only here. Publish "
                "it and load it by its Hub id, or call `merge_and_unload()` and publish the result."
            )
    elif not bundle_local and (roles := local_backbones(model)):
        raise ValueError(
            f"The {roles[0]}, {model.config.backbones[roles[0]]['name'] or 'which has no name'}, exists only here. "
            f"Load the bridge with `{roles[0]}` set to its Hub id, or upload its weights too with `bundle_local`."
        )


def remove_local_names(folder: Path) -> None:
    """Removes the local paths that loading does not need from every config in the folder."""
    for path in folder.rglob("*config.json"):
        config = _without_origins(json.loads(path.read_bytes()))
        for record in config.get("backbones", {}).values():
            if record["bundled"] and BackboneRecord(**record).is_local:
                record["name"] = None
        path.write_text(json.dumps(config, indent=2) + "\n")


def check_for_leaks(folder: Path, card: str, token: str | bool | None) -> None:
    """Raises if an access token or a local path remains, for example in a config field that the user added."""
    texts = {"the card": card}
    texts |= {path.name: path.read_text(encoding="utf-8") for path in folder.rglob("*.jinja")}
    for path in folder.rglob("*config.json"):
        name = path.relative_to(folder).as_posix()
        texts[name] = path.read_text()
        for key, value in _strings(json.loads(texts[name])):
            if Path(value).is_absolute() and len(Path(value).parts) > 2 and os.path.exists(value):  # noqa: PTH110
                raise ValueError(f"`{key}` in {name} would publish the local path {value}. Remove it, or use a Hub id.")
    secret = token if isinstance(token, str) else get_token() or ""
    for name, text in texts.items():
        plain = text.replace("\\_", "_")
        if TOKEN.search(plain) or (len(secret) >= MIN_TOKEN_LENGTH and secret in plain):
            raise ValueError(f"An access token would be published in {name}. Remove it from the settings or prompts.")


def _without_origins(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_origins(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and ORIGIN_KEY.fullmatch(key) and _is_path(value))
    }


def _is_path(value: str) -> bool:
    return bool(value) and (Path(value).is_absolute() or Path(value).exists())


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
