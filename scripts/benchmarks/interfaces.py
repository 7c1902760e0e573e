"""Times the same jobs through each interface that users call, from text to text."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import stand_ins
from bridge_jobs import Jobs
from timing import Case, Measurement, apart, sized, timed

SENTENCES, SYNTHESISED = sized((2048, 2048), (320, 1000), (10, 64))
LANGUAGES = ["fr", "cs", "de"]


def jobs_for(args: Any) -> Jobs:
    if args.bridge:
        return Jobs(args.bridge, args.data, is_random=False)
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()))
    stand_ins.save_text(folder, max(args.sentences, SYNTHESISED))
    apart(partial(stand_ins.save_bridge, folder))
    return Jobs(str(folder / "bridge"), str(folder / "text"), is_random=True)


def python(code: str) -> Measurement:
    """Times a new Python process. Its memory is not measured, since a child's peak starts at its parent's."""
    run = partial(subprocess.run, [sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
    return replace(timed(run, run).measurement(1, "calls"), peak_gib=None)


def cases(args: Any) -> Iterator[Case]:
    jobs = jobs_for(args)

    def of_size(
        name: str, job: str, baseline: str | None, work_of: str | None, count: int = args.sentences, **options: Any
    ) -> Case:
        full, tenth = (partial(jobs.rate, job, size, **options) for size in (count, count // 10))
        return Case(name, full, baseline, None if options.get("loads") else tenth, work_of)

    def once(name: str, job: str, baseline: str | None = None, **options: Any) -> Case:
        return Case(name, partial(jobs.rate, job, 1, "calls", **options), baseline)

    for label, languages in {"translate into three": LANGUAGES, "translate": LANGUAGES[:1]}.items():
        padded, direct = f"{label}: padded", f"{label}: model"
        yield of_size(padded, "by_padded_model", None, direct, languages=languages)
        yield of_size(direct, "by_model", padded, None, languages=languages)
        yield of_size(f"{label}: pipeline", "by_pipeline", direct, direct, languages=languages)
    yield of_size(whole := "50 paragraphs: all", "document", None, None, 50)
    yield Case(
        "50 paragraphs: the first segment", partial(jobs.first_segment, 50), whole, partial(jobs.first_segment, 5)
    )
    yield of_size(stock := "synthesis: stock generate", "stock_synthesis", None, None, SYNTHESISED)
    yield of_size("synthesis", "synthesis", stock, stock, SYNTHESISED)
    yield once("save", "save")

    yield Case(direct := "stage 1: own loop", jobs.train_by_loop)
    yield Case("stage 1: XBridgeTrainer", jobs.train_by_trainer, direct, work_of=direct)
    yield Case("stage 1: command", jobs.train_by_command, direct, work_of=direct)

    yield of_size(direct := "the LLM's likelihood: call", "score", None, None)
    yield of_size("the LLM's likelihood: evaluate", "score_by_evaluate", direct, direct)
    yield of_size(direct := "load, and score: call", "score", None, None, loads=True)
    yield of_size("load, and score: command", "score_by_command", direct, direct, loads=True)
    loading = {"languages": LANGUAGES[:1], "loads": True}
    yield of_size(direct := "load, and translate: model", "by_model", None, None, **loading)
    yield of_size("load, and translate: command", "by_command", direct, direct, **loading)
    yield of_size("load, and translate: eval xbridge", "by_evaluation", direct, direct, **loading)

    yield once(stock := "load: the backbones alone", "load_backbones", loads=True)
    yield once("load", "load", stock, loads=True)
    yield Case(stock := "import: Transformers", partial(python, "from transformers import LlamaModel, pipeline"))
    yield Case("import", partial(python, "import hf_lmtools"), stock)
    yield Case("--help", partial(python, "import hf_lmtools_command as command; command.main(['--help'])"))
