"""Chooses each language's routes by scoring them on validation rows."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...data.collator import as_chat, pick_target
from ...data.corpus import Row
from ...evaluation.scoring import References, generate_and_score
from ...metrics.answers import accuracy, rouge_l
from ...metrics.score import Metric, Score
from ...metrics.translation import chrf, chrf_plus_plus
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration as Bridge
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...pipelines.routing import CASCADE, DIRECT, MAPPINGS, Router
from ...text.languages import ENGLISH, is_english, same_language

logger = logging.getLogger(__name__)

TRANSLATION_METRICS: dict[str, Metric] = {"chrf": chrf, "chrf++": chrf_plus_plus}
METRICS: dict[str, Metric] = {**TRANSLATION_METRICS, "accuracy": accuracy, "rouge_l": rouge_l}
# The mappings must win in this share of bootstrap resamples, so that a lucky validation set cannot select them.
CONFIDENCE = 0.95
SPARE_TOKENS = 16


def choose_routes(
    model: Bridge,
    processor: XBridgeProcessor,
    rows: Sequence[Row],
    metric: str | Metric = "chrf",
    rows_per_language: int = 200,
) -> dict[str, dict[str, float]]:
    """Scores each route for each language, and stores the best ones in `model.config.routes` for `processor.task`.

    A language's input route is chosen by the English answers to requests in that language. Its output route is then
    chosen by the answers that are wanted in it. The mappings are chosen only if they beat the best other route in 95%
    of bootstrap resamples. Call this after training and before saving, since training clears the routes.

    Args:
        model: the trained bridge.
        processor: the bridge's processor.
        rows: validation rows, in the form that `XBridgeCollator` takes.
        metric: `"chrf"`, `"chrf++"`, `"rouge_l"`, `"accuracy"`, or a function `(outputs, references, language)` that
            returns a `Score`.
        rows_per_language: the maximum number of rows that are scored for each side of each language.

    Returns:
        Each route's score by side and language, as in `scores["input de"]["cascade"]`.
    """
    measure = METRICS[metric] if isinstance(metric, str) else metric
    chosen: dict[str, dict[str, str]] = {"input": {}, "output": {}}
    model.config.routes[processor.task], report = chosen, {}
    router = Router(model.config, processor, processor.task)

    def score(route: str, rows: list[Row], language: str) -> Score:
        references = [row["english" if is_english(language) else "target"] for row in rows]
        longest = max(map(len, processor.llm_vocabulary.encode([row["english"] for row in rows] + references)))
        options: dict[str, Any] = {"src_lang": [row["src_lang"] for row in rows], "route": route}
        options["max_new_tokens"] = None if processor.task == "translate" else longest + SPARE_TOKENS
        chats, wanted = list(map(as_chat, rows)), [References(language, references)]
        return generate_and_score(model, processor, chats, wanted, {"score": measure}, **options)[0].scores["score"]

    for (side, language), group in _groups(rows, processor.task == "translate", rows_per_language):
        routes = [route for route in (CASCADE, DIRECT, MAPPINGS) if router.can_take(side, route, language)]
        if side == "input":
            scores = {route: score(route, group, ENGLISH) for route in routes}
        else:
            scores = {route: score(f"auto/{route}", group, language) for route in routes}
            # The LLM may answer better in a language when it also reads the request in that language.
            requests_in_it = all(same_language(row["src_lang"], language) for row in group)
            if requests_in_it and router.route("input", language) != DIRECT:
                scores["direct on both sides"] = score(DIRECT, group, language)
        best = _best(scores)
        chosen[side][language] = best.split()[0]
        if best not in routes:
            chosen["input"][group[0]["src_lang"]] = DIRECT
        report[f"{side} {language}"] = values = {route: each.value for route, each in scores.items()}
        logger.info("%s %s: %s (%s)", side, language, best, ", ".join(f"{k} {v:.1f}" for k, v in values.items()))
    return report


def _best(scores: dict[str, Score]) -> str:
    baseline = max((route for route in scores if route != MAPPINGS), key=lambda route: scores[route].value)
    mappings_win = MAPPINGS in scores and scores[MAPPINGS].win_rate_against(scores[baseline]) >= CONFIDENCE
    return MAPPINGS if mappings_win else baseline


def _groups(rows: Sequence[Row], translates: bool, size: int) -> list[tuple[tuple[str, str], list[Row]]]:
    """Groups the rows by the side and the language that they test, with the input sides first."""
    groups = defaultdict(list)
    for row in rows:
        groups["input", row["src_lang"]].append(row)
        if "target" in row:
            row = row | {column: pick_target(row[column], 0) for column in ("target", "tgt_lang")}
            if translates and same_language(row["src_lang"], row["tgt_lang"]):  # Copying the source would win.
                row |= {"source": row["english"], "src_lang": ENGLISH}
            groups["output", row["tgt_lang"]].append(row)
    return [(key, group[:size]) for key, group in sorted(groups.items()) if not is_english(key[1])]
