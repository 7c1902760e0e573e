"""Writes docs/api.md from the signatures and docstrings of `hf_lmtools.__all__`. Run it after changing either.

It reads the source without importing it, so the page does not depend on the installed versions of other libraries.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/api.md"
LINE_LENGTH = 120
INTRODUCTION = """# API reference

Every name here can be imported from `hf_lmtools`. Methods that a class inherits from Transformers or PyTorch are
documented there. In the examples, `corpus/train.en`, `corpus/train.de` and `corpus/train.fr` are your own parallel
text, with one sentence per line, and `text.txt` is your own text file.

This page is generated from the docstrings by `python scripts/api_reference.py`, so edit those and not this file.

<!-- fmt:off -->"""
# Each part lists its subpackages. A name belongs to the longest one that its module is in.
PARTS = {
    "The bridge": ("models.xbridge", "pipelines", "text"),
    "Training and evaluating a bridge": ("training.xbridge", "evaluation", "data"),
    "The small model family": ("models.lmtools",),
    "Training a small model": ("training.lm", "data.documents", "data.packed_text", "data.tokenization"),
    "Likelihood": ("likelihood", "metrics", "training.likelihood_callback"),
    "Publishing and converting": ("hub", "convert"),
}
SECTION_TITLES = {"parameters": "Arguments", "other parameters": "Keyword arguments"}
PARSER_OPTIONS = {"warnings": False, "returns_multiple_items": False}
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def public_objects() -> dict[str, griffe.Object]:
    """Returns the classes, functions and modules in `__all__` by name."""
    package = griffe.load("hf_lmtools", search_paths=[ROOT / "src"], try_relative_path=False, allow_inspection=False)
    objects = {name: _resolved(package[name]) for name in map(str, package.exports)}
    return {name: each for name, each in objects.items() if not each.is_attribute}


def sections(item: griffe.Object) -> list[griffe.DocstringSection]:
    return item.docstring.parse("google", **PARSER_OPTIONS) if item.docstring else []


def functions(item: griffe.Object) -> dict[str, griffe.Function]:
    """Returns a module's public functions, or those methods of a class that are meant for users.

    A method is meant for users if its docstring has a section such as `Args:` or `Returns:`. That leaves out the hooks
    that only Transformers or this package calls, which have a plain docstring or none.
    """
    if item.is_module:
        return {name: each for name, each in item.functions.items() if not each.is_alias and not name.startswith("_")}
    return {
        name: member
        for name, member in _members(item).items()
        if member.is_function and any(section.kind.value != "text" for section in sections(member))
    }


def parameters(item: griffe.Object) -> list[griffe.Parameter]:
    """Returns a function's parameters without `self`, or a class's constructor arguments."""
    if item.is_class and "__init__" not in item.all_members:  # Configs and named tuples declare fields instead.
        fields = [each for each in _members(item).values() if each.is_attribute and "property" not in each.labels]
        return [
            griffe.Parameter(each.name, annotation=each.annotation, default=each.value)
            for each in fields
            if each.annotation and "instance-attribute" in each.labels
        ]
    return [] if item.is_module else [each for each in item.parameters if each.name not in ("self", "cls")]


def attributes(item: griffe.Object) -> dict[str, str]:
    """Returns the docstrings of a class's fields and properties, leaving out those of the Hub and PEFT mixins."""
    return {
        name: text
        for name, member in _members(item).items()
        if member.is_attribute and (text := _description(member)) and ".models.common." not in member.path
        if "property" in member.labels or name in [each.name for each in parameters(item)]
    }


def _description(attribute: griffe.Attribute) -> str | None:
    """Returns a field's docstring or, for a training argument, the help text in its `option(...)`."""
    if attribute.docstring:
        return attribute.docstring.value
    return ast.literal_eval(str(attribute.value.arguments[1])) if _is_option(attribute.value) else None


def _is_option(value: object) -> bool:
    return isinstance(value, griffe.ExprCall) and str(value.function) == "option"


def render() -> str:
    """Returns the whole page."""
    objects, parts = public_objects(), {title: [] for title in PARTS}
    for name, item in objects.items():
        parts[_part_of(item)].append(name)
    index = [f"| {_link(title, title)} | {', '.join(map(_link, names))} |" for title, names in parts.items()]
    blocks, first_headings = [INTRODUCTION, "\n".join(["| Part | Names |", "|---|---|", *index])], {}
    for title, names in parts.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += [f"### `{name}`", *_describe(name, objects[name])]
            # A method that several classes inherit is described under the first, and the others link to it.
            methods = functions(objects[name])
            shared = {key: first_headings[each.path] for key, each in methods.items() if each.path in first_headings}
            if shared:
                blocks.append(f"It also has {', '.join(_link(to, f'`{key}`') for key, to in shared.items())}.")
            for key, method in methods.items():
                if key not in shared:
                    first_headings[method.path] = f"{name}.{key}"
                    blocks += [f"#### `{name}.{key}`", *_describe(key, method)]
    return "\n\n".join(blocks) + "\n"


def _resolved(item: griffe.Object | griffe.Alias) -> griffe.Object:
    return item.final_target if item.is_alias else item


def _members(item: griffe.Object) -> dict[str, griffe.Object]:
    """Returns a class's public members, including those that it inherits from classes of this package."""
    members = item.members | item.inherited_members if item.is_class else {}
    return {name: _resolved(each) for name, each in members.items() if name == "__call__" or not name.startswith("_")}


def _part_of(item: griffe.Object) -> str:
    prefixes = {f"hf_lmtools.{prefix}.": title for title, prefixes in PARTS.items() for prefix in prefixes}
    if not (matches := [prefix for prefix in prefixes if item.path.startswith(prefix)]):
        raise ValueError(f"{item.path} is in no part of the reference. Add its subpackage to PARTS.")
    return prefixes[max(matches, key=len)]


def _link(heading: str, text: str | None = None) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text or f'`{heading}`'}](#{anchor})"


def _describe(name: str, item: griffe.Object) -> Iterator[str]:
    if not item.is_module:
        yield f"```python\n{_signature(name, item)}\n```"
    for section in sections(item):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "admonition":  # `Example:` is parsed as one of these.
            yield f"**{section.title}**\n\n{section.value.contents}"
        elif kind in ("returns", "yields"):
            (result,) = section.value
            yield f"**{kind.capitalize()}:** {f'{result.name}: ' if result.name else ''}{result.description}"
        else:
            items = [(each.annotation if kind == "raises" else each.name, each.description) for each in section.value]
            yield _bullets(SECTION_TITLES.get(kind, kind.capitalize()), items)
    if documented := attributes(item):
        yield _bullets("Fields and properties", documented.items())


def _bullets(title: str, items: Iterable[tuple[object, str]]) -> str:
    lines = (f"- `{name}`: " + text.replace("\n", "\n  ") for name, text in items)
    return "\n".join([f"**{title}**\n", *lines])


def _signature(name: str, item: griffe.Object) -> str:
    words, has_star = [], False
    for each in parameters(item):
        if each.kind is griffe.ParameterKind.keyword_only and not has_star:
            words.append("*")
        has_star |= each.kind in (griffe.ParameterKind.var_positional, griffe.ParameterKind.keyword_only)
        word = STARS.get(each.kind, "") + each.name + (f": {each.annotation}" if each.annotation else "")
        default = each.default.arguments[0] if _is_option(each.default) else each.default
        words.append(word if default is None or each.kind in STARS else f"{word} = {default}")
    result = f" -> {item.returns}" if item.is_function and item.returns else ""
    line = f"{name}({', '.join(words)}){result}"
    return line if len(line) <= LINE_LENGTH else "\n    ".join([f"{name}(", *(f"{w}," for w in words)]) + f"\n){result}"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
