"""Publishes a metric as a Space, which is where `evaluate.load("owner/name")` looks for one."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, RepoCard

from ..metrics.paths import metric_path
from .cards import CARD_FILE, TEMPLATES, Card
from .release import Release


def publish_metric(name: str, repo_id: str, **options: Any) -> CommitInfo:
    """`options` are `token`, `private`, `revision`, `create_pr`, `commit_message` and `commit_description`."""
    return prepare_metric(name, repo_id).upload(**options)


def prepare_metric(name: str, repo_id: str) -> Release:
    source, release = Path(metric_path(name)), Release(repo_id, "space")
    script = f"{repo_id.rpartition('/')[2]}.py"  # `evaluate` asks for the file that is named after the Space
    shutil.copyfile(source / f"{name}.py", release.folder / script)
    shutil.copyfile(TEMPLATES / "metric.html", release.folder / "index.html")
    card = RepoCard.load(source / CARD_FILE)
    before, _, after = card.text.partition(f'hf_lmtools.metric_path("{name}")')
    metadata, fields = card.data.to_dict() | {"sdk": "static"}, {"before": before, "after": after}
    release.card = Card("metric.md", metadata, fields, lambda earlier: metadata["license"])
    return release
