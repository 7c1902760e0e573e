"""Times the package beside its baselines: at the papers' sizes on a GPU, and at small ones on a CPU.

It uses random weights and downloads nothing.
"""

import argparse
import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any

import interfaces
import likelihood
import small_models
import torch
import xbridge
from limits import Limits
from tabulate import tabulate
from timing import ON_GPU, Case, Measurement, apart

SUITES = {"lm": small_models, "xbridge": xbridge, "likelihood": likelihood, "interfaces": interfaces}
Runs = tuple[Measurement, Measurement | None]


def row_of(case: Case, runs: dict[str, Runs], limits: Limits) -> dict[str, Any]:
    (full, tenth), (baseline, baseline_tenth) = runs[case.name], runs.get(case.baseline, (None, None))
    return {
        "case": case.name,
        "rate": full.rate,
        "unit": full.unit,
        "seconds": full.seconds,
        "ratio": baseline and full.rate / baseline.rate,
        "ratio at a tenth": tenth and baseline_tenth and tenth.rate / baseline_tenth.rate,
        "peak GiB": full.peak_gib,
        "share of limit": limits.seconds(runs.get(case.work_of, runs[case.name])[0].work) / full.seconds or None,
        "time at 10x": tenth and full.seconds / tenth.seconds,
        "memory at 10x": tenth and full.peak_gib / tenth.peak_gib,
        "warm-up seconds": full.warm_up_seconds,
        "baseline": case.baseline,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a regular expression for the cases to run, with their baselines")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each case, taken in turn; the fastest counts")
    parser.add_argument(
        "--bridge", help="for interfaces: a trained bridge with NLLB's architecture, in place of a random one"
    )
    parser.add_argument(
        "--data", help="with --bridge: aligned files in English, German and French, by their common start"
    )
    parser.add_argument("--sentences", type=int, default=interfaces.SENTENCES, help="for interfaces: the size of a job")
    parser.add_argument("--log", type=Path, help="a file that gets a line of JSON as soon as each case has run")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if bool(args.bridge) != bool(args.data):
        parser.error("--bridge and --data go together")

    cases = [case for suite in args.suites for case in SUITES[suite].cases(args)]
    wanted = {name for case in cases if re.search(args.only, case.name) for name in (case.name, case.baseline)}
    if not wanted:
        parser.error(f"no case matches {args.only!r}")
    cases, runs = [case for case in cases if case.name in wanted], dict[str, Runs]()
    with contextlib.redirect_stdout(sys.stderr):
        limits = apart(Limits.measure)
        for case in cases * args.repeats:
            new = apart(case.run), case.tenth and apart(case.tenth)
            pairs = zip(new, runs.get(case.name, new), strict=True)
            runs[case.name] = tuple(pair[0] and max(pair, key=lambda run: run.rate) for pair in pairs)
            with args.log.open("a", encoding="utf-8") if args.log else contextlib.nullcontext(sys.stderr) as log:
                print(json.dumps(row_of(case, runs, limits)), file=log, flush=True)
    rows = [row_of(case, runs, limits) for case in cases]
    machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    if args.json:
        print(json.dumps({"machine": machine, "limits": str(limits), "torch": torch.__version__, "cases": rows}))
    else:
        table = tabulate([dict(list(row.items())[:-1]) for row in rows], "keys", floatfmt=",.2f", missingval="-")
        print(f"{machine} ({limits}), torch {torch.__version__}\n{table}")


main()
