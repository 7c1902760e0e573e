"""Defines the base class of both trainers, which changes how `Trainer` resumes, stops and uploads."""

from pathlib import Path
from typing import Any

from accelerate import PartialState
from huggingface_hub import HfApi
from transformers import Trainer, TrainerCallback
from transformers.utils import PushInProgress

from ..hub.leaks import check_loadable_by_others
from ..hub.publishing import prepare, publish
from ..hub.release import check_visibility
from ..runtime.compiling import Compiling
from .divergence import StopOnDivergence
from .options import trainer_arguments
from .run_folder import last_complete_checkpoint

TIMINGS = ("runtime", "per_second", "preparation_time")


class _CurrentIntervals(TrainerCallback):
    """Makes a resumed run log, evaluate and save at the intervals in its arguments, not those in its checkpoint."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)


def publish_if_asked(recipe: Any, model: Any, processor: Any, scores: dict[str, Any]) -> None:
    """Uploads a recipe's finished model, if its `training` has `push_to_hub`."""
    arguments = trainer_arguments(recipe)
    if arguments.get("push_to_hub") and PartialState().is_main_process:
        fields = {"token": "hub_token", "private": "hub_private_repo", "revision": "hub_revision"}
        options = {option: arguments.get(field) for option, field in fields.items()}
        publish(model, arguments["hub_model_id"], processor=processor, validation=scores, **options)


class BaseTrainer(Trainer):
    """A `Trainer` that skips incomplete checkpoints, stops on divergence, and uploads only the model's own files.

    The stock `Trainer` uploads its whole folder, whose pickled arguments hold local paths and any `hub_token`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.push_in_progress: PushInProgress | None = None
        super().__init__(*args, **kwargs)
        self.add_callback(StopOnDivergence)
        self.add_callback(_CurrentIntervals)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Trains the model, like `Trainer.train`.

        Args:
            resume_from_checkpoint: a checkpoint's folder, or `True` for the last complete checkpoint in `output_dir`.
                The default is the training argument of the same name.
            args: further positional arguments of `Trainer.train`.
            kwargs: further keyword arguments of `Trainer.train`.

        Returns:
            A `TrainOutput` with the number of steps, the training loss and the run's metrics.

        Raises:
            ValueError: if there is no checkpoint to resume from, or training diverges.
        """
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"No complete checkpoint in {self.args.output_dir}. Unset `resume_from_checkpoint`.")
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            for part in self.model.modules():
                if isinstance(getattr(part, "compiling", None), Compiling):
                    part.compiling.expected_flops = None

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.args.hub_strategy not in ("end", "every_save"):
            raise ValueError(
                f"`hub_strategy={self.args.hub_strategy.value!r}` would upload pickles and local paths. Use "
                "'every_save' or 'end'."
            )
        check_loadable_by_others(self.model)
        super().init_hf_repo(*args, **kwargs)
        check_visibility(HfApi(token=self.args.hub_token), self.hub_model_id, "model", self.args.hub_private_repo)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **options: Any,
    ) -> Any:
        """Saves the model, and uploads it with its processor and a model card.

        Args:
            commit_message: the message of the Hub commit.
            blocking: whether to wait for the upload to finish.
            token: the Hub token. The default is `hub_token`.
            revision: the branch to commit to. The default is `hub_revision`.
            private: whether the repository is private. The default is `hub_private_repo`.
            options: further arguments of `hf_lmtools.publish`.

        Returns:
            The upload's result, or a future for it if `blocking` is false. Other processes than the main one get
            `None`.
        """
        pushes, self.args.push_to_hub = self.args.push_to_hub, False  # Otherwise, saving would call this again.
        try:
            self.save_model()
        finally:
            self.args.push_to_hub = pushes
        upload = self._start_upload(commit_message, token, revision, private, **options)
        return upload.result() if upload is not None and blocking else upload

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != "end":
            self._start_upload(f"Training in progress, step {self.state.global_step}")

    def _start_upload(
        self,
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **options: Any,
    ) -> Any:
        args, token = self.args, token or self.args.hub_token
        weights = self.accelerator.get_state_dict(self.model) if self.is_fsdp_enabled else None
        if not self.is_world_process_zero():
            return None
        self.callback_handler.on_push_begin(args, self.state, self.control)
        repo_id = self.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name
        options = {"processor": self.processing_class, "validation": self._current_scores(), **options}
        release = prepare(self.model, repo_id, token=token, state_dict=weights, **options)
        if self.push_in_progress is not None:
            self.push_in_progress.wait_until_done()
        private = args.hub_private_repo if private is None else private
        upload = HfApi().run_as_future(release.upload, token, private, revision or args.hub_revision, False, message)
        self.push_in_progress = PushInProgress([upload])
        return upload

    def _current_scores(self) -> dict[str, float]:
        """Returns the evaluation scores of the current weights, or nothing if these weights were not evaluated."""
        has_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train
        step = self.state.best_global_step if has_best else self.state.global_step
        return {
            name.removeprefix("eval_"): value
            for entry in self.state.log_history
            for name, value in entry.items()
            if entry["step"] == step and name.startswith("eval_") and not name.endswith(TIMINGS)
            if isinstance(value, int | float)
        }
