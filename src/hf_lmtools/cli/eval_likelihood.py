"""`hf-lmtools eval likelihood`: computes or bounds the log-likelihood of texts, and compares two models."""

import dataclasses
import inspect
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
from ..models.foreign.conventions import Overrides
from ..training.options import uses_cpu
from .flags import refuse_unused
from .loading import add_loading_arguments, chosen_device, load_scorer
from .outputs import as_json, check_plot, drawing

# These arguments of `log_likelihood` are filled in by `run`. Each of the others becomes a flag of the same name.
HANDLED_ARGUMENTS = {"model", "texts", "tokenizer", "prompts", "surrogate", "accelerator", "progress"}
FIRST_MODEL_ONLY = ("mask_token_id", "attention", "shift_logits")


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Compute or bound the log-likelihood of texts under a causal or diffusion LM.")
    parser.add_argument("texts", nargs="*", help="Score these texts instead of --data.")
    parser.add_argument("--model", type=str, required=True, help="Score with this model id or folder.")
    parser.add_argument("--against", type=str | None, help="Compare with this model, which uses its own tokenizer.")
    parser.add_argument("--tokenizer", type=str | None, help="Use this tokenizer instead of the model's own.")
    parser.add_argument("--data", type=str | None, help="Score a text file, folder, table or hub:owner/name@split.")
    parser.add_argument("--document", default="line", help="Take each line, paragraph or file as one text.")
    parser.add_argument("--text_column", default="text", help="Read the texts from this column of a table.")
    parser.add_argument("--prompt", type=str | None, help="Condition each text on this prompt, which is not scored.")
    parser.add_argument("--surrogate", type=str | None, help="Use this causal LM as the surrogate of --method paper.")
    parser.add_function_arguments(log_likelihood, skip={*HANDLED_ARGUMENTS})
    add_loading_arguments(parser)
    parser.add_argument("--per_text", action="store_true", help="Also print the scores of each text.")
    parser.add_argument("--plot", type=str | None, help="Plot the bounds in this PNG, SVG or PDF file.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser


def run(args: Namespace) -> str:
    if bool(args.texts) == bool(args.data):
        raise ValueError("Pass either texts or --data.")
    refuse_unused(args, unused_reading_options(args.text_column, args.data))
    if args.plot:
        check_plot(args.plot)
    texts, state = args.texts or read_documents(args.data, args.document, args.text_column), PartialState(uses_cpu({}))
    if args.device and state.num_processes > 1:
        raise ValueError("--device cannot be used with several processes, since each has its own. Leave it out.")
    device = chosen_device(args) if args.device else state.device
    names = inspect.signature(log_likelihood).parameters.keys() - HANDLED_ARGUMENTS
    options: dict[str, Any] = {name: args[name] for name in names}
    options |= {"prompts": args.prompt, "accelerator": state, "progress": True}
    Settings(args.method, args.steps, args.budget, args.seed)  # This rejects bad settings before any model loads.

    def score(name: str, tokenizer: str | None = None, **options: Any) -> LikelihoodResult:
        model, loaded = load_scorer(args, name, device, tokenizer, Overrides(*map(options.get, Overrides._fields)))
        return log_likelihood(model, texts, loaded, **options)

    surrogate = args.surrogate and load_model(args.surrogate, device, dtype=args.dtype)
    results = [score(args.model, args.tokenizer, surrogate=surrogate, **options)]
    if args.against:
        results.append(score(args.against, **options | dict.fromkeys(FIRST_MODEL_ONLY)))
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
        return as_json(record)
    lines = [_table(models, results, args.per_text), "", *(result.signature for result in results)]
    if comparison is None:
        return "\n".join([*lines, *results[0].warnings, *results[0].caveats])
    interval = f"{comparison.low:+,.1f} to {comparison.high:+,.1f} nats"
    return "\n".join(
        [*lines, "", f"{args.model} against {args.against}: {comparison.verdict} ({interval})", *comparison.notes]
    )


def _row(name: str, score: Score) -> list[Any]:
    def bracket(low: float | None, high: float | None, digits: int) -> str:
        ends = [f"{end:,.{digits}f}" if abs(end) < 1e9 else f"{end:.3g}" for end in (low, high) if end is not None]
        return " to ".join(ends[: 1 if score.exact else 2])

    nats = bracket(score.lower, score.upper, 2)
    errors = "exact" if score.exact else f"{score.lower_error:.2g}, {score.upper_error:.2g}"
    perplexity = bracket(score.perplexity_lower, score.perplexity_upper, 2)
    bits_per_byte = bracket(score.bits_per_byte_lower, score.bits_per_byte_upper, 4)
    return [name, nats, errors, perplexity, bits_per_byte, score.num_tokens, score.states]


def _table(models: list[str], results: list[LikelihoodResult], per_text: bool) -> str:
    rows = []
    for model, result in zip(models, results, strict=True):
        rows.append(_row(model, result))
        for name, value in result.no_guarantee.items():
            rows.append([f"  {name} (no guarantee)", f"{value:,.2f}", "", f"{result.perplexity(value):,.2f}"])
        rows += [_row(f"  text {number}", text) for number, text in enumerate(result.texts, 1) if per_text]
    kind = "log-likelihood" if results[0].is_likelihood else "pseudo-log-likelihood"
    headers = ["", kind, "errors", "perplexity", "bits per byte", "tokens", "states"]
    return tabulate(rows, headers, disable_numparse=True)
