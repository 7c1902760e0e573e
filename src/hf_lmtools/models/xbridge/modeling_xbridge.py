"""Defines XBridge (Bu and Feng, 2026) and its three losses.

Text flows through the encoder, the encoder mapping, the LLM, the decoder mapping and the decoder. The encoder mapping's
output is called the mapped text. The decoder mapping's output is the memory that the decoder's cross-attention reads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from ..common.loading import autocast_to
from ..common.padding import IGNORE_INDEX, length_mask, pad_right, split_numbered, unflatten
from .configuration_xbridge import XBridgeConfig, check_stage
from .executor import ForwardResult, LLMInput, TokenType, XBridgeExecutor
from .generation_xbridge import Prompt, XBridgeGenerationMixin, default_generation_config
from .loading_xbridge import XBridgePreTrainedModel
from .translators import Translator, with_cross_attention

LOSS_NAMES = ("llm_loss", "decoder_loss", "transport_loss")
NORM_EPS = 1e-6
# Adam moves each weight by about the learning rate per step. An output of the mapping depends on about a thousand
# weights and a prompt offset on only one, so the offsets are scaled up to learn as fast as the mapping.
OFFSET_GAIN = 150.0


class MappingBlock(nn.Module):
    """Applies an RMS norm and a two-layer MLP."""

    def __init__(self, in_width: int, inner_width: int, out_width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(in_width, eps=NORM_EPS)
        self.up = nn.Linear(in_width, inner_width)
        self.down = nn.Linear(inner_width, out_width)

    def forward(self, states: Tensor, inner_offset: Tensor | None = None) -> Tensor:
        inner = self.up(self.norm(states.to(self.norm.weight.dtype)))
        return self.down(F.silu(inner if inner_offset is None else inner + inner_offset))


class EncoderMapping(nn.Module):
    """Turns the encoder's states into input embeddings for the LLM."""

    def __init__(self, config: XBridgeConfig, encoder_width: int, llm_width: int) -> None:
        super().__init__()
        self.scale, num_offsets = config.embedding_scale, config.num_prompt_offsets
        self.block = MappingBlock(encoder_width, config.encoder_mapping_ratio * encoder_width, llm_width)
        self.boundary = nn.Parameter(torch.empty(llm_width))
        self.prompt_offsets = nn.Parameter(torch.empty(num_offsets, llm_width)) if num_offsets else None

    def forward(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the mapped text and the prompt offsets.

        The mapped text is `(tokens, hidden)` without padding: each row's mapped states, and then the boundary vector.
        """
        lengths = mask.sum(1)
        slots = length_mask(lengths + 1)
        is_state = (slots.cumsum(1) <= lengths[:, None])[slots]
        mapped = self.block(states[mask]).to(self.boundary.dtype)
        filled = self.boundary.expand(len(is_state), -1).index_put((is_state,), mapped)
        offsets = None if self.prompt_offsets is None else self.prompt_offsets * (self.scale * OFFSET_GAIN)
        return filled * self.scale, offsets


class DecoderMapping(nn.Module):
    """Turns the LLM's hidden states into a memory for the translator's decoder."""

    def __init__(self, llm_width: int, decoder_width: int, token_width: int | None) -> None:
        super().__init__()
        inner = 2 * llm_width
        self.first = MappingBlock(llm_width, inner, inner)
        self.second = MappingBlock(inner, inner, decoder_width)
        self.token = nn.Linear(token_width, inner, bias=False) if token_width else None

    def forward(self, states: Tensor, token_embeds: Tensor) -> Tensor:
        """Maps each hidden state together with the token chosen from it, since a state holds only a distribution."""
        chosen = None
        if self.token is not None:
            embeds = token_embeds.to(self.token.weight.dtype)
            chosen = self.token(F.rms_norm(embeds, embeds.shape[-1:], eps=NORM_EPS))
        return self.second(self.first(states, chosen))


def transport_cost(english: Tensor, english_mask: Tensor, mapped: Tensor, mapped_mask: Tensor) -> Tensor:
    """Returns `sum_i a_i * min_j (1 - cos(english_i, mapped_j))` for each example.

    The masses `a_i` are proportional to the norms of the `english` states. This is optimal transport without its second
    marginal constraint, and so a lower bound on the exact cost. States are `(batch, seq, hidden)`, and masks are
    boolean `(batch, seq)`.
    """
    with torch.autocast(mapped.device.type, enabled=False):  # bf16 cannot resolve cosines near 1.
        english, mapped = english.float(), mapped.float()
        cosines = F.normalize(english, dim=-1) @ F.normalize(mapped, dim=-1).mT
        nearest = cosines.masked_fill(~mapped_mask[:, None], -1).amax(-1)
        mass = english.detach().norm(dim=-1) * english_mask
        return (mass * (1 - nearest)).sum(-1) / mass.sum(-1)


@dataclass
class XBridgeOutput(ModelOutput):
    """Holds the result of a bridge's `forward`. Losses that the current stage does not use are `None`.

    Attributes:
        loss: the weighted sum of the next three.
        llm_loss: the LLM's cross-entropy, per English token.
        decoder_loss: the decoder's cross-entropy, per target token.
        transport_loss: the transport cost, per segment.
        logits: the LLM's logits, `(batch, answer, vocab)`. Position `i` predicts token `i` of the English answer.
        decoder_logits: the decoder's logits, `(segments, target, vocab)`. Position `i` predicts target token `i`.
        hidden_states: the LLM's embeddings and each layer's output, at the same positions as `logits`.
    """

    loss: Tensor | None = None
    llm_loss: Tensor | None = None
    decoder_loss: Tensor | None = None
    transport_loss: Tensor | None = None
    logits: Tensor | None = None
    decoder_logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class XBridgeForConditionalGeneration(XBridgePreTrainedModel, XBridgeGenerationMixin):
    """Lets a frozen English LLM read and answer in a translator's languages.

    Create one with `from_backbones` or `from_pretrained`. The two mappings and a copy of the decoder's cross-attention
    are trained, and are kept in fp32. The backbones `llm`, `translator` and `encoder` are frozen.

    Args:
        config: the bridge's configuration.
        dtypes: the dtype of each backbone that is built from its config, by role, such as `{"llm": torch.bfloat16}`.
        given: backbones that are already loaded, as `llm=`, `translator=` and `encoder=`.

    Example:
        ```python
        from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor

        backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        model = XBridgeForConditionalGeneration.from_backbones(**backbones)
        processor = XBridgeProcessor.from_backbones(**backbones)
        batch = processor(["Ein Hund."], "de", "fr", english=["A dog."], text_target=["Un chien."])
        model(**batch).loss.backward()
        ```
    """

    config: XBridgeConfig
    decoder_mapping: Any
    config_class = XBridgeConfig
    accepts_loss_kwargs = True
    _supports_sdpa = supports_gradient_checkpointing = True

    def __init__(
        self, config: XBridgeConfig, dtypes: dict[str, torch.dtype] | None = None, **given: PreTrainedModel
    ) -> None:
        super().__init__(config)
        encoder_config = config.encoder_config or config.translator_config
        if config.text_config is None or encoder_config is None:
            raise ValueError("A bridge needs an `llm=`, and a `translator=` or an `encoder=` to encode its input.")
        self.loss_type = None  # From the class name, Trainer would guess that it must shift the labels to count them.
        self.generation_config = default_generation_config()

        hidden_size = config.text_config.get_text_config().hidden_size
        embedding_width = config.embedding_width or hidden_size
        self.encoder_mapping = EncoderMapping(config, encoder_config.hidden_size, embedding_width)
        self.decoder_mapping = self.cross_attention = None
        if config.has_decoder:
            token_width = embedding_width if config.decoder_reads_tokens else None
            state_width = config.state_width or hidden_size
            self.decoder_mapping = DecoderMapping(state_width, config.translator_config.d_model, token_width)
        self._init_backbones(given, dtypes or {})

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            bound = 1 / math.sqrt(module.in_features)
            init.uniform_(module.weight, -bound, bound)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.RMSNorm):
            init.ones_(module.weight)
        elif isinstance(module, EncoderMapping):
            init.zeros_(module.boundary)
            if module.prompt_offsets is not None:
                init.zeros_(module.prompt_offsets)

    def set_stage(self, stage: int, side: str | None = None) -> Self:
        """Chooses which parts are trained and which losses are computed.

        Args:
            stage: the paper's stage. Stage 1 trains both sides, stage 2 the encoder mapping, and stage 3 the decoder
                mapping and the cross-attention.
            side: `"encoder"` or `"decoder"`, to train only that side in stage 1.

        Returns:
            This model.

        Raises:
            ValueError: if the stage or the side is unknown, or trains only a decoder that the bridge does not have.
        """
        check_stage(stage, side)
        if (stage == 3 or side == "decoder") and not self.config.has_decoder:
            raise ValueError(f"Stage {stage} would train only the decoder, and this bridge has none. Use stage 2.")
        self.config.stage, self.config.side = stage, side
        if not self.has_adapter:  # PEFT saves only what it has unfrozen itself, so anything else would be lost.
            parts = {"encoder": ("encoder_mapping", "llm_lora"), "decoder": ("decoder_mapping", "cross_attention")}
            for own_side, names in parts.items():
                for part in (getattr(self, name) for name in names if getattr(self, name) is not None):
                    part.requires_grad_(self.config.trains(own_side))
        return self

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_ids: Tensor,
        prompt_attention_mask: Tensor,
        labels: Tensor | None = None,
        english_ids: Tensor | None = None,
        english_attention_mask: Tensor | None = None,
        target_ids: Tensor | None = None,
        tgt_lang_ids: Tensor | None = None,
        tgt_lang_mask: Tensor | None = None,
        segment_spans: Tensor | None = None,
        target_segments: Tensor | None = None,
        end_ids: Tensor | None = None,
        *,
        prompt_token_types: Tensor,
        sentence_ids: Tensor | None = None,
        english_segments: Tensor | None = None,
        llm_states: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Tensor,
    ) -> XBridgeOutput | tuple[Tensor, ...]:
        """Computes the current stage's losses on a batch from `XBridgeProcessor`.

        Args:
            input_ids: the source texts in the encoder's tokens.
            attention_mask: the padding mask of `input_ids`.
            prompt_ids: the LLM's prompts, with slots for the mapped text.
            prompt_attention_mask: the padding mask of `prompt_ids`.
            labels: the English answers in the LLM's tokens, unshifted and padded with -100.
            english_ids: the same answers in the translator's tokens, for the transport loss.
            english_attention_mask: the padding mask of `english_ids`.
            target_ids: the answers in the target language, padded with -100.
            tgt_lang_ids: the token ids that name each row's target language.
            tgt_lang_mask: the padding mask of `tgt_lang_ids`.
            segment_spans: `(batch, segments, 2)`, the ranges of `labels` that the decoder writes separately, usually
                sentences. They are padded with zeros. By default each answer is one segment.
            target_segments: the segment of each token in `target_ids`, counted from 1.
            end_ids: the token that ends each English answer.
            prompt_token_types: 1 at the prompt's slots for the mapped text, 2 at a system prompt or an earlier turn,
                and 0 elsewhere.
            sentence_ids: the sentence of each token in `input_ids`, counted from 1. Sentences are encoded separately.
            english_segments: the segment of each token in `english_ids`, counted from 1.
            llm_states: the result of `answer_states` for these rows, so that the LLM need not run. They are accepted
                only while the decoder side trains alone.
            num_items_in_batch: the result of `count_loss_items`, if this batch is one part of an optimiser step.
            skip_logits: `False` also returns the logits, which take much memory. By default they are returned only
                without `labels`, and then predict the answer's first token.
            output_hidden_states: whether to return the LLM's hidden states, and the logits with them.
            return_dict: `False` returns a tuple.
            kwargs: only `shift_labels`, which then holds the English answers in place of `labels`. `XBridgeCollator`
                passes it for a batch with targets.

        Returns:
            An `XBridgeOutput`.

        Raises:
            ValueError: if the batch lacks the English answers or the targets that the stage trains on.
        """
        labels = kwargs.pop("shift_labels", labels)  # Trainer requires every label in the signature.
        if kwargs:
            raise TypeError(f"`forward` has no argument {next(iter(kwargs))!r}. Pass a batch from the processor.")
        config, has_labels, fields = self.config, labels is not None, dict[str, Any]()
        trains_encoder, trains_decoder = (has_labels and config.trains(side) for side in ("encoder", "decoder"))
        if self.training and not has_labels:
            raise ValueError("Training needs answers. Pass `english=` to the processor.")
        if trains_decoder and target_ids is None:
            raise ValueError(
                f"Stage {config.stage} trains the decoder side. Pass `text_target=` and `tgt_lang=` to the "
                "processor, or call `set_stage(2)`."
            )
        if trains_encoder and llm_states is not None:
            raise ValueError("`llm_states` are for stage 3 or stage 1's decoder side. Leave them out in this stage.")
        wants_logits = output_hidden_states or skip_logits is False or not has_labels
        executor = XBridgeExecutor() if wants_logits else self.executor  # The fast executor returns no logits.
        labels = prompt_ids[:, -1:] if labels is None else labels  # Any one token will do, since the LLM never sees it.
        counts = count_loss_items([{"labels": labels, "target_ids": target_ids, "segment_spans": segment_spans}])
        english_tokens, target_tokens, segments = denominators(counts, num_items_in_batch)
        prompt = Prompt(prompt_ids, prompt_attention_mask, prompt_token_types, input_ids, attention_mask, sentence_ids)
        mask = labels != IGNORE_INDEX

        if llm_states is None or wants_logits:
            with torch.set_grad_enabled(torch.is_grad_enabled() and config.trains("encoder")):
                llm: Any = self.run_llm(prompt, labels, mask, executor, score=trains_encoder)
            llm_states = llm.states
        if trains_encoder:
            fields["llm_loss"] = llm.summed_loss / english_tokens
        if wants_logits:
            fields["logits"] = unflatten(llm.logits, mask)
        if output_hidden_states:
            fields["hidden_states"] = tuple(unflatten(each, mask) for each in llm.hidden_states)

        if trains_decoder:
            assert tgt_lang_ids is not None and tgt_lang_mask is not None and target_ids is not None
            assert english_ids is not None and english_attention_mask is not None and llm_states is not None
            rows, ids = torch.arange(len(labels), device=labels.device), labels[mask]
            if segment_spans is not None:
                assert target_segments is not None and english_segments is not None and end_ids is not None
                is_segment = segment_spans[..., 1] > 0
                rows, spans = is_segment.nonzero()[:, 0], segment_spans[is_segment]
                llm_states, ids, mask = gather_segments(llm_states, ids, mask.sum(1), rows, spans, end_ids)
                target_ids, _ = split_numbered(target_ids, target_segments, IGNORE_INDEX)
                pad_id = self.translator.config.pad_token_id
                english_ids, english_attention_mask = split_numbered(english_ids, english_segments, pad_id)
            decoder = Translator(with_cross_attention(self.translator, self.cross_attention), executor)
            marker = tgt_lang_ids[rows, 0], tgt_lang_mask[rows, 0]
            scores_marker = config.scores_language and decoder.family.marker_is_forced
            with self.autocast():
                memory = unflatten(self.map_states(llm_states, ids), mask)
                decoded: Any = decoder.score(memory, mask, *marker, target_ids, scores_marker)
            english = decoder.encoder_memory(english_ids, english_attention_mask, *marker)
            fields["decoder_loss"] = decoded.summed_loss / (target_tokens + segments * scores_marker)
            costs = transport_cost(english, english_attention_mask.bool(), memory, mask)
            fields["transport_loss"] = costs.sum() / segments
            fields["decoder_logits"] = decoded.logits if wants_logits else None

        if has_labels:
            weights = zip(LOSS_NAMES, (1.0, config.decoder_loss_weight, config.transport_loss_weight), strict=True)
            fields["loss"] = sum(weight * fields[name] for name, weight in weights if name in fields)
            if fields["loss"].requires_grad:
                self._note_training_on_backward(fields["loss"], trains_encoder)
        output = XBridgeOutput(**fields)
        return output.to_tuple() if return_dict is False else output

    @torch.compiler.disable
    def _note_training_on_backward(self, loss: Tensor, encoder_side: bool) -> None:
        """Calls `note_training` in the backward pass, which every training loop runs, including a user's own."""
        loss.register_hook(lambda gradient: self.note_training(encoder_side))

    def encode(self, input_ids: Tensor, attention_mask: Tensor, sentence_ids: Tensor | None = None) -> Tensor:
        """Returns the encoder's hidden states `(batch, seq, hidden)`. Each sentence is encoded separately."""
        encoder: Any = self.get_encoder()
        if sentence_ids is None or sentence_ids.max() <= 1:
            return self.executor.run_encoder(encoder, input_ids, attention_mask)
        ids, mask = split_numbered(input_ids, sentence_ids, encoder.config.pad_token_id)
        return unflatten(self.executor.run_encoder(encoder, ids, mask.long())[mask], sentence_ids > 0)

    def embed(self, prompt: Prompt) -> LLMInput:
        """Embeds the prompt, puts any mapped text in its slots, and adds the offsets to the tokens before them."""
        ids, mask, types = prompt[:3]
        embeds = self.llm.get_input_embeddings()(ids)
        if prompt.input_ids is not None and prompt.attention_mask is not None:
            states = self.encode(prompt.input_ids, prompt.attention_mask, prompt.sentence_ids)
            with autocast_to(self.llm.dtype, states.device):
                mapped, offsets = self.encoder_mapping(states, prompt.attention_mask.bool())
            is_slot = types == TokenType.SOURCE
            embeds = embeds.masked_scatter(is_slot[..., None], mapped.to(embeds.dtype))
            if offsets is not None:
                gets_offset = (types == TokenType.TEXT) & (is_slot.cumsum(1) == 0)
                index = gets_offset.cumsum(1) - gets_offset.sum(1, keepdim=True) + len(offsets) - 1
                index = index.where(gets_offset & (index >= 0), len(offsets))
                embeds = embeds + F.embedding(index, F.pad(offsets, (0, 0, 0, 1))).to(embeds)
        return LLMInput(embeds, ids, types, mask)

    def run_llm(
        self, prompt: Prompt, answer_ids: Tensor, answer_mask: Tensor, executor: XBridgeExecutor, score: bool = False
    ) -> ForwardResult:
        """Teacher-forces the LLM, and returns the hidden states that predict the answers and any summed loss."""
        # An answer's last token is predicted, but is never an input.
        answer = answer_ids[:, :-1], answer_mask[:, 1:], torch.zeros_like(answer_ids[:, 1:])
        ids, mask, types = (torch.cat(pair, dim=1) for pair in zip(prompt[:3], answer, strict=True))
        ids, mask, types = (pad_right(each, mask) for each in (ids, mask.bool(), types))
        predicts_answer = mask & (mask.cumsum(1) >= prompt.prompt_attention_mask.sum(1, keepdim=True))
        inputs, targets = self.embed(Prompt(ids, mask, types, *prompt[3:])), answer_ids[answer_mask] if score else None
        return executor.run_llm(self.llm_for(prompt), inputs, self.config.llm_layer, predicts_answer, targets)

    @torch.no_grad()
    def answer_states(self, **batch: Tensor) -> Tensor:
        """Runs the LLM alone, so that the decoder side can train on its hidden states several times.

        Args:
            batch: a batch from the processor, with English answers.

        Returns:
            The hidden states that predict the answers, concatenated without padding: `(answer tokens, hidden)`.
        """
        labels = english_labels(batch)
        states = self.run_llm(Prompt.pop_from(batch), labels, labels != IGNORE_INDEX, self.executor).states
        assert states is not None
        return states

    def llm_for(self, prompt: Prompt) -> PreTrainedModel:
        """Returns the LLM with the bridge's LoRA if the prompt has mapped text, and otherwise the bare LLM."""
        return self.llm if prompt.input_ids is None or self.llm_lora is None else self.llm_lora.applied_to(self.llm)

    def map_states(self, llm_states: Tensor, answer_ids: Tensor) -> Tensor:
        """Returns the decoder's memory for these hidden states and the tokens that were chosen from them."""
        return self.decoder_mapping(llm_states, self.llm.get_input_embeddings()(answer_ids))

    def autocast(self) -> torch.autocast:
        """Returns the autocast context that lets the fp32 decoder side run inside a translator of lower precision."""
        return autocast_to(self.translator.dtype, self.translator.device)

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        """Returns the module that encodes the source text."""
        backbone = self.translator if self.encoder is None else self.encoder
        return backbone.get_encoder() if hasattr(backbone.base_model, "decoder") else backbone

    def get_decoder(self) -> nn.Module:
        """Returns the translator's decoder with the bridge's cross-attention or, if there is none, the LLM's body."""
        has_decoder = self.config.has_decoder
        return (with_cross_attention(self.translator, self.cross_attention) if has_decoder else self.llm).get_decoder()

    def get_input_embeddings(self) -> nn.Module:
        return self.llm.get_input_embeddings()

    @property
    def compiling(self) -> Any:
        """Returns the runtime's compile settings. Set their `enabled` to `True` or `False` to overrule the default."""
        return self.executor.compiling


def gather_segments(
    states: Tensor, ids: Tensor, lengths: Tensor, rows: Tensor, spans: Tensor, end_ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts answers into segments that each look like a whole answer: its own tokens, and then EOS with the next state.

    Args:
        states: the hidden states of all answers, concatenated.
        ids: the tokens of all answers, concatenated.
        lengths: each answer's length.
        rows: the index of each segment's answer.
        spans: `(segments, 2)`, each segment's start and exclusive end within its answer.
        end_ids: each answer's EOS token.

    Returns:
        The segments' concatenated states and ids, and their padding mask `(segments, longest)`.
    """
    start, end = spans[:, :1], spans[:, 1:]
    mask = length_mask((end - start + 1)[:, 0])
    positions = start + torch.arange(mask.shape[1], device=spans.device)
    # A truncated answer has no next state, so its last one is repeated.
    picks = (positions.minimum(lengths[rows, None] - 1) + (lengths.cumsum(0) - lengths)[rows, None])[mask]
    is_own = (positions < end)[mask]
    return states[picks], ids[picks].where(is_own, end_ids[rows, None].expand_as(mask)[mask]), mask


def english_labels(batch: Mapping[str, Any]) -> Tensor:
    """Returns the English answers' ids from a batch of the processor or of `XBridgeCollator`."""
    return batch.get("shift_labels", batch["labels"])


def count_loss_items(batches: Sequence[Mapping[str, Any]]) -> Tensor:
    """Counts the English tokens, target tokens and segments in the batches of one optimiser step.

    With these counts, accumulated batches give the same gradient as one large batch.

    Args:
        batches: batches from the processor or from `XBridgeCollator`.

    Returns:
        The three counts. Sum them over processes, and pass them to `forward` as `num_items_in_batch`.
    """

    def count(batch: Mapping[str, Any]) -> Tensor:
        labels, targets = english_labels(batch), batch.get("target_ids")
        target_tokens = labels.new_tensor(0) if targets is None else (targets != IGNORE_INDEX).sum()
        spans = batch.get("segment_spans")
        segments = labels.new_tensor(len(labels)) if spans is None else (spans[..., 1] > 0).sum()
        return torch.stack([(labels != IGNORE_INDEX).sum(), target_tokens, segments])

    return torch.stack([count(batch) for batch in batches]).sum(0)


def denominators(own_counts: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Returns the counts by which to divide this batch's three summed losses."""
    if num_items_in_batch is None:
        return own_counts
    counts = torch.as_tensor(num_items_in_batch, device=own_counts.device).flatten()
    if len(counts) == len(LOSS_NAMES):
        return counts
    # The stock Trainer counts only English tokens. This batch's share of those is its weight in all three means.
    return own_counts * (counts / own_counts[0])
