"""`hf-lmtools eval likelihood`."""

import dataclasses
import inspect
import json
from typing import Any

from accelerate import PartialState
from jsonargparse import ArgumentParser, Namespace
from tabulate import tabulate

from ..data.documents import read_documents, unused_reading_options
from ..likelihood.comparison import compare
from ..likelihood.loading import load_model
from ..likelihood.plot import plot_brackets
from ..likelihood.result import LikelihoodResult, Score
from ..likelihood.scoring import log_likelihood
from ..likelihood.settings import Settings
from ..models.foreign.conventions import Stated
from ..training.options import uses_cpu
from .flags import refuse_unused
from .loading import add_loading_arguments, chosen_device, load_scorer
from .outputs import check_plot, drawing

OWN_ARGUMENTS = {"model", "texts", "tokenizer", "prompts", "surrogate", "accelerator", "progress"}
ABOUT_THE_FIRST_MODEL = ("mask_token_id", "attention", "shift_logits")


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Computes or brackets the likelihood of texts under a causal or diffusion LM.")
    parser.add_argument("texts", nargs="*", help="the texts, in place of --data")
    parser.add_argument("--model", type=str, required=True, help="a model id or a folder")
    parser.add_argument("--against", type=str | None, help="a second model, with its own tokenizer, to compare with")
    parser.add_argument("--tokenizer", type=str | None, help="by default the model's own")
    parser.add_argument(
        "--data", type=str | None, help="a text file, a folder of them, a table or hub:owner/name@split"
    )
    parser.add_argument("--document", default="line", help="what a text is in a text file: line, paragraph or file")
    parser.add_argument("--text_column", default="text", help="a table's column of text")
    parser.add_argument("--prompt", type=str | None, help="shown before each text and not scored")
    parser.add_argument("--surrogate", type=str | None, help="a causal model, for --method paper")
    parser.add_function_arguments(log_likelihood, skip={*OWN_ARGUMENTS})
    add_loading_arguments(parser)
    parser.add_argument("--per_text", action="store_true", help="also prints each text's figures")
    parser.add_argument("--plot", type=str | None, help="a PNG, SVG or PDF file to draw the brackets in")
    parser.add_argument("--json", action="store_true", help="prints the result as JSON")
    return parser


def run(args: Namespace) -> str:
    if bool(args.texts) == bool(args.data):
        raise ValueError("Pass either texts or --data.")
    refuse_unused(args, unused_reading_options(args.text_column, args.data))
    if args.plot:
        check_plot(args.plot)
    texts, state = args.texts or read_documents(args.data, args.document, args.text_column), PartialState(uses_cpu({}))
    if args.device and state.num_processes > 1:
        raise ValueError("Each of several processes has its own device. Leave out --device.")
    device = chosen_device(args) if args.device else state.device
    names = inspect.signature(log_likelihood).parameters.keys() - OWN_ARGUMENTS
    options: dict[str, Any] = {name: args[name] for name in names}
    options |= {"prompts": args.prompt, "accelerator": state, "progress": True}
    Settings(args.method, args.steps, args.budget, args.seed)  # A bad one shows before any model loads.

    def score(name: str, tokenizer: str | None = None, **options: Any) -> LikelihoodResult:
        model, loaded = load_scorer(args, name, device, tokenizer, Stated(*map(options.get, Stated._fields)))
        return log_likelihood(model, texts, loaded, **options)

    surrogate = args.surrogate and load_model(args.surrogate, device, dtype=args.dtype)
    results = [score(args.model, args.tokenizer, surrogate=surrogate, **options)]
    if args.against:
        results.append(score(args.against, **options | dict.fromkeys(ABOUT_THE_FIRST_MODEL)))
    if not state.is_main_process:
        return ""

    models, comparison = [args.model, args.against][: len(results)], compare(*results) if args.against else None
    if args.plot:
        with drawing(args.plot) as path:
            plot_brackets(models, results, path)
    if args.json:
        record = results[0].to_dict(args.per_text)
        if comparison:
            record |= {"against": results[1].to_dict(args.per_text), "comparison": dataclasses.asdict(comparison)}
        # JSON has no infinity, so an infinite bound is null.
        return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), ensure_ascii=False)
    lines = [_table(models, results, args.per_text), "", *(result.signature for result in results)]
    if comparison is None:
        return "\n".join([*lines, *results[0].warnings, *results[0].caveats])
    interval = f"{comparison.low:+,.1f} to {comparison.high:+,.1f} nats"
    return "\n".join(
        [*lines, "", f"{args.model} against {args.against}: {comparison.verdict} ({interval})", *comparison.notes]
    )


def _table(models: list[str], results: list[LikelihoodResult], per_text: bool) -> str:
    def row(name: str, score: Score) -> list[Any]:
        def bracket(low: float | None, high: float | None, digits: int) -> str:
            ends = [f"{end:,.{digits}f}" if abs(end) < 1e9 else f"{end:.3g}" for end in (low, high) if end is not None]
            return " to ".join(ends[: 1 if score.exact else 2])

        error = "exact" if score.exact else f"{score.lower_error:.2g}, {score.upper_error:.2g}"
        ends = bracket(score.lower, score.upper, 2), error, bracket(score.perplexity_lower, score.perplexity_upper, 2)
        return [
            name,
            *ends,
            bracket(score.bits_per_byte_lower, score.bits_per_byte_upper, 4),
            score.num_tokens,
            score.states,
        ]

    rows = []
    for model, result in zip(models, results, strict=True):
        rows.append(row(model, result))
        for name, value in result.no_guarantee.items():
            rows.append([f"  {name} (no guarantee)", f"{value:,.2f}", "", f"{result.perplexity(value):,.2f}"])
        rows += [row(f"  text {number}", text) for number, text in enumerate(result.texts, 1) if per_text]
    nats = "log-likelihood" if results[0].is_likelihood else "pseudo-log-likelihood"
    return tabulate(rows, ["", nats, "errors", "perplexity", "bits a byte", "tokens", "states"], disable_numparse=True)
