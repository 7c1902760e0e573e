"""Which way a language goes into the LLM, and which way it comes out."""

from typing import NamedTuple

from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.vocabularies import EncoderVocabulary
from ..text.languages import is_english, match_code

MAPPINGS, CASCADE, DIRECT = ROUTES = ("mappings", "cascade", "direct")
SIDES = ("input", "output")


class RoutePlan(NamedTuple):
    """One pair of languages, and the route on each side of the LLM."""

    source: str
    target: str
    input: str
    output: str

    @property
    def name(self) -> str:
        """`cascade`, or `cascade/mappings` where the sides differ. English, which needs no route, does not count."""
        if is_english(self.target):
            return self.input
        if self.input == self.output or (is_english(self.source) and self.input == DIRECT):
            return self.output
        return f"{self.input}/{self.output}"

    @property
    def skips_english(self) -> bool:
        return self.input == self.output == DIRECT and not is_english(self.target)


class Router:
    """Follows `forced`, which is a route or `input/output`; or else what training chose for this task."""

    def __init__(self, config: XBridgeConfig, processor: XBridgeProcessor, task: str, forced: str | None = None):
        self.config, self.processor, self.chosen = config, processor, config.routes.get(task, {})
        parts = [] if forced is None else str(forced).split("/")
        if len(parts) > len(SIDES) or not set(parts) <= {*ROUTES, "auto"}:
            raise ValueError(f"`route` is {forced!r}. Use one of {ROUTES}, or one a side, as in 'cascade/mappings'.")
        self.forced = {side: part for side, part in zip(SIDES, parts * 2, strict=False) if part != "auto"}

    def way(self, source: str, target: str) -> RoutePlan:
        return RoutePlan(source, target, self.route("input", source), self.route("output", target))

    def offered(self, side: str) -> list[str]:
        """The routes that these backbones make possible."""
        has_translator = self.config.translator_config is not None
        if side == "input":
            reads = has_translator and self.processor.translator_vocabulary.reads_its_languages
            return [route for route in ROUTES if route != CASCADE or reads]
        return [MAPPINGS] * self.config.has_decoder + [CASCADE] * has_translator + [DIRECT]

    def route(self, side: str, language: str) -> str:
        chosen, offered = self.chosen.get(side, {}), self.offered(side)
        route = self.forced.get(side) or chosen.get(match_code(language, tuple(chosen)))
        if route is None:
            route = self.config.default_route if self.config.default_route in offered else self._fallback(offered)
        if is_english(language) and (side == "output" or route != MAPPINGS):
            return DIRECT
        if route not in offered:
            raise ValueError(f"This bridge's backbones have no {route} route on the {side} side. Use one of {offered}.")
        self._check_language(side, route, language)
        return route

    def _fallback(self, offered: list[str]) -> str:
        """Untrained mappings would give noise, where the bare LLM at least reads the text."""
        return next(route for route in offered if route != MAPPINGS or self.config.has_trained_encoder_mapping)

    def can_take(self, side: str, route: str, language: str) -> bool:
        """English is left out, since it needs no route."""
        if route not in self.offered(side) or is_english(language):
            return False
        try:
            self._check_language(side, route, language)
        except ValueError:
            return False
        return True

    def _check_language(self, side: str, route: str, language: str) -> None:
        if route == DIRECT:  # any language that has a name
            EncoderVocabulary.source_code(self.processor.encoder_vocabulary, language)
        elif (side, route) == ("input", MAPPINGS):
            self.processor.encoder_vocabulary.source_code(language)
        else:
            self.processor.translator_vocabulary.target_code(language)
