"""Publishes a model, a processor or a config from memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from ..models.common.mixins import UPLOAD_OPTIONS
from .descriptions import card_for
from .leaks import check_for_leaks, check_loadable_by_others, local_backbones, remove_local_names
from .release import Release
from .results import table_from_file, validation_tables


def publish(model: Any, repo_id: str, *, token: str | bool | None = None, **options: Any) -> CommitInfo:
    """Uploads a model with its card, or a processor or a config alone, in one commit. `push_to_hub` calls this.

    `options` are those of `prepare`, and `private`, `revision`, `create_pr`, `commit_message` and
    `commit_description` as in Transformers.
    """
    upload_options = {name: options.pop(name) for name in UPLOAD_OPTIONS if name in options}
    return prepare(model, repo_id, token=token, **options).upload(token, **upload_options)


def prepare(
    model: Any,
    repo_id: str,
    *,
    processor: Any = None,
    validation: Mapping[str, Any] | None = None,
    results: Sequence[str | Path] = (),
    license: str | None = None,
    tags: Sequence[str] | None = None,
    bundle_local: bool = False,
    token: str | bool | None = None,
    max_shard_size: int | str = "50GB",
    state_dict: dict[str, Any] | None = None,
) -> Release:
    """Saves and checks what would be uploaded.

    Args:
        processor: the bridge's processor or the small model's tokenizer, to go into the same commit.
        validation: scores for the card, such as a training result's `scores`.
        results: files with what `hf-lmtools eval` prints under `--json`, each named after its test set.
        license: a Hub licence id. By default a bridge takes its backbones', and a small model has none.
        tags: further tags for the card.
        bundle_local: uploads the weights of backbones that exist only on this disk, instead of refusing.
        state_dict: the weights, if they had to be gathered from several processes.
    """
    release, card = Release(repo_id), ""
    if hasattr(model, "state_dict"):
        check_loadable_by_others(model, bundle_local)
        tables = [*map(table_from_file, _as_list(results)), *validation_tables(validation or {})]
        tags = [*(model.model_tags or ()), *_as_list(tags)]
        release.card = card_for(model, processor, repo_id.rpartition("/")[2], tables, license, tags, token)
        card = release.card.render(repo_id)
        bundle = {"bundle_backbones": roles} if (roles := local_backbones(model)) else {}
        model.save_pretrained(release.folder, state_dict=state_dict, max_shard_size=max_shard_size, **bundle)
    else:
        model.save_pretrained(release.folder)
    if processor is not None:
        processor.save_pretrained(release.folder)
    remove_local_names(release.folder)
    check_for_leaks(release.folder, card, token)
    return release


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Path) else list(items or ())
