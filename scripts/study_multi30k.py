"""Compares the CPU recipe with the paper's recipe on Multi30k, for equal training time. See docs/benchmarks.md.

.venv/bin/python scripts/study_multi30k.py default --translator T --multi30k FOLDER --output_dir runs/default
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from transformers import pipeline

from hf_lmtools import read_corpus
from hf_lmtools.metrics import translation
from hf_lmtools.training.run_folder import RunFolder

CONFIGS = Path(__file__).parents[1] / "configs/xbridge"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST = "test_2016_flickr"
EARLY_SECONDS = 150
TUNING_SENTENCES = 200


def start_training(args, config, folder, *flags):
    command = [Path(sys.executable).with_name("hf-lmtools"), "train", "xbridge", "--config", CONFIGS / config]
    command += ["--translator", args.translator, "--llm", LLM, "--data", args.multi30k / "train"]
    command += ["--languages", "de", "fr", "--route_rows", 0, "--articleless_share", 0, "--output_dir", folder, *flags]
    return subprocess.Popen(list(map(str, command)), stdout=sys.stderr), time.monotonic()


def seconds_taken(process, started):
    if process.wait():
        sys.exit("Training failed.")
    return round(time.monotonic() - started)


def bleu(args, folder, split, directions, sentences=None):
    corpus = read_corpus(args.multi30k / split, ["de", "fr", "cs"])
    sides = {language: texts[:sentences] for language, texts in {"en": corpus.english, **corpus.sources}.items()}
    bridge, scores = pipeline("xbridge", model=str(folder), route="mappings", batch_size=64, max_new_tokens=64), {}
    for source, targets in directions.items():
        answers = bridge(sides[source], src_lang=source, tgt_langs=targets)
        for column, target in enumerate(targets):
            outputs = [row[column]["generated_text"] for row in answers]
            scores[f"{source}-{target}"] = round(translation.bleu(outputs, sides[target], target).value, 1)
    return scores


def report(**figures):
    print(json.dumps(figures), flush=True)


def study_default(args):
    """Scores the finished run, and also the last checkpoint that it had saved after `EARLY_SECONDS`."""
    final, early = args.output_dir / "final", args.output_dir / "early"
    run = start_training(args, "cpu.yaml", final)
    time.sleep(EARLY_SECONDS)
    if checkpoint := RunFolder(final, overwrite=True).last_checkpoint("stage1"):
        shutil.copytree(checkpoint, early)
    report(seconds=seconds_taken(*run), **bleu(args, final, args.split, {"de": ["en", "fr", "cs"], "cs": ["en"]}))
    if checkpoint:
        report(seconds=EARLY_SECONDS, checkpoint=Path(checkpoint).name, **bleu(args, early, args.split, {"de": ["en"]}))


def study_quarter(args):
    """Trains only the CPU recipe's encoder side, which is all that de-en needs, scaled to end in `EARLY_SECONDS`."""
    flags = ["--warm_start.texts=36000", "--warm_start.encoder_steps=1200", "--stage1.max_steps=120"]
    flags += ["--stage1_decoder.max_steps=0", "--validation_sentences=0"]
    seconds = seconds_taken(*start_training(args, "cpu.yaml", args.output_dir, *flags))
    report(seconds=seconds, validation=bleu(args, args.output_dir, "val", {"de": ["en"]}, TUNING_SENTENCES)["de-en"])
    if args.split != "val":
        report(**bleu(args, args.output_dir, args.split, {"de": ["en"]}))


def study_paper(args):
    """Trains the paper's recipe at each learning rate, and scores the best one by validation on the test set."""
    tuned = {}
    for rate in args.learning_rates:
        folder = args.output_dir / f"{args.steps}-steps-at-{rate}"
        phase = {"learning_rate": rate, "batch_size": args.batch_size, "max_steps": args.steps}
        flags = [f"--stage1.{name}={value}" for name, value in phase.items()]
        # These save the recipe the time for translating sources and for validation.
        flags += ["--synthetic_sources=false", "--validation_sentences=0"]
        flags += ["--bridge.scores_language=false"]  # This gives it the same decoder loss as the other recipes.
        seconds = seconds_taken(*start_training(args, "paper.yaml", folder, *flags))
        tuned[folder] = bleu(args, folder, "val", {"de": ["en"]}, TUNING_SENTENCES)["de-en"]
        report(**phase, seconds=seconds, validation=tuned[folder])
    if args.split != "val":
        best = max(tuned, key=tuned.get)
        report(best=best.name, **bleu(args, best, args.split, {"de": ["en"]}))


if __name__ == "__main__":
    studies = {"default": study_default, "quarter": study_quarter, "paper": study_paper}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=studies)
    parser.add_argument("--translator", required=True)
    parser.add_argument("--multi30k", type=Path, required=True, help="The folder with train.en, val.de and so on.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--split", choices=["val", TEST], default=TEST)
    paper = parser.add_argument_group("options for the paper's recipe")
    paper.add_argument("--learning_rates", type=float, nargs="+", default=[3e-4, 1e-3, 2e-3])
    paper.add_argument("--batch_size", type=int, default=16)
    paper.add_argument("--steps", type=int, default=450, help="Choose as many steps as take ten minutes.")
    arguments = parser.parse_args()
    studies[arguments.recipe](arguments)
