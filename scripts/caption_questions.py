"""Builds a task from Multi30k that a small LLM can do: read two captions, and name the colour of an object."""

import random
import re

from hf_lmtools import Suite
from hf_lmtools.metrics.score import Proportion

INSTRUCTION = "Answer the question about the text briefly."
# Each colour maps to its German stem, since German adjectives are inflected.
COLOURS = {"red": "rot", "blue": "blau", "green": "grün", "yellow": "gelb", "black": "schwarz", "white": "weiß"}
COLOURS |= {"brown": "braun", "gray": "grau", "orange": "orange"}
THINGS = {"shirt": "das Hemd", "dog": "der Hund", "hat": "der Hut", "jacket": "die Jacke", "dress": "das Kleid"}
THINGS |= {"coat": "der Mantel", "helmet": "der Helm", "car": "das Auto", "ball": "der Ball", "suit": "der Anzug"}
THINGS |= {"sweater": "der Pullover", "vest": "die Weste", "skirt": "der Rock", "wall": "die Wand"}
THINGS |= {"t-shirt": "das T-Shirt", "top": "das Oberteil", "uniform": "die Uniform", "bag": "die Tasche"}
_COLOUR = "|".join(COLOURS)
COLOURED_THING = re.compile(rf"(?<!and )(?<![\w-])({_COLOUR}) ({'|'.join(THINGS)})\b")


def _facts(corpus):
    """Yields both captions, the colour and the object, wherever both name that object with one colour.

    The German captions are Multi30k's human translations.
    """
    for english, german in zip(corpus.english, corpus.sources["de"], strict=True):
        for colour, thing in COLOURED_THING.findall(english.lower()):
            is_in_german = THINGS[thing].split()[1].lower() in german.lower() and COLOURS[colour] in german.lower()
            if is_in_german and english.lower().count(thing) == 1:
                yield english, german, colour, thing


def questions(corpus):
    """Yields the English request, the German one, the colour and the object.

    Each request has a second caption with another object in another colour, so copying any colour word is not enough.
    """
    facts, rng = list(_facts(corpus)), random.Random(0)
    for *captions, colour, thing in facts:
        other = rng.choice([each for each in facts if each[2] != colour and thing not in each[0].lower()])
        english, german = map(" ".join, zip(*rng.sample([captions, other[:2]], 2), strict=True))
        yield f"{english} What color is the {thing}?", f"{german} Welche Farbe hat {THINGS[thing]}?", colour, thing


def training_rows(corpus):
    """Returns task rows with German requests and English answers. The translator adds the German answers."""
    return [
        {"source": german, "src_lang": "de", "english": f"The {thing} is {colour}."}
        for _, german, colour, thing in questions(corpus)
    ]


def suites(corpus):
    english, german, colours, _ = map(list, zip(*questions(corpus), strict=True))
    return [Suite("de", german, {"en": colours, "de": colours}), Suite("en", english, {"en": colours})]


def first_colour(outputs, references, language):
    """Scores the first colour in each output. Either language counts, since the bare LLM may answer in the other."""
    names = {"grey": "gray"} | {name: colour for colour, stem in COLOURS.items() for name in (colour, stem)}
    found = (re.search(rf"\b({'|'.join(names)})", output.lower()) for output in outputs)
    marks = [bool(match) and names[match[1]] == wanted for match, wanted in zip(found, references, strict=True)]
    return Proportion.mean_of(marks, "answer:first-colour")
