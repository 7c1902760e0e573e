"""Trains and scores XBridge and its ablations, at the paper's size (`paper`) or scaled down for a CPU (`twin`).

.venv/bin/python scripts/reproduce.py twin --translator T --multi30k FOLDER --output_dir runs/twin
.venv/bin/python scripts/reproduce.py paper --data corpus/train --task_data maths.jsonl \\
    --flores FOLDER --mgsm FOLDER --output_dir runs/paper

The data sets are yours to download. Finished runs and scores are kept, so repeating a command resumes it. Under
`torchrun`, pass `--only train` first, and then score in one process.
"""

import argparse
import json
import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import caption_questions
from transformers import AutoModel, AutoProcessor

from hf_lmtools import Recipe, WarmStart, evaluate_bridge, read_corpus, read_suites, train_bridge
from hf_lmtools.cli import train_xbridge
from hf_lmtools.evaluation.report import results_table
from hf_lmtools.evaluation.suites import BENCHMARKS
from hf_lmtools.evaluation.systems import Result, ScoreWithInterval
from hf_lmtools.models.common.loading import default_device

TWIN_FLAGS = ["--warm_start.texts=36000", "--warm_start.encoder_steps=1200", "--warm_start.decoder_steps=400"]
TWIN_FLAGS += ["--stage1.max_steps=100", "--stage1_decoder.max_steps=40", "--validation_sentences=0", "--route_rows=0"]
TWIN_FLAGS += ["--stage2.learning_rate=5e-4", "--stage2.batch_size=8", "--stage2.max_steps=60"]
TWIN_FLAGS += ["--stage3.learning_rate=1e-4", "--stage3.batch_size=16", "--stage3.max_steps=30"]
TWIN_FLAGS += ["--stage3.state_passes=2", "--articleless_share=0"]
TWIN_SENTENCES = 500


@dataclass
class Test:
    """Describes a test set, and the options of `evaluate_bridge` for it."""

    task: str
    data: Path | None = None
    languages: list[str] = field(default_factory=list)
    rows: int | None = None
    suites: list | None = None
    options: dict = field(default_factory=dict)


@dataclass
class Study:
    stage1: Recipe
    task_recipe: dict
    """The recipe's fields for stages 2 and 3."""
    translation: Test
    task: Test


def load_recipe(config, *flags):
    return train_xbridge.recipe_from(train_xbridge.parser().parse_args([f"--config={config}", "--output_dir=", *flags]))


def paper(args):
    task_recipe = {"task_data": args.task_data, "metric": "accuracy", "instruction": BENCHMARKS["maths"].instruction}
    recipe = load_recipe("paper", f"--data={args.data}", *args.flags)
    maths = Test("maths", args.mgsm, options={"max_new_tokens": 512})
    return Study(recipe, task_recipe, Test("translation", args.flores), maths)


def twin(args):
    """Builds the CPU study. SmolLM2-135M solves almost none of MGSM, so questions about captions replace that task."""
    flags = [f"--translator={args.translator}", f"--data={args.multi30k / 'train'}", *TWIN_FLAGS, *args.flags]
    test = args.multi30k / args.split
    rows = caption_questions.training_rows(read_corpus(args.multi30k / "train", ["de"]))
    options = {"metrics": {"accuracy": caption_questions.first_colour}, "max_new_tokens": 32}
    return Study(
        load_recipe("cpu", *flags, "--languages", "de", "fr"),
        {"task_data": rows, "instruction": caption_questions.INSTRUCTION},
        Test("translation", test, ["de:en", "de:fr", "de:cs", "cs:en"], TWIN_SENTENCES, options={"batch_size": 64}),
        Test("maths", suites=caption_questions.suites(read_corpus(test, ["de"])), options=options),
    )


def variants(study, folder):
    """Returns each run's recipe and tests by name. A run comes after the one that it starts from."""
    base, translation, task = study.stage1, [study.translation], [study.task]
    skip = {
        name: replace(getattr(base, name), max_steps=0) for name in ("stage1", "stage1_decoder", "stage2", "stage3")
    }
    no_warm_start = replace(base, warm_start=WarmStart(encoder_steps=0, decoder_steps=0))

    def continued_from(name, *skipped):
        fields = dict.fromkeys(("llm", "translator", "data")) | {phase: skip[phase] for phase in skipped}
        return replace(base, start_from=str(folder / name), bridge={}, **study.task_recipe | fields)

    skip_stage1 = {name: skip[name] for name in ("stage1", "stage1_decoder")}
    no_stage1 = replace(no_warm_start, **skip_stage1, **study.task_recipe)
    table = {
        "stage 1": (base, translation + task),
        "no stage 3": (continued_from("stage 1", "stage3"), task),
        "all stages": (continued_from("no stage 3", "stage2"), task),
        "no stage 1": (no_stage1, task),
        "no transport loss": (replace(base, bridge=base.bridge | {"transport_loss_weight": 0.0}), translation),
        "last layer": (replace(base, bridge=base.bridge | {"llm_layer": -1}), translation),
    }
    if no_warm_start != base:  # The paper's recipe has no warm start to remove.
        table["no warm start"] = no_warm_start, translation
    return table


def scores(folder, test, systems, instruction):
    """Evaluates the bridge in `folder` on a test set, or reads the results that an earlier call saved there."""
    if not (path := folder / f"{test.task}.json").exists():
        model, processor = AutoModel.from_pretrained(folder).to(default_device()), AutoProcessor.from_pretrained(folder)
        processor.instruction = instruction  # Stage 1's bridge and the baselines get the instruction too.
        suites = test.suites or read_suites(model.config, processor, test.task, test.data, test.languages)
        suites = [suite.first(test.rows) for suite in suites]
        results = evaluate_bridge(model, processor, suites, test.task, systems, **test.options)
        path.write_text(json.dumps(list(map(asdict, results))))
    records = json.loads(path.read_text())
    return [
        Result(**each | {"scores": {k: ScoreWithInterval(**v) for k, v in each["scores"].items()}}) for each in records
    ]


def main(args):
    study = {"paper": paper, "twin": twin}[args.size](args)
    for name, (recipe, tests) in variants(study, args.output_dir).items():
        folder = args.output_dir / name
        if not (folder / "config.json").exists():
            train_bridge(replace(recipe, output_dir=str(folder)))
        # The two baselines are the same in every run, so they are scored once.
        systems = ["mappings", "cascade", "direct"] if name == "stage 1" else ["mappings"]
        for test in tests if args.only != "train" else ():
            results = scores(folder, test, systems, study.task_recipe["instruction"])
            print(f"\n## {name}\n\n{results_table(results)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = parser.add_subparsers(dest="size", required=True)
    needs = {"paper": ["data", "task_data", "flores", "mgsm"], "twin": ["translator", "multi30k"]}
    for size, paths in needs.items():
        options = sizes.add_parser(size, epilog="Other flags go to `hf-lmtools train xbridge`.")
        for path in (*paths, "output_dir"):
            options.add_argument(f"--{path}", type=Path, required=True)
        options.add_argument("--only", choices=["train"], help="Trains without scoring.")
    options.add_argument("--split", choices=["val", "test_2016_flickr"], default="test_2016_flickr")
    arguments, arguments.flags = parser.parse_known_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_lmtools").setLevel(logging.INFO)
    main(arguments)
