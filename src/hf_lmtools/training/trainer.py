"""What both trainers do otherwise than Transformers' own: where they resume, when they stop, and what they upload."""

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
from .run_folder import last_whole_checkpoint

TIMINGS = ("runtime", "per_second", "preparation_time")


class _CurrentIntervals(TrainerCallback):
    """A resumed Trainer would log, evaluate and save as often as its checkpoint says, whatever its arguments do."""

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
    """Trainer would upload its whole folder, whose pickled arguments hold local paths and any `hub_token`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.push_in_progress: PushInProgress | None = None
        super().__init__(*args, **kwargs)
        self.add_callback(StopOnDivergence)
        self.add_callback(_CurrentIntervals)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """`True` resumes from the last checkpoint that is whole. The default is that of the training arguments."""
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} has no whole checkpoint. Leave out `resume_from_checkpoint`.")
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
        """Saves the model, and uploads it with its processor and a card. `options` are as for `hf_lmtools.publish`."""
        pushes, self.args.push_to_hub = self.args.push_to_hub, False  # Or saving would call this again.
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
        """Those of the weights as they are now, if these were evaluated."""
        has_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train
        step = self.state.best_global_step if has_best else self.state.global_step
        return {
            name.removeprefix("eval_"): value
            for entry in self.state.log_history
            for name, value in entry.items()
            if entry["step"] == step and name.startswith("eval_") and not name.endswith(TIMINGS)
            if isinstance(value, int | float)
        }
