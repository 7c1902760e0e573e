"""`hf-lmtools eval xbridge`: scores a bridge on a test set, next to the cascade and the bare LLM."""

import dataclasses
import json

from jsonargparse import ArgumentParser, Namespace

from ..evaluation.report import plot_results, results_table
from ..evaluation.suites import BENCHMARKS
from ..evaluation.systems import SYSTEMS, evaluate_bridge, read_suites
from ..pipelines.loading import open_bridge
from .loading import add_bridge_arguments, generation_options, load_bridge
from .outputs import check_plot, drawing


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Score a bridge per language, next to the cascade and the bare LLM.")
    parser.add_argument("--model", type=str, required=True, help="Score the bridge with this model id or folder.")
    parser.add_argument("--task", choices=list(BENCHMARKS), default="translation", help="Choose the kind of test set.")
    parser.add_argument("--data", type=str, required=True, help="Read parallel text, or FLORES, MGSM or XL-Sum files.")
    parser.add_argument(
        "--languages", nargs="+", type=str, default=[], help="Score only these languages, or directions such as de:fr."
    )
    parser.add_argument(
        "--systems", nargs="+", type=str, default=list(SYSTEMS), help="Score these routes. `bridge` is its own choice."
    )
    parser.add_argument("--max_rows", type=int | None, help="Score only this many rows per language.")
    add_bridge_arguments(parser)
    parser.add_argument("--plot", type=str | None, help="Plot the main score in this PNG, SVG or PDF file.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    parser.add_argument("--outputs", action="store_true", help="Print JSON that also includes every answer.")
    return parser


def run(args: Namespace) -> str:
    if args.plot:
        check_plot(args.plot)
    if args.max_rows is not None and args.max_rows < 1:
        raise ValueError(f"--max_rows is {args.max_rows}; it must be at least 1.")
    config, processor = open_bridge(args.model, args.revision)
    suites = read_suites(config, processor, args.task, args.data, args.languages)
    suites = [suite.first(args.max_rows) for suite in suites]
    model, options = load_bridge(args, processor).model, generation_options(args)
    results = evaluate_bridge(model, processor, suites, args.task, args.systems, progress=True, **options)
    if not results:
        raise ValueError(f"This bridge offers none of {args.systems} for these languages. Pass other --systems.")
    if args.plot:
        with drawing(args.plot) as path:
            plot_results(results, path)
    if not (args.json or args.outputs):
        return results_table(results)
    records = [
        {name: value for name, value in dataclasses.asdict(each).items() if name != "outputs" or args.outputs}
        for each in results
    ]
    return json.dumps({"model": args.model, "task": args.task, "results": records}, ensure_ascii=False)
