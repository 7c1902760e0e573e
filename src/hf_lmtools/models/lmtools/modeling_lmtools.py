"""Defines the task classes. Each chooses an attention pattern and its targets, and all share a backbone and a loss."""

import copy
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, SequenceClassifierOutput
from transformers.utils import can_return_tuple

from ..common.padding import IGNORE_INDEX, unflatten
from .backbone import LMToolsModel, LMToolsPreTrainedModel, accepts_past_key_values
from .configuration_lmtools import LMToolsConfig
from .generation_lmtools import BlockSampling
from .heads import Head
from .masks import TokenPositions, locate

LossInputs = tuple[BaseModelOutputWithPast, Tensor, Tensor | None]
"""This holds the backbone's output, each position's target or -100, and the loss weights unless all are 1."""


class LMToolsWithHead(LMToolsPreTrainedModel):
    """Combines the backbone with an LM head. Each subclass chooses the inputs and the targets of its objective."""

    objective: str
    accepts_loss_kwargs = True
    _has_seen_masks = False
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: LMToolsConfig) -> None:
        config = config.for_objective(self.objective)
        suppressed_id = None if self.objective == "causal" else config.required_mask_token_id()
        super().__init__(config)
        self.model = LMToolsModel(config)
        self.lm_head = Head(config, suppressed_id)
        # This tells Trainer whether to shift the labels when it counts them. By default it guesses from the class name.
        self.loss_type = "ForCausalLM" if self.objective == "causal" else "ForMaskedLM"
        self.post_init()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """Takes only a linear layer's weight, so that resizing keeps the head's correction and its barred token."""
        if isinstance(new_embeddings, nn.Linear):
            self.lm_head.set_weight(new_embeddings.weight)  # type: ignore[arg-type]
        else:  # PEFT has wrapped the head.
            self.lm_head = new_embeddings  # type: ignore[assignment]

    def _adapter_added(self) -> None:
        """Keeps the head's correction and barred token under adapters that treat it as a plain linear layer."""
        super()._adapter_added()
        wrapper: Any = self.lm_head
        if hasattr(wrapper, "token_adapter") and (self.config.head_correction_rank or self.objective != "causal"):
            raise ValueError(
                "`trainable_token_indices` would bypass this head's correction or its ban on the mask token. Load the "
                'model again, and use `modules_to_save=["embed_tokens"], ensure_weight_tying=True` instead.'
            )
        for name, layer in getattr(wrapper, "modules_to_save", {}).items():
            if not isinstance(layer, Head):  # `ensure_weight_tying` makes a plain linear layer.
                wrapper.modules_to_save[name] = copy.deepcopy(wrapper.original_module)
                wrapper.modules_to_save[name].weight = layer.weight

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Saves the model and its code. The arguments are those of Transformers' `save_pretrained`."""
        if self.config.head_correction_rank and not self.config.tie_word_embeddings:  # A merged adapter untied it.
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
        """Computes the logits and, given labels, the mean loss per target token.

        Args:
            input_ids: the token ids, `(batch, seq)`.
            attention_mask: 0 at padding, which may be on either side, and 1 elsewhere.
            position_ids: each token's position. Where they restart, a new document begins.
            cache: the KV cache of the earlier tokens.
            inputs_embeds: embeddings `(batch, seq, hidden)` in place of `input_ids`.
            labels: the clean, unshifted token ids, with -100 for tokens to leave out of the loss. Padding is always
                left out.
            use_cache: whether to start a KV cache.
            logits_to_keep: how many of the last positions to return logits for, or their indices. 0 returns all.
            skip_logits: whether to leave out the logits, which take most of a small model's memory. By default they
                are left out only in training mode with labels.
            num_items_in_batch: the number of targets in the whole optimiser step, if this batch is a part of it. A
                tensor is read as Trainer's count: all labels other than -100, without a causal model's first column.
            kwargs: Transformers' usual options. A causal model also takes `shift_labels`, each position's next token,
                in place of `labels`.

        Returns:
            An output with `loss`, `logits` and `cache`, and on request `hidden_states` and `attentions`.
        """
        shift_labels = kwargs.pop("shift_labels", None)  # Trainer requires every label in the signature.
        inputs = kwargs | {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "attention_mask": attention_mask}
        inputs |= {"position_ids": position_ids, "cache": cache, "use_cache": use_cache}
        loss = logits = None
        if shift_labels is not None and self.objective != "causal":
            raise ValueError(f"A {self.objective} model predicts no next token. Pass `labels`, not `shift_labels`.")
        labels = labels if shift_labels is None else shift_labels
        if labels is None:
            if self.training and num_items_in_batch is not None:
                self._check_external_loss(input_ids)
            output = self.model(**inputs)
        else:
            places = self.model.locate(labels, attention_mask, position_ids, cache)
            is_shifted = shift_labels is not None
            labelled = (labels[:, int(self.objective == "causal" and not is_shifted) :] != IGNORE_INDEX).sum()
            labels = labels.where(places.is_real, IGNORE_INDEX) if is_shifted else self._targets(labels, places)
            inputs |= {"places": places, "use_cache": bool(use_cache)}
            output, targets, weights = self._run_for_loss(inputs, labels, places)
            count = (labels != IGNORE_INDEX).sum().clamp(min=1)
            if isinstance(num_items_in_batch, Tensor):
                # Trainer also counts labels that are not targets, such as the first after left padding. Its count thus
                # sets only this batch's share of the step, and the loss stays a mean over the real targets.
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

    def _check_external_loss(self, input_ids: Tensor | None) -> None:
        """Refuses unmasked input when Trainer withholds the labels for its own loss, which would teach copying."""
        if self.objective == "causal" or input_ids is None:
            return
        # One masked batch is proof enough, since a later small batch may have no mask token by chance.
        self._has_seen_masks = self._has_seen_masks or self.config.mask_token_id in input_ids
        if not self._has_seen_masks:
            raise ValueError(
                "This model masks tokens only when it gets `labels`, and Trainer has withheld them. Leave out "
                "`label_smoothing_factor` and `compute_loss_func`, or mask the batches in the collator."
            )

    def scored_labels(self, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
        """Returns `labels` with -100 for every token that the loss ignores, so that Trainer counts them exactly."""
        places = self.model.locate(labels, attention_mask, position_ids, None)
        return self._targets(labels, places).roll(int(self.objective == "causal"), dims=1)

    def _targets(self, labels: Tensor, places: TokenPositions) -> Tensor:
        """Returns the token that each position may have to predict, or -100 if there is none."""
        return labels.where(places.is_real & (labels != self.config.required_mask_token_id()), IGNORE_INDEX)

    def _run_for_loss(self, inputs: dict[str, Any], targets: Tensor, places: TokenPositions) -> LossInputs:
        """Runs the backbone for the loss. An objective that adds noise to the inputs does so here."""
        return self.model(**inputs), targets, None

    def _mask_inputs(self, inputs: dict[str, Any], weights: Tensor) -> dict[str, Any]:
        """Returns the inputs with the mask token at every position whose loss weight is not 0."""
        mask_id = torch.tensor(self.config.mask_token_id, device=weights.device)
        if inputs["input_ids"] is not None:
            return inputs | {"input_ids": inputs["input_ids"].where(weights == 0, mask_id)}
        mask_embedding = self.get_input_embeddings()(mask_id)
        return inputs | {"inputs_embeds": inputs["inputs_embeds"].where(weights[..., None] == 0, mask_embedding)}


class LMToolsForCausalLM(LMToolsWithHead, GenerationMixin):
    """Predicts each token from the tokens before it. `generate` takes Transformers' usual arguments.

    Args:
        config: the model's configuration, whose `objective` must be `"causal"` or `None`.

    Example:
        ```python
        import torch
        from hf_lmtools import LMToolsConfig, LMToolsForCausalLM

        config = LMToolsConfig(vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
        model = LMToolsForCausalLM(config)
        ids = torch.randint(1000, (2, 16))
        model(ids, labels=ids).loss.backward()
        print(model.eval().generate(ids[:, :4], max_new_tokens=8).shape)  # (2, 12)
        ```
    """

    objective = "causal"

    def _targets(self, labels: Tensor, places: TokenPositions) -> Tensor:
        continues = (places.document[:, 1:] == places.document[:, :-1]) & places.is_real[:, 1:]
        return F.pad(labels[:, 1:].where(continues, IGNORE_INDEX), (0, 1), value=IGNORE_INDEX)

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.executor.generate(self, *args, **kwargs)


class LMToolsForMaskedLM(LMToolsWithHead):
    """Predicts masked tokens from the context on both sides.

    Given labels that equal its input, the model itself masks each token with `config.mask_probability`. It adds no
    masks to `inputs_embeds`, or to a batch that is already masked, such as one from `DataCollatorForLanguageModeling`.

    Args:
        config: the model's configuration, with a `mask_token_id`. Its `objective` must be `"masked"` or `None`.
    """

    objective = "masked"

    def _run_for_loss(self, inputs: dict[str, Any], targets: Tensor, places: TokenPositions) -> LossInputs:
        is_target, ids = targets != IGNORE_INDEX, inputs["input_ids"]
        if ids is None or (is_target & (ids != targets)).any():
            return super()._run_for_loss(inputs, targets, places)
        weights = masking_weights(is_target, self.config.mask_probability)
        if not self.training:  # A reported loss should not depend on how many tokens happened to be masked.
            weights = weights * is_target.sum() / weights.sum().clamp(min=1)
        return self.model(**self._mask_inputs(inputs, weights)), targets.where(weights > 0, IGNORE_INDEX), weights


class LMToolsForBlockDiffusion(LMToolsWithHead, BlockSampling):
    """Models text causally between blocks and by masked diffusion within each, as BD3-LM does (Arriola et al., 2025).

    Given labels, the model masks part of each block and returns an unbiased estimate of the negative ELBO per target
    token. The logits and hidden states are then those of the noisy text.

    Args:
        config: the model's configuration, with a `mask_token_id`. Its `objective` must be `"block_diffusion"` or
            `None`. Without a `block_size`, the whole text is one block, as in MDLM.

    Example:
        ```python
        import torch
        from hf_lmtools import LMToolsConfig, LMToolsForBlockDiffusion

        shape = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LMToolsForBlockDiffusion(LMToolsConfig(**shape, block_size=4, mask_token_id=999))
        ids = torch.randint(999, (2, 16))
        model(ids, labels=ids).loss.backward()  # The model draws its own noise.
        print(model.eval().generate(ids[:, :4], max_new_tokens=8, steps=2).shape)  # (2, 12)
        ```
    """

    objective = "block_diffusion"

    def _run_for_loss(self, inputs: dict[str, Any], targets: Tensor, places: TokenPositions) -> LossInputs:
        is_target, name = targets != IGNORE_INDEX, "input_ids" if inputs["input_ids"] is not None else "inputs_embeds"
        if inputs["cache"] is not None or (inputs["attention_mask"] is not None and inputs["attention_mask"].ndim > 2):
            raise ValueError("The diffusion loss builds its own mask. Pass `labels` with no cache and no 4D mask.")
        if name == "input_ids" and (is_target & (inputs[name] != targets)).any():
            raise ValueError(
                "`labels` differ from `input_ids`. Block diffusion draws its own noise: pass the clean, unshifted "
                "tokens as both, as `DataCollatorForLanguageModeling(tokenizer, mlm=False)` does."
            )
        weights = diffusion_weights(is_target, places, self.config.block_size)
        noisy = self._mask_inputs(inputs, weights) | {"use_cache": False}
        if self.config.block_size is not None:  # A single block has no earlier blocks, and so needs no clean copy.
            noisy |= {name: torch.cat([noisy[name], inputs[name]], dim=1)}
            both = places.as_noisy_copy().followed_by(places)
            noisy |= {"places": both, "position_ids": both.position}
        output = self.model.crop_states(self.model(**noisy), targets.shape[1])
        return output, targets.where(weights > 0, IGNORE_INDEX), weights


def model_for(config: LMToolsConfig) -> LMToolsWithHead:
    """Creates an untrained model for the config's objective, which is causal by default."""
    classes = (LMToolsForCausalLM, LMToolsForMaskedLM, LMToolsForBlockDiffusion)
    return {each.objective: each for each in classes}[config.objective or "causal"](config)


class LMToolsForSequenceClassification(LMToolsPreTrainedModel):
    """Classifies a text by the mean of its hidden states, or by the last one if the backbone is causal.

    Args:
        config: the model's configuration, with `num_labels`. A checkpoint keeps the attention pattern that it was
            trained with. Without an `objective`, attention is bidirectional.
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
        """Computes each text's class logits and, given labels, the loss.

        Args:
            input_ids: the token ids, `(batch, seq)`.
            attention_mask: 0 at padding, which may be on either side, and 1 elsewhere.
            position_ids: each token's position.
            inputs_embeds: embeddings `(batch, seq, hidden)` in place of `input_ids`.
            labels: for each text a class index, a real value or a row of 0/1 floats, as `config.problem_type` says.
            kwargs: Transformers' usual options, such as `output_hidden_states`.

        Returns:
            An output with `loss` and with `logits` of shape `(batch, num_labels)`.
        """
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
    """Masks each target independently, and returns each token's loss weight, which is 0 if it stays visible.

    Here and in `diffusion_weights`, each target's expected weight is 1. The loss can therefore be divided by the number
    of targets, which Trainer counts before any noise is drawn. Random numbers are drawn in one call and only for the
    targets, so that on a CPU the same seed masks the same tokens however the texts are padded, packed or batched.
    """
    draws = torch.rand(int(is_target.sum()), device=is_target.device)
    return unflatten((draws < probability) / probability, is_target)


def diffusion_weights(is_target: Tensor, places: TokenPositions, block_size: int | None) -> Tensor:
    """Masks `k` of each block's `n` targets, with `k` uniform in `1..n`, and gives them the loss weight `n / k`.

    The weighted loss is an unbiased estimate of the negative ELBO. Drawing a time `t` and weighting by `1 / t` has the
    same mean, but infinite variance.
    """
    rows = torch.arange(len(is_target), device=is_target.device)[:, None].expand_as(is_target)
    block_keys = torch.stack([rows, places.document, places.blocks(block_size)], dim=-1)[is_target]
    starts = (block_keys.diff(dim=0, prepend=block_keys[:1] - 1) != 0).any(1)
    block = starts.cumsum(0) - 1
    first, size = starts.nonzero()[:, 0][block], block.bincount()[block]

    order_draws, count_draws = torch.rand(len(block), 2, device=block.device).unbind(1)
    shuffled = order_draws.argsort()
    rank = shuffled[block[shuffled].argsort(stable=True)] - first  # This permutes 0..n-1 within each block.
    masked_count = (count_draws[first] * size).long().clamp(max=size - 1) + 1
    return unflatten((rank < masked_count) * size / masked_count, is_target)
