"""Scores a bridge on test sets, both with the routes that training chose and with each route forced."""

import logging
from collections.abc import Sequence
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
class ScoreWithInterval:
    """A score with its 95% interval over the test items, and the signature of the metric's settings."""

    value: float
    low: float
    high: float
    signature: str


@dataclass
class Result:
    """The scores of one system on one language pair. The system `bridge` takes the routes that training chose."""

    source: str
    target: str
    trained: bool
    system: str
    route: str
    items: int
    truncated: int
    scores: dict[str, ScoreWithInterval]
    outputs: list[str]


def benchmark_named(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise ValueError(f"There is no task {name!r} to evaluate. Use one of {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]


def read_suites(
    config: XBridgeConfig, processor: XBridgeProcessor, task: str, data: str | Path, languages: Sequence[str] = ()
) -> list[Suite]:
    """Reads a test set, and checks that the bridge supports its languages. No model weights are needed.

    Args:
        config: the bridge's config.
        processor: the bridge's processor.
        task: `"translation"` for parallel text such as FLORES, `"maths"` for questions with numeric answers such as
            MGSM, or `"summary"` for tables of `text` and `summary` such as XL-Sum.
        data: a file, a folder with one file per language, or the common prefix of aligned text files.
        languages: the languages to read. For translation, `"de"` means both directions with English and `"de:fr"`
            means one direction. The default is every language in the data that the bridge can read.

    Returns:
        One `Suite` per source language, to pass to `evaluate_bridge`.

    Raises:
        ValueError: if the data is malformed, or if the data or the bridge lacks a requested language.
    """
    benchmark, router = benchmark_named(task), Router(config, processor, "translate")
    if not languages:
        found = benchmark.languages(Path(data))
        languages = [tag for tag in found if is_english(tag) or router.can_take("input", "mappings", tag)]
        if left_out := [tag for tag in found if tag not in languages]:
            logger.info("Skipping the languages that the translator does not support: %s", ", ".join(left_out))
    if not (suites := benchmark.read(Path(data), languages)):
        raise ValueError(f"{data} has no test set in a language of this bridge. Check the path, or name the languages.")
    for suite in suites:
        _plans(Router(config, processor, benchmark.task), suite)  # This raises for an unsupported language.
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
    """Scores a bridge on each language pair, next to baselines such as the cascade and the bare LLM.

    A system is skipped if the backbones do not offer its route.

    Args:
        model: the bridge.
        processor: the bridge's processor.
        suites: the test sets, from `read_suites` or built by hand.
        task: `"translation"` (BLEU and chrF++), `"maths"` (accuracy) or `"summary"` (ROUGE-L).
        systems: `"bridge"` for the routes that training chose, and any values of the pipeline's `route` to force.
        metrics: functions `(outputs, references, language) -> Score` by name, to use instead of the task's metrics.
        **options: pipeline options such as `max_new_tokens`, which apply to every system.

    Returns:
        One result per language pair and system, with the trained languages first. Each has the fields `source`,
        `target`, `trained`, `system`, `route`, `items`, `truncated`, `outputs` and `scores`. A score has a `value`, the
        ends `low` and `high` of its 95% interval, and a `signature`.

    Example:
        ```python
        from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor, evaluate_bridge, read_suites

        backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        model = XBridgeForConditionalGeneration.from_backbones(**backbones)
        processor = XBridgeProcessor.from_backbones(**backbones)
        (suite,) = read_suites(model.config, processor, "translation", "corpus/train", ["de:en"])
        results = evaluate_bridge(model, processor, [suite.first(2)], systems=["cascade", "direct"], max_new_tokens=32)
        for result in results:
            print(result.system, result.scores["chrF++"].value)
        ```
    """
    benchmark, results = benchmark_named(task), []
    metrics = metrics or benchmark.metrics
    options = {"system_prompt": None if processor.instruction else benchmark.instruction, **options}
    routes = {system: None if system == CHOSEN else system for system in systems}
    routers = {system: Router(model.config, processor, benchmark.task, route) for system, route in routes.items()}
    for suite in suites:
        answered: dict[RoutePlan, ScoredAnswers] = {}  # The chosen route is often also a forced one, and runs once.
        for system, router in routers.items():
            try:
                plans = _plans(router, suite)
            except ValueError as error:
                logger.info("Skipping the system %s for %s. %s", system, suite.source, error)
                continue
            if new := [plan for plan in plans if plan not in answered]:
                logger.info("Answering %s with the system %s", suite.source, system)
                references = [References(plan.target, suite.references[plan.target]) for plan in new]
                routing = {"src_lang": suite.source, "task": benchmark.task, "route": routes[system]}
                scored = generate_and_score(model, processor, suite.texts, references, metrics, **routing, **options)
                answered |= dict(zip(new, scored, strict=True))
            results += [_result(system, plan, answered[plan], model.config) for plan in plans]
    pairs = list(dict.fromkeys((result.source, result.target) for result in results))
    return sorted(results, key=lambda result: (not result.trained, pairs.index((result.source, result.target))))


def _plans(router: Router, suite: Suite) -> list[RoutePlan]:
    return [router.plan(suite.source, target) for target in suite.references]


def _result(system: str, plan: RoutePlan, answers: ScoredAnswers, config: XBridgeConfig) -> Result:
    pair, scores, outputs = (plan.source, plan.target), dict(answers.scores), answers.outputs
    if is_detectable(plan.target):
        scores[WRONG_LANGUAGE] = wrong_language(outputs, plan.target, [plan.source, ENGLISH])
    figures = {
        name: ScoreWithInterval(score.value, *score.interval(), score.signature) for name, score in scores.items()
    }
    trained = all(is_english(tag) or match_code(tag, tuple(config.languages)) for tag in pair)
    return Result(*pair, trained, system, plan.name, len(outputs), answers.truncated, figures, outputs)
