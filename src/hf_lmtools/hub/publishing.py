"""Uploads a model, a processor or a config that is loaded in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from ..models.common.mixins import UPLOAD_OPTIONS
from .cards import card_for
from .leaks import check_for_leaks, check_loadable_by_others, local_backbones, remove_local_names
from .release import Release
from .results import table_from_file, validation_tables


def publish(model: Any, repo_id: str, *, token: str | bool | None = None, **options: Any) -> CommitInfo:
    """Uploads a model with its code and a model card, in one commit. `model.push_to_hub` calls this.

    The model is saved to a temporary folder and checked there, so no local path, access token or pickle is uploaded.

    Args:
        model: a bridge, a small model, or a PEFT model around either. A processor or a config is uploaded alone,
            without a card.
        repo_id: the repository to create or update, as `owner/name`.
        token: a Hub access token. The default is the one from `hf auth login` or `HF_TOKEN`.
        **options: `private`, `revision`, `create_pr`, `commit_message`, `commit_description` and `max_shard_size`
            as in Transformers' `push_to_hub`, and the keyword arguments below.

    Keyword Args:
        processor: the bridge's processor or the small model's tokenizer, to upload in the same commit.
        validation: scores for the card, such as a training result's `scores`.
        results: files that hold the output of `hf-lmtools eval ... --json`. Each file's name names its test set.
        license: a Hub licence id. By default a bridge takes its backbones' licence, and a small model has none.
        tags: more tags for the card.
        bundle_local: whether to upload the weights of backbones that exist only on this machine.

    Returns:
        The `CommitInfo` of the upload.

    Raises:
        ValueError: if others could not load the model, if a local path or an access token would be published, if the
            backbones forbid `license`, or if `private` is set for a repository that is already public.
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
    """Saves and checks the files that `publish` uploads, without uploading them.

    The arguments are described there. `state_dict` holds the weights if they were gathered from several processes.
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
