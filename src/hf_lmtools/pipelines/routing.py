"""Chooses the route by which each language goes into the LLM, and the route by which it comes out."""

from typing import NamedTuple

from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..text.languages import checked_tag, is_english, match_code

MAPPINGS, CASCADE, DIRECT = ROUTES = ("mappings", "cascade", "direct")
SIDES = ("input", "output")


class RoutePlan(NamedTuple):
    """Holds a pair of languages, and the route on the input side and on the output side of the LLM."""

    source: str
    target: str
    input: str
    output: str

    @property
    def name(self) -> str:
        """Returns a name such as `cascade`, or `cascade/mappings` if the sides differ.

        A side that passes English through unchanged is left out.
        """
        if is_english(self.target):
            return self.input
        if self.input == self.output or (is_english(self.source) and self.input == DIRECT):
            return self.output
        return f"{self.input}/{self.output}"

    @property
    def skips_english(self) -> bool:
        """Returns whether the LLM reads the raw text and writes a foreign language, with no English in between."""
        return self.input == self.output == DIRECT and not is_english(self.target)


class Router:
    """Chooses routes. It follows `forced`, which is a route or `input/output`, or else the choice from training."""

    def __init__(self, config: XBridgeConfig, processor: XBridgeProcessor, task: str, forced: str | None = None):
        self.config, self.processor, self.chosen = config, processor, config.routes.get(task, {})
        parts = [] if forced is None else str(forced).split("/")
        if len(parts) > len(SIDES) or not set(parts) <= {*ROUTES, "auto"}:
            raise ValueError(f"`route` is {forced!r}. Use one of {ROUTES}, or a pair such as 'cascade/mappings'.")
        self.forced = {side: part for side, part in zip(SIDES, parts * 2, strict=False) if part != "auto"}

    def plan(self, source: str, target: str) -> RoutePlan:
        """Returns the routes for a pair of languages."""
        return RoutePlan(source, target, self.route("input", source), self.route("output", target))

    def available(self, side: str) -> list[str]:
        """Returns the routes that the bridge's backbones support on one side."""
        has_translator = self.config.translator_config is not None
        if side == "input":
            reads = has_translator and self.processor.translator_vocabulary.reads_its_languages
            return [route for route in ROUTES if route != CASCADE or reads]
        return [MAPPINGS] * self.config.has_decoder + [CASCADE] * has_translator + [DIRECT]

    def route(self, side: str, language: str) -> str:
        """Returns the route for a language on one side, and raises if that route cannot handle the language."""
        chosen, available = self.chosen.get(side, {}), self.available(side)
        route = self.forced.get(side) or chosen.get(match_code(language, tuple(chosen)))
        if route is None:
            route = self.config.default_route if self.config.default_route in available else self._fallback(available)
        if is_english(language) and (side == "output" or route != MAPPINGS):
            return DIRECT
        if route not in available:
            raise ValueError(f"This bridge has no {route} route on the {side} side. Use one of {available}.")
        self._check_language(side, route, language)
        return route

    def _fallback(self, available: list[str]) -> str:
        """Returns the first usable route. An untrained mapping gives noise, whereas the bare LLM can read the text."""
        return next(route for route in available if route != MAPPINGS or self.config.has_trained_encoder_mapping)

    def can_take(self, side: str, route: str, language: str) -> bool:
        """Returns whether a route can handle a language. It is `False` for English, which needs no route."""
        if route not in self.available(side) or is_english(language):
            return False
        try:
            self._check_language(side, route, language)
        except ValueError:
            return False
        return True

    def _check_language(self, side: str, route: str, language: str) -> None:
        if route == DIRECT:  # The LLM gets any valid language, whether or not the translator has it.
            checked_tag(language)
        elif (side, route) == ("input", MAPPINGS):
            self.processor.encoder_vocabulary.source_code(language)
        else:
            self.processor.translator_vocabulary.target_code(language)
