"""`hf-lmtools publish`: uploads a saved model or the TUBE metric to the Hub."""

import json

from huggingface_hub.utils import httpx
from jsonargparse import ArgumentParser, Namespace
from tabulate import tabulate

from ..hub.metric_space import prepare_metric
from ..hub.release import Release
from ..hub.saved_models import prepare_folder
from ..metrics.paths import METRICS
from ..models.xbridge.backbones import SUB_CONFIGS

MODEL_OPTIONS = ("results", "license", "tags", "bundle_local")


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Check a saved model and upload it with a model card, or upload the metric.")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--model", type=str, help="Upload the bridge or small model in this folder.")
    what.add_argument("--metric", choices=METRICS, help="Upload this metric as a Space.")
    parser.add_argument("--repo_id", type=str, required=True, help="Upload to this repository, as owner/name.")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="Only show the files and the card.")
    parser.add_argument("--private", action="store_true", help="Create the repository as a private one.")
    parser.add_argument("--revision", type=str, help="Commit to this branch, which is created if needed.")
    parser.add_argument("--commit_message", type=str, help="Use this message for the commit.")
    parser.add_argument("--results", nargs="+", type=str, help="Add these files of `eval --json` output to the card.")
    parser.add_argument("--license", type=str, help="Set a Hub licence id. A bridge defaults to its backbones'.")
    parser.add_argument("--tags", nargs="+", type=str, help="Add these tags to the card.")
    parser.add_argument("--bundle_local", action="store_true", help="Also upload backbones that are not on the Hub.")
    for role in SUB_CONFIGS:
        parser.add_argument(f"--{role}", type=str, help=f"Refer to the bridge's local {role} by this Hub id.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser


def run(args: Namespace) -> str:
    try:
        release = _prepare(args)
        assert release.card is not None
        if args.dry_run:
            sizes, card = release.sizes(), release.card.render(args.repo_id)
            table = tabulate(sizes.items(), ["file", "bytes"], intfmt=",")
            shown = f"{card}\n{table}\n\nNothing was uploaded to {args.repo_id}."
            return json.dumps({"files": sizes, "card": card}) if args.json else shown
        commit = release.upload(
            private=args.private or None, revision=args.revision, commit_message=args.commit_message
        )
    except httpx.TransportError as error:
        raise OSError(f"The Hub could not be reached ({error}). Check the connection, and run this again.") from error
    return json.dumps({"url": commit.repo_url, "commit": commit.oid}) if args.json else f"Published {commit.repo_url}"


def _prepare(args: Namespace) -> Release:
    backbones, options = ({name: args[name] for name in names if args[name]} for names in (SUB_CONFIGS, MODEL_OPTIONS))
    if args.model is not None:
        return prepare_folder(args.model, args.repo_id, backbones, **options)
    if given := [*backbones, *options]:
        raise ValueError(f"--{given[0]} is for a model. Leave it out with --metric.")
    return prepare_metric(args.metric, args.repo_id)
