"""`hf-lmtools eval xbridge`."""

import dataclasses
import json

from jsonargparse import ArgumentParser, Namespace

from ..evaluation.report import plot_results, results_table
from ..evaluation.suites import BENCHMARKS
from ..evaluation.systems import SYSTEMS, evaluate_bridge, read_suites
from ..pipelines.loading import open_bridge
from .bridges import add_generation_arguments, generation_options
from .loading import add_backbone_arguments, add_loading_arguments, load_bridge
from .outputs import check_plot, drawing


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Scores a bridge by language, beside the cascade and the bare LLM.")
    parser.add_argument("--model", type=str, required=True, help="the bridge: a folder or a model id")
    parser.add_argument("--task", choices=list(BENCHMARKS), default="translation")
    parser.add_argument("--data", type=str, required=True, help="a folder as FLORES, MGSM or XL-Sum, or parallel text")
    parser.add_argument(
        "--languages", nargs="+", type=str, default=[], help="by default all in the data; de:fr is one direction"
    )
    parser.add_argument("--systems", nargs="+", type=str, default=list(SYSTEMS), help="bridge, and routes to force")
    parser.add_argument("--max_rows", type=int | None, help="scores only the first rows of each language")
    add_backbone_arguments(parser)
    add_loading_arguments(parser)
    add_generation_arguments(parser)
    parser.add_argument("--plot", type=str | None, help="a PNG, SVG or PDF file to draw the main score in")
    parser.add_argument("--json", action="store_true", help="prints the results as JSON")
    parser.add_argument("--outputs", action="store_true", help="adds every answer to the JSON")
    return parser


def run(args: Namespace) -> str:
    if args.plot:
        check_plot(args.plot)
    if args.max_rows is not None and args.max_rows < 1:
        raise ValueError(f"--max_rows is {args.max_rows}; it must be at least 1.")
    config, processor = open_bridge(args.model, args.revision)
    suites = [
        suite.first(args.max_rows) for suite in read_suites(config, processor, args.task, args.data, args.languages)
    ]
    model = load_bridge(args, processor).model
    results = evaluate_bridge(
        model, processor, suites, args.task, args.systems, progress=True, **generation_options(args)
    )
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
