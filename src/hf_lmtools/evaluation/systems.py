"""Runs test sets through the chosen routes and through each route alone, and scores them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..metrics.answers import wrong_language
from ..metrics.score import Metric
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.routing import ROUTES, RoutePlan, Router
from ..text.detection import is_detectable
from ..text.languages import ENGLISH, is_english, match_code
from .scoring import References, ScoredAnswers, generate_and_score
from .suites import BENCHMARKS, Benchmark, Suite

logger = logging.getLogger(__name__)

CHOSEN = "bridge"
SYSTEMS = (CHOSEN, *ROUTES)
WRONG_LANGUAGE = "wrong language"


@dataclass
class Figure:
    value: float
    low: float
    high: float
    """The ends of a 95% interval over the test items."""
    signature: str


@dataclass
class Result:
    """One system on one pair of languages. The system `bridge` takes the routes that training chose."""

    source: str
    target: str
    trained: bool
    system: str
    route: str
    items: int
    truncated: int
    scores: dict[str, Figure]
    outputs: list[str]


def benchmark_named(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise ValueError(f"There is no task {name!r} to evaluate. Use one of {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]


def read_suites(
    config: XBridgeConfig, processor: XBridgeProcessor, task: str, data: str | Path, languages: Sequence[str] = ()
) -> list[Suite]:
    """Reads and checks a test set. By default it takes each language there that the bridge has."""
    benchmark, router = benchmark_named(task), Router(config, processor, "translate")
    if not languages:
        found = benchmark.languages(Path(data))
        languages = [tag for tag in found if is_english(tag) or router.can_take("input", "mappings", tag)]
        if left_out := [tag for tag in found if tag not in languages]:
            logger.info("Leaving out what the translator does not have: %s", ", ".join(left_out))
    if not (suites := benchmark.read(Path(data), languages)):
        raise ValueError(f"{data} has no test set in a language of this bridge. Check the path, or name the languages.")
    for suite in suites:
        _ways(Router(config, processor, benchmark.task), suite)
    return suites


def evaluate_bridge(
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    suites: Sequence[Suite],
    task: str = "translation",
    systems: Sequence[str] = SYSTEMS,
    metrics: dict[str, Metric] | None = None,
    **options: Any,
) -> list[Result]:
    """Scores each system on each language pair. A route that the backbones do not offer is left out.

    Args:
        task: `"translation"`, `"maths"` or `"summary"`.
        systems: `"bridge"`, or any value of the pipeline's `route`.
        metrics: in place of the task's own.
        options: for the pipeline, the same for every system.
    """
    benchmark, results = benchmark_named(task), []
    options = {"system_prompt": None if processor.instruction else benchmark.instruction, **options}
    routers = {
        name: Router(model.config, processor, benchmark.task, None if name == CHOSEN else name) for name in systems
    }
    for suite in suites:
        answered: dict[RoutePlan, ScoredAnswers] = {}  # the chosen routes are often one of the others
        for system, router in routers.items():
            try:
                ways = _ways(router, suite)
            except ValueError as error:
                logger.info("Leaving out %s from %s. %s", system, suite.source, error)
                continue
            if new := [way for way in ways if way not in answered]:
                logger.info("Answering %s by %s", suite.source, system)
                right = [References(way.target, suite.references[way.target]) for way in new]
                chosen = {
                    "src_lang": suite.source,
                    "task": benchmark.task,
                    "route": None if system == CHOSEN else system,
                }
                scored = generate_and_score(
                    model, processor, suite.texts, right, metrics or benchmark.metrics, **chosen, **options
                )
                answered |= dict(zip(new, scored, strict=True))
            for way in ways:
                (outputs, _, cut), scores = answered[way], dict(_figures(answered[way], way))
                trained = all(is_english(tag) or match_code(tag, tuple(model.config.languages)) for tag in way[:2])
                results.append(Result(*way[:2], trained, system, way.name, len(outputs), cut, scores, outputs))
    pairs = list(dict.fromkeys((result.source, result.target) for result in results))
    return sorted(results, key=lambda result: (not result.trained, pairs.index((result.source, result.target))))


def _ways(router: Router, suite: Suite) -> list[RoutePlan]:
    return [router.way(suite.source, target) for target in suite.references]


def _figures(answers: ScoredAnswers, way: RoutePlan) -> Iterator[tuple[str, Figure]]:
    scores, outputs = dict(answers.scores), answers.outputs
    if is_detectable(way.target):
        scores[WRONG_LANGUAGE] = wrong_language(outputs, way.target, [way.source, ENGLISH])
    return ((name, Figure(score.value, *score.interval(), score.signature)) for name, score in scores.items())
