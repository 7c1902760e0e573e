"""The task classes. Each picks an attention pattern and its targets; the backbone and the loss are shared."""

import copy
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, SequenceClassifierOutput
from transformers.utils import can_return_tuple

from ..common.padding import IGNORE_INDEX
from .backbone import LMToolsModel, LMToolsPreTrainedModel, accepts_past_key_values
from .configuration_lmtools import LMToolsConfig
from .generation_lmtools import BlockSampling
from .heads import Head
from .masks import Places, locate

Scored = tuple[BaseModelOutputWithPast, Tensor, Tensor | None]
"""The backbone's output, each position's target or -100, and the targets' weights if they differ."""


class LMToolsWithHead(LMToolsPreTrainedModel):
    """A backbone and a head. Subclasses say what is predicted from what."""

    objective: str
    accepts_loss_kwargs = True
    _has_seen_masks = False
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: LMToolsConfig) -> None:
        config = config.for_objective(self.objective)
        barred_id = None if self.objective == "causal" else config.required_mask_token_id()
        super().__init__(config)
        self.model = LMToolsModel(config)
        self.lm_head = Head(config, barred_id)
        # Trainer counts the labels as this says, and would go by the class's name.
        self.loss_type = "ForCausalLM" if self.objective == "causal" else "ForMaskedLM"
        self.post_init()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """Takes the new table alone, and keeps the correction and the barred token. Resizing calls this."""
        if isinstance(new_embeddings, nn.Linear):
            self.lm_head.set_weight(new_embeddings.weight)  # type: ignore[arg-type]
        else:  # an adapter around the head
            self.lm_head = new_embeddings  # type: ignore[assignment]

    def _adapter_added(self) -> None:
        """Some adapters take the head for a plain linear layer, and would drop its correction and barred token."""
        super()._adapter_added()
        wrapper: Any = self.lm_head
        if hasattr(wrapper, "token_adapter") and (self.config.head_correction_rank or self.objective != "causal"):
            raise ValueError(
                "`trainable_token_indices` would bypass this head's correction or its ban on the mask token. Load the "
                'model again, and use `modules_to_save=["embed_tokens"], ensure_weight_tying=True` instead.'
            )
        for name, layer in getattr(wrapper, "modules_to_save", {}).items():
            if not isinstance(layer, Head):  # from `ensure_weight_tying`
                wrapper.modules_to_save[name] = copy.deepcopy(wrapper.original_module)
                wrapper.modules_to_save[name].weight = layer.weight

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if self.config.head_correction_rank and not self.config.tie_word_embeddings:  # a merged adapter untied it
            self.lm_head.fold_correction()
            self.config.head_correction_rank = 0
        super().save_pretrained(*args, **kwargs)

    @accepts_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Returns the logits and, given labels, the mean loss of a target. See `LMToolsModel` for the inputs.

        Args:
            labels: the clean tokens, unshifted, with -100 for those that are no target. Padding never is one.
            logits_to_keep: the number of last positions, or the indices of those, to return logits for; 0 for all.
            skip_logits: returns no logits, which are most of a small model's memory. By default, only in training
                mode with labels.
            num_items_in_batch: the targets of the whole optimiser step, when this batch is a part of it. A tensor is
                taken as Trainer counts: every label but -100, and for a causal model those after the first column.
            kwargs: for a causal model, `shift_labels` gives each position's next token, in place of `labels`.
        """
        shift_labels = kwargs.pop("shift_labels", None)  # In the signature, Trainer would demand it of every batch.
        inputs = kwargs | {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "attention_mask": attention_mask}
        inputs |= {"position_ids": position_ids, "cache": cache, "use_cache": use_cache}
        loss = logits = None
        if shift_labels is not None and self.objective != "causal":
            raise ValueError(
                f"The {self.objective} objective predicts no next token. Pass `labels`, not `shift_labels`."
            )
        labels = labels if shift_labels is None else shift_labels
        if labels is None:
            if self.training and num_items_in_batch is not None:
                self._check_outside_loss(input_ids)
            output = self.model(**inputs)
        else:
            places = self.model.locate(labels, attention_mask, position_ids, cache)
            is_shifted = shift_labels is not None
            labelled = (labels[:, int(self.objective == "causal" and not is_shifted) :] != IGNORE_INDEX).sum()
            labels = self._targets(labels.where(places.is_real, IGNORE_INDEX), places, is_shifted)
            inputs |= {"places": places, "use_cache": bool(use_cache)}
            output, targets, weights = self._score(inputs, labels, places)
            count = (labels != IGNORE_INDEX).sum().clamp(min=1)
            if isinstance(num_items_in_batch, Tensor):
                # Trainer also counts labels that are no target, such as the first after left padding. So its count
                # gives only this batch's share of the step, and the loss stays a mean over the real targets.
                count = num_items_in_batch * (count / labelled.clamp(min=1))
            elif num_items_in_batch is not None:
                count = count.new_tensor(num_items_in_batch)
            weights = torch.ones_like(targets, dtype=torch.float32) if weights is None else weights
            flat = (each.flatten(0, 1) for each in (output.last_hidden_state, targets, weights))
            loss = self.model.executor.summed_loss(self.lm_head, *flat) / count
        if not (self.training and labels is not None if skip_logits is None else skip_logits):
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(output.last_hidden_state[:, kept])
        return CausalLMOutputWithPast(loss, logits, output.cache, output.hidden_states, output.attentions)

    def _check_outside_loss(self, input_ids: Tensor | None) -> None:
        """Trainer has kept the labels for a loss of its own. With nothing hidden, that would teach copying."""
        if self.objective == "causal" or input_ids is None:
            return
        if self._has_seen_masks or self.config.mask_token_id in input_ids:
            self._has_seen_masks = True  # a later small batch may have none by chance
        else:
            raise ValueError(
                "This model hides tokens when it gets `labels`, and Trainer has withheld them. Leave out "
                "`label_smoothing_factor` and `compute_loss_func`, or mask the batches in the collator."
            )

    def scored_labels(self, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
        """Returns `labels` with -100 wherever one is no target, so that Trainer's count of them is exact."""
        places = self.model.locate(labels, attention_mask, position_ids, None)
        targets = self._targets(labels.where(places.is_real, IGNORE_INDEX), places, False)
        return targets.roll(int(self.objective == "causal"), dims=1)

    def _targets(self, labels: Tensor, places: Places, is_shifted: bool) -> Tensor:
        """What each position may be asked for."""
        return labels.where(labels != self.config.required_mask_token_id(), IGNORE_INDEX)

    def _score(self, inputs: dict[str, Any], targets: Tensor, places: Places) -> Scored:
        return self.model(**inputs), targets, None

    def _hide(self, inputs: dict[str, Any], weights: Tensor) -> dict[str, Any]:
        """The inputs with the mask token wherever there is a weight."""
        mask_id = torch.tensor(self.config.mask_token_id, device=weights.device)
        if inputs["input_ids"] is not None:
            return inputs | {"input_ids": inputs["input_ids"].where(weights == 0, mask_id)}
        mask_embedding = self.get_input_embeddings()(mask_id)
        return inputs | {"inputs_embeds": inputs["inputs_embeds"].where(weights[..., None] == 0, mask_embedding)}


class LMToolsForCausalLM(LMToolsWithHead, GenerationMixin):
    """Predicts each token from those before it."""

    objective = "causal"

    def _targets(self, labels: Tensor, places: Places, is_shifted: bool) -> Tensor:
        if is_shifted:
            return labels
        continues = places.document[:, 1:] == places.document[:, :-1]
        return F.pad(labels[:, 1:].where(continues, IGNORE_INDEX), (0, 1), value=IGNORE_INDEX)

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.executor.generate(self, *args, **kwargs)


class LMToolsForMaskedLM(LMToolsWithHead):
    """Predicts hidden tokens from both sides.

    Given labels that equal its input, it hides `config.mask_probability` of them by itself. A batch that is masked
    already, as by `DataCollatorForLanguageModeling`, is scored as it is, and so is one of `inputs_embeds`.
    """

    objective = "masked"

    def _score(self, inputs: dict[str, Any], targets: Tensor, places: Places) -> Scored:
        is_target, ids = targets != IGNORE_INDEX, inputs["input_ids"]
        if ids is None or (is_target & (ids != targets)).any():
            return super()._score(inputs, targets, places)
        weights = masking_weights(is_target, self.config.mask_probability)
        if not self.training:  # a plain mean: how many were hidden by chance should not move a reported figure
            weights = weights * is_target.sum() / weights.sum().clamp(min=1)
        return self.model(**self._hide(inputs, weights)), targets.where(weights > 0, IGNORE_INDEX), weights


class LMToolsForBlockDiffusion(LMToolsWithHead, BlockSampling):
    """BD3-LM (Arriola et al., 2025): causal between blocks, and masked diffusion within each.

    Given labels, it hides some of each block and returns an unbiased estimate of the negative ELBO a target. The
    logits and states are then those of the noisy text.
    """

    objective = "block_diffusion"

    def _score(self, inputs: dict[str, Any], targets: Tensor, places: Places) -> Scored:
        is_target, name = targets != IGNORE_INDEX, "input_ids" if inputs["input_ids"] is not None else "inputs_embeds"
        if inputs["cache"] is not None or (inputs["attention_mask"] is not None and inputs["attention_mask"].ndim > 2):
            raise ValueError("The diffusion loss makes its own pattern. Pass `labels` with no cache and no 4D mask.")
        if name == "input_ids" and (is_target & (inputs[name] != targets)).any():
            raise ValueError(
                "`labels` differ from `input_ids`. Block diffusion draws its own noise: pass the clean, unshifted "
                "tokens as both, as `DataCollatorForLanguageModeling(tokenizer, mlm=False)` does."
            )
        weights = diffusion_weights(is_target, places, self.config.block_size)
        noisy = self._hide(inputs, weights) | {"use_cache": False}
        if self.config.block_size is not None:  # one block has no earlier ones, and needs no clean copy
            noisy |= {name: torch.cat([noisy[name], inputs[name]], dim=1)}
            both = places.as_noisy_copy().followed_by(places)
            noisy |= {"places": both, "position_ids": both.position}
        output, length = self.model(**noisy), targets.shape[1]
        output.last_hidden_state = output.last_hidden_state[:, :length]
        if output.hidden_states:
            output.hidden_states = tuple(each if each is None else each[:, :length] for each in output.hidden_states)
        return output, targets.where(weights > 0, IGNORE_INDEX), weights


def model_for(config: LMToolsConfig) -> LMToolsWithHead:
    """A new model of the config's objective."""
    classes = (LMToolsForCausalLM, LMToolsForMaskedLM, LMToolsForBlockDiffusion)
    return {each.objective: each for each in classes}[config.objective or "causal"](config)


class LMToolsForSequenceClassification(LMToolsPreTrainedModel):
    """Classifies a text by its mean state, or by its last one if the backbone is causal.

    A checkpoint keeps the attention pattern that it was trained with. A new model attends in both directions.
    """

    accepts_loss_kwargs = False
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\."]

    def __init__(self, config: LMToolsConfig) -> None:
        config = config.for_objective(config.objective or "masked")
        super().__init__(config)
        self.model = LMToolsModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """`labels` are class numbers, real values or several 0/1 floats a text, as `config.problem_type` says."""
        kwargs["use_cache"] = False
        output = self.model(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, **kwargs)
        hidden = output.last_hidden_state
        pooled = locate(hidden, attention_mask, position_ids).is_real
        if self.config.objective == "causal":
            pooled = pooled & (pooled.cumsum(1) == pooled.sum(1, keepdim=True))
        logits = self.score((hidden * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True).clamp(min=1))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss, logits, output.hidden_states, output.attentions)


def masking_weights(is_target: Tensor, probability: float) -> Tensor:
    """Hides each target independently. Returns each token's loss weight, which is 0 if it stays shown.

    Here and in `diffusion_weights`, each target's weight averages 1. So the loss is divided by the number of targets,
    which Trainer can count before any noise is drawn. Random numbers are drawn for the targets alone and in one call,
    so that on a CPU the same seed hides the same tokens however the texts are padded, packed or batched.
    """
    draws = torch.rand(int(is_target.sum()), device=is_target.device)
    return _spread((draws < probability) / probability, is_target)


def diffusion_weights(is_target: Tensor, places: Places, block_size: int | None) -> Tensor:
    """Hides `k` of each block's `n` targets, with `k` uniform in `1..n`, and weighs them by `n / k`.

    The weighted loss is an unbiased estimate of the negative ELBO. Drawing a time `t` and weighing by `1 / t` has the
    same mean, but an infinite variance.
    """
    rows = torch.arange(len(is_target), device=is_target.device)[:, None].expand_as(is_target)
    names = torch.stack([rows, places.document, places.blocks(block_size)], dim=-1)[is_target]
    starts = (names.diff(dim=0, prepend=names[:1] - 1) != 0).any(1)
    block = starts.cumsum(0) - 1
    first, size = starts.nonzero()[:, 0][block], block.bincount()[block]

    order_draws, count_draws = torch.rand(len(block), 2, device=block.device).unbind(1)
    shuffled = order_draws.argsort()
    rank = shuffled[block[shuffled].argsort(stable=True)] - first  # within each block, a permutation of 0..n-1
    hidden_count = (count_draws[first] * size).long().clamp(max=size - 1) + 1
    return _spread((rank < hidden_count) * size / hidden_count, is_target)


def _spread(weights: Tensor, is_target: Tensor) -> Tensor:
    return weights.new_zeros(is_target.shape).masked_scatter(is_target, weights)
