"""A task that a small LLM can do: say what colour a thing in two captions has. Built on Multi30k."""

import random
import re

from hf_lmtools import Suite
from hf_lmtools.metrics.score import Share

INSTRUCTION = "Answer the question about the text briefly."
# Each colour's German stem.
COLOURS = {"red": "rot", "blue": "blau", "green": "grün", "yellow": "gelb", "black": "schwarz", "white": "weiß"}
COLOURS |= {"brown": "braun", "gray": "grau", "orange": "orange"}
THINGS = {"shirt": "das Hemd", "dog": "der Hund", "hat": "der Hut", "jacket": "die Jacke", "dress": "das Kleid"}
THINGS |= {"coat": "der Mantel", "helmet": "der Helm", "car": "das Auto", "ball": "der Ball", "suit": "der Anzug"}
THINGS |= {"sweater": "der Pullover", "vest": "die Weste", "skirt": "der Rock", "wall": "die Wand"}
THINGS |= {"t-shirt": "das T-Shirt", "top": "das Oberteil", "uniform": "die Uniform", "bag": "die Tasche"}
_COLOUR = "|".join(COLOURS)
COLOURED_THING = re.compile(rf"(?<!and )(?<![\w-])({_COLOUR}) ({'|'.join(THINGS)})\b")


def _facts(corpus):
    """Each thing that a caption names once, with one colour, in both languages. The German captions are people's."""
    for english, german in zip(corpus.english, corpus.sources["de"], strict=True):
        for colour, thing in COLOURED_THING.findall(english.lower()):
            is_in_german = THINGS[thing].split()[1].lower() in german.lower() and COLOURS[colour] in german.lower()
            if is_in_german and english.lower().count(thing) == 1:
                yield english, german, colour, thing


def questions(corpus):
    """Yields the English request, the German one, the colour and the thing.

    A second caption, before or after, has another thing in another colour, so that naming any colour will not do.
    """
    facts, chance = list(_facts(corpus)), random.Random(0)
    for *captions, colour, thing in facts:
        other = chance.choice([each for each in facts if each[2] != colour and thing not in each[0].lower()])
        english, german = map(" ".join, zip(*chance.sample([captions, other[:2]], 2), strict=True))
        yield f"{english} What color is the {thing}?", f"{german} Welche Farbe hat {THINGS[thing]}?", colour, thing


def training_rows(corpus):
    """The translator makes the German answers."""
    return [
        {"source": german, "src_lang": "de", "english": f"The {thing} is {colour}."}
        for _, german, colour, thing in questions(corpus)
    ]


def suites(corpus):
    english, german, colours, _ = map(list, zip(*questions(corpus), strict=True))
    return [Suite("de", german, {"en": colours, "de": colours}), Suite("en", english, {"en": colours})]


def first_colour(outputs, references, language):
    """Takes either language, so that the bare LLM is not marked down for answering in the other."""
    names = {"grey": "gray"} | {name: colour for colour, stem in COLOURS.items() for name in (colour, stem)}
    found = (re.search(rf"\b({'|'.join(names)})", output.lower()) for output in outputs)
    marks = [bool(match) and names[match[1]] == wanted for match, wanted in zip(found, references, strict=True)]
    return Share.mean_of(marks, "answer:first-colour")
