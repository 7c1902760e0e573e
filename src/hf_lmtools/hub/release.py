"""Collects files in a temporary folder, and uploads them to the Hub as one commit."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitInfo, HfApi, RepoCard
from huggingface_hub.constants import REPOCARD_NAME
from huggingface_hub.utils import validate_repo_id

from .cards import Card
from .stale_code import upgrade_code

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def check_visibility(api: HfApi, repo_id: str, repo_type: str, private: bool | None) -> None:
    """Raises if `private` is set for a public repository, because the Hub applies it only to a new repository."""
    if private and not api.repo_info(repo_id, repo_type=repo_type).private:
        raise ValueError(
            f"{repo_id} exists and is public, so nothing was uploaded. Make it private in its settings, pass another "
            "`repo_id`, or leave out `private`."
        )


class Release:
    """A temporary folder of files to publish, which is deleted with this object. Only `upload` writes to the Hub."""

    def __init__(self, repo_id: str, repo_type: str = "model") -> None:
        validate_repo_id(repo_id)
        self.repo_id, self.repo_type = repo_id, repo_type
        self.card: Card | None = None
        self._temporary = TemporaryDirectory()
        self.folder = Path(self._temporary.name)

    def sizes(self) -> dict[str, int]:
        """Returns each file's size in bytes. The card is not included, because `upload` writes it."""
        files = sorted(filter(Path.is_file, self.folder.rglob("*")))
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}

    def upload(
        self,
        token: str | bool | None = None,
        private: bool | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        commit_message: str | None = None,
        commit_description: str | None = None,
    ) -> CommitInfo:
        api, sdk = HfApi(token=token), "static" if self.repo_type == "space" else None
        url = api.create_repo(self.repo_id, repo_type=self.repo_type, private=private, space_sdk=sdk, exist_ok=True)
        repo: dict = {"repo_id": url.repo_id, "repo_type": self.repo_type}  # This id always includes the owner.
        check_visibility(api, url.repo_id, self.repo_type, private)
        if revision is not None and not revision.startswith("refs/pr/"):
            api.create_branch(**repo, branch=revision, exist_ok=True)
        repo["revision"] = revision
        if self.card is not None:
            has_card = api.file_exists(**repo, filename=REPOCARD_NAME)
            earlier = RepoCard.load(api.hf_hub_download(**repo, filename=REPOCARD_NAME)) if has_card else None
            (self.folder / REPOCARD_NAME).write_text(self.card.render(url.repo_id, earlier), encoding="utf-8")
        # An earlier `model.safetensors` would be loaded instead of new shards, so all earlier weights are deleted.
        stale = list(WEIGHT_FILES) if any(self.folder.glob("model*.safetensors")) else []
        if self.repo_type == "model" and any(self.folder.glob("*.py")):
            others = set(api.list_repo_files(**repo)) - self.sizes().keys()
            code = [name for name in others if name.endswith(".py") and "/" not in name]
            stale += upgrade_code(self.folder, [Path(api.hf_hub_download(**repo, filename=name)) for name in code])
        return api.upload_folder(
            **repo,
            folder_path=self.folder,
            delete_patterns=stale or None,
            create_pr=create_pr,
            commit_message=commit_message or "Upload with hf-lmtools",
            commit_description=commit_description,
        )
