"""Times the package on random weights: at the papers' sizes on a GPU, and at small ones on a CPU."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys

import likelihood
import small_models
import torch
import xbridge
from tabulate import tabulate
from timing import DEVICE, free_memory

SUITES = {"lm": small_models.cases, "xbridge": xbridge.cases, "likelihood": likelihood.cases}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a regular expression; runs the cases whose names match it")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    rows = []
    with contextlib.redirect_stdout(sys.stderr):
        for suite in args.suites:
            for name, case in SUITES[suite]():
                if re.search(args.only, name):
                    free_memory()
                    rows.append({"case": name, **dataclasses.asdict(case())})
                    print(rows[-1], flush=True)
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    if args.json:
        print(json.dumps({"machine": machine, "torch": torch.__version__, "cases": rows}))
    else:
        print(f"{machine}, torch {torch.__version__}\n{tabulate(rows, 'keys', floatfmt=',.2f', missingval='-')}")


main()
