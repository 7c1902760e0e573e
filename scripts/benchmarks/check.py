"""Runs the GPU tests and the headline benchmarks, and writes a line of JSON for each result as soon as it has one.

It needs no network, and neither `datasets` nor `evaluate`. Whatever is still running at the time limit is stopped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[2]
# For each suite, the cases that the manual's tables rest on. Their baselines run too.
HEADLINES = {
    "xbridge": r"^(stage ., \w+, batch \d+(, three epochs)?|generate, .*\(s\))$",
    "lm": r"^train causal, (Trainer|LMTrainer( with AdamW)?)$|^generate",
    "likelihood": r"(tokens|of 8): exact$",
    "interfaces": r"^translate: pipeline$",
}


def run_tests(run: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        workers = (
            ["--numprocesses", str(min(os.cpu_count() or 1, 12))]
            if find_spec("xdist") and torch.cuda.is_available()
            else []
        )
        status = run(
            "-m", "pytest", "tests/test_gpu.py", *workers, f"--junitxml={report}", "--tb=short", OMP_NUM_THREADS="1"
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"status": status, "passed": len(cases) - len(failed) - skipped, "failed": failed, "skipped": skipped}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check_gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of tests, {', '.join(HEADLINES)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("check_gpu.jsonl"), help="results are added to this file")
    parser.add_argument("--seconds", type=float, default=520, help="the time limit")
    parser.add_argument("--cpu", action="store_true", help="runs the same on the CPU, tiny and uncompiled")
    args, started = parser.parse_args(), time.monotonic()
    if unknown := set(args.steps) - {"tests", *HEADLINES}:
        parser.error(f"there is no step {unknown.pop()!r}")
    if not (args.cpu or torch.cuda.is_available()):
        parser.error("torch sees no CUDA GPU. Pass --cpu to try the script itself.")
    twin = (
        {"CUDA_VISIBLE_DEVICES": "", "BENCHMARK_TINY": "1", "TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}
        if args.cpu
        else {}
    )

    def write(**fields: Any) -> None:
        with args.output.open("a", encoding="utf-8") as file:
            print(json.dumps(fields), file=file)

    def run(*words: str, **variables: str) -> str:
        environment = os.environ | twin | variables | {"HF_HUB_OFFLINE": "1"}
        left = started + args.seconds - time.monotonic()
        try:
            process = subprocess.run(
                [sys.executable, *words], cwd=ROOT, env=environment, stdout=sys.stderr, timeout=left
            )
        except subprocess.TimeoutExpired:
            return "out of time"
        return "failed" if process.returncode else "passed"

    write(device="cpu" if args.cpu else torch.cuda.get_device_name(), torch=torch.__version__)
    unfinished = []
    for step in args.steps or ("tests", *HEADLINES):
        if step == "tests":
            result = run_tests(run)
        else:
            result = {
                "status": run(
                    "scripts/benchmarks", step, f"--only={HEADLINES[step]}", f"--log={args.output.absolute()}"
                )
            }
        write(step=step, **result, seconds_so_far=round(time.monotonic() - started))
        print(f"{step}: {result['status']}")
        unfinished += [step] * (result["status"] != "passed")
    if unfinished:
        print(f"To try those again: scripts/check_gpu {' '.join(unfinished)}")
    return bool(unfinished)


sys.exit(main())
