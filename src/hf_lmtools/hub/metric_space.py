"""Publishes a metric as a Space, which is where `evaluate.load("owner/name")` looks for one."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, RepoCard
from huggingface_hub.constants import REPOCARD_NAME

from ..metrics.paths import metric_path
from .cards import TEMPLATES, Card
from .release import Release


def publish_metric(name: str, repo_id: str, **options: Any) -> CommitInfo:
    """Uploads a metric as a static Space, so that `evaluate.load(repo_id)` finds it.

    The Space holds only the metric's script and card. Its users still need this package.

    Args:
        name: the metric's name, which is `"tube"`.
        repo_id: the Space to create or update, as `owner/name`.
        **options: `token`, `private`, `revision`, `create_pr`, `commit_message` and `commit_description`, as in
            Transformers' `push_to_hub`.

    Returns:
        The `CommitInfo` of the upload.
    """
    return prepare_metric(name, repo_id).upload(**options)


def prepare_metric(name: str, repo_id: str) -> Release:
    source, release = Path(metric_path(name)), Release(repo_id, "space")
    script = f"{repo_id.rpartition('/')[2]}.py"  # `evaluate` loads the script that is named after the Space.
    shutil.copyfile(source / f"{name}.py", release.folder / script)
    shutil.copyfile(TEMPLATES / "metric.html", release.folder / "index.html")
    card = RepoCard.load(source / REPOCARD_NAME)
    before, _, after = card.text.partition(f'hf_lmtools.metric_path("{name}")')
    release.card = Card("metric.md", card.data.to_dict() | {"sdk": "static"}, {"before": before, "after": after})
    return release
