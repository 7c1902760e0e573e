"""`hf-lmtools quickstart`: trains a bridge, reloads it, and compares it with the translator alone."""

import json
from importlib.resources import as_file, files

from jsonargparse import ArgumentParser, Namespace
from tabulate import tabulate
from transformers import AutoModel, AutoProcessor, logging

from ..data.corpus import Corpus, read_corpus
from ..training.xbridge.comparison import compare_with_plain_translation
from ..training.xbridge.recipe import Recipe
from ..training.xbridge.run import train_bridge
from . import train_xbridge

SHOWN_SENTENCES = 3


def parser() -> ArgumentParser:
    parser = train_xbridge.parser()
    parser.description = "Train a bridge, reload it, and compare it with the translator alone."
    return parser


def run(args: Namespace) -> str:
    logging.set_verbosity_error()  # Loading only Flan-T5's encoder would log a report on its unused decoder.
    recipe = train_xbridge.recipe_from(args)
    held_out = _held_out_text(recipe, train_bridge(recipe).validation)
    model, processor = AutoModel.from_pretrained(recipe.output_dir), AutoProcessor.from_pretrained(recipe.output_dir)
    directions = compare_with_plain_translation(model, processor, held_out)
    if args.json:
        return json.dumps([vars(direction) for direction in directions], ensure_ascii=False)

    source = directions[0].source
    lines = []
    for index, text in enumerate(held_out.sources[source][:SHOWN_SENTENCES]):
        outputs = (f" -> {each.target}: {each.outputs[index]}" for each in directions if each.source == source)
        lines += [f"    {source}: {text}", *outputs, ""]
    rows = [
        (f"{each.source} -> {each.target}", each.chrf, each.plain_chrf, each.plain_chrf and each.chrf / each.plain_chrf)
        for each in directions
    ]
    headers = (f"chrF, {len(held_out)} held-out sentences", "bridge", "plain translation", "share")
    table = tabulate(rows, headers, floatfmt=("", ".1f", ".1f", ".0%"), missingval="-")
    return "\n".join([*lines, table, "", f"The bridge is in {recipe.output_dir}"])


def _held_out_text(recipe: Recipe, validation: Corpus) -> Corpus:
    """Returns the sentences to score.

    A run without data validates on the translator's own output, which would favour the translator in the comparison.
    The sentences that ship with the package are used instead.
    """
    if recipe.data is None and recipe.validation_data is None:
        with as_file(files("hf_lmtools.data") / "everyday_sentences.tsv") as path:
            everyday = read_corpus(path, list(validation.sources))
        if everyday.sources:
            return everyday
    if not validation:
        raise ValueError(f"The bridge is in {recipe.output_dir}, but no text was held out to score. Pass more data.")
    return validation
