"""The public docstrings are complete, their examples run, and docs/api.md is generated from them."""

import textwrap

import api_reference
import pytest

import hf_lmtools
from tests.examples import python_blocks, run_examples

OBJECTS = api_reference.public_objects()
METHODS = {  # A method that several classes inherit is checked once.
    method.path: (f"{name}.{key}", method)
    for name, item in OBJECTS.items()
    for key, method in api_reference.functions(item).items()
}
DOCUMENTED = OBJECTS | dict(METHODS.values())
WITH_EXAMPLES = [name for name, item in DOCUMENTED.items() if item.docstring and python_blocks(item.docstring.value)]


def test_the_page_is_up_to_date():
    assert OBJECTS.keys() == {*hf_lmtools.__all__} - {"__version__"}
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render()
    assert is_current, "Run `python scripts/api_reference.py`."


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_covers_the_arguments_and_the_result(name):
    item = DOCUMENTED[name]
    sections = api_reference.sections(item)
    assert sections and sections[0].kind.value == "text", "It has no summary."

    def listed(kind):
        return {each.name.lstrip("*") for section in sections if section.kind.value == kind for each in section.value}

    parameters = api_reference.parameters(item)
    names = {each.name for each in parameters}
    assert names <= listed("parameters") | listed("attributes") | api_reference.attributes(item).keys()
    if item.is_function:
        takes_any_keyword = any(each.kind.value == "variadic keyword" for each in parameters)
        assert takes_any_keyword or listed("parameters") <= names, "It describes an argument that does not exist."
        assert str(item.returns) == "None" or {"returns", "yields"} & {section.kind.value for section in sections}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_example_runs(name, backbones, tmp_path, monkeypatch):
    blocks = map(textwrap.dedent, python_blocks(DOCUMENTED[name].docstring.value))
    run_examples(blocks, backbones, tmp_path, monkeypatch)
