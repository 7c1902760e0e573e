"""The bridge: encoder, encoder mapping, LLM, decoder mapping, decoder."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers import initialization as init

from ...nn.attention import attention_for_any_shape
from ...nn.compiling import Compiling
from ...nn.cross_entropy import IGNORE_INDEX
from ...nn.precision import autocast_to
from ...nn.ragged import split_numbered, unflatten
from ...nn.views import in_dtype
from . import generation_xbridge
from .checkpoints import XBridgePreTrainedModel
from .configuration_xbridge import XBridgeConfig
from .generation_xbridge import XBridgeGenerationOutput
from .llm import LLMRunner
from .llm_lora import DEFAULTS, LLMLora
from .losses import XBridgeOutput, count_loss_items, denominators, english_labels
from .mappings import DecoderMapping, EncoderMapping
from .packing import Rows, fill_slots, token_ids
from .segments import gather_segments
from .stages import STAGES
from .translators import Translator
from .transport import transport_cost


class XBridgeForConditionalGeneration(XBridgePreTrainedModel, GenerationMixin):
    """Lets a frozen English LLM read and answer in a translator's languages.

    Make one with `from_backbones` or `from_pretrained`. The mappings and the copy of the decoder's cross-attention
    are trained and kept in fp32; `llm`, `translator` and `encoder` are frozen.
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
        reader_config = config.encoder_config or config.translator_config
        if config.text_config is None or reader_config is None:
            raise ValueError("A bridge needs an `llm=`, and a `translator=` or an `encoder=` to read with.")
        self.loss_type = None  # or Trainer, going by the class's name, would count labels as if they were shifted
        self.generation_config = generation_xbridge.default_generation_config()

        hidden_size = config.text_config.get_text_config().hidden_size
        embedding_width = config.embedding_width or hidden_size
        self.encoder_mapping = EncoderMapping(
            reader_config.hidden_size,
            embedding_width,
            config.encoder_mapping_ratio,
            config.num_prompt_offsets,
            config.embedding_scale,
        )
        self.decoder_mapping = self.cross_attention = None
        if config.has_decoder:
            token_width = embedding_width if config.decoder_reads_tokens else None
            self.decoder_mapping = DecoderMapping(
                config.state_width or hidden_size, config.translator_config.d_model, token_width
            )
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

    def _backbones_attached(self) -> None:
        self.llm_runner = LLMRunner(self.llm, self.config.llm_layer)
        if self.translator is not None:
            Translator(self.translator).enable_packing()
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if getattr(self.generation_config, name) is None:
                setattr(self.generation_config, name, getattr(self.llm.generation_config, name))
        self.set_stage(self.config.stage)

    def set_stage(self, stage: int) -> Self:
        """Chooses what trains and which losses count: 1 for both sides, 2 for the encoder's, 3 for the decoder's."""
        if stage not in STAGES:
            raise ValueError(f"The stage is {stage!r}; it must be 1, 2 or 3.")
        if not (STAGES[stage].encoder_side or self.config.has_decoder):
            raise ValueError(f"Stage {stage} trains the decoder side, and this bridge has none. Use stage 1 or 2.")
        self.config.stage = stage
        if self.has_adapter:  # PEFT saves only what it has unfrozen itself, so anything else would be trained and lost
            return self
        self.encoder_mapping.requires_grad_(STAGES[stage].encoder_side)
        if self.llm_lora is not None:
            self.llm_lora.requires_grad_(STAGES[stage].encoder_side)
        if self.config.has_decoder:
            self.decoder_mapping.requires_grad_(STAGES[stage].decoder_side)
            self.cross_attention.requires_grad_(STAGES[stage].decoder_side)
        return self

    def add_llm_lora(self, **settings: Any) -> Self:
        """Gives the LLM an adapter that trains with the encoder mapping and is saved with it.

        `settings` are fields of PEFT's `LoraConfig`. Only text that comes through the mappings meets the adapter.
        """
        if self.llm_lora is not None:
            raise ValueError("This bridge already has a LoRA on its LLM, which goes on training. Add no second one.")
        self.llm_lora = LLMLora(self.llm, DEFAULTS | settings).train(self.training)
        self.config.llm_lora = DEFAULTS | settings
        return self.set_stage(self.config.stage)

    def train(self, mode: bool = True) -> Self:
        """Leaves the frozen backbones in eval mode, so that they apply neither dropout nor layerdrop."""
        self.training = mode
        for child in self.children():
            # Checked on the first weight: Trainer calls this at every step, and backbones have thousands.
            frozen = child is self.cross_attention or not next(child.parameters()).requires_grad
            if child.training != (wanted := mode and not frozen):
                child.train(wanted)
        for module in self.modules() if self.has_adapter else ():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout.train(mode)
        return self

    def _set_gradient_checkpointing(self, enable: bool = True, **options: Any) -> None:
        if getattr(options.get("gradient_checkpointing_func"), "keywords", {}).get("use_reentrant"):
            raise ValueError("With `use_reentrant=True`, the decoder's memory gets no sound gradient. Set it to False.")
        super()._set_gradient_checkpointing(enable, **options)
        self.llm_runner.recomputes = enable

    def enable_input_require_grads(self) -> None:
        """Does nothing. Only reentrant checkpointing needs it, and it would make the frozen encoder keep its states."""
        self._require_grads_hooks: list[Any] = []

    @attention_for_any_shape()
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
        llm_states: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **kwargs: Tensor,
    ) -> XBridgeOutput | tuple[Tensor, ...]:
        """Returns the current stage's losses on a batch from `XBridgeProcessor`.

        Args:
            input_ids: the source text in the encoder's tokens. `attention_mask` numbers its sentences from 1.
            prompt_ids: the LLM's prompt, with slots for the mapped text, and `prompt_attention_mask`.
            labels: the English answer in the LLM's tokens, unshifted and padded with -100.
            english_ids: that answer in the translator's tokens, with `english_attention_mask`.
            target_ids: the answer in the target language, padded with -100.
            tgt_lang_ids: the target language's marker, with `tgt_lang_mask`.
            segment_spans: `(batch, segments, 2)`, the ranges of `labels` that the decoder writes one by one, padded
                with zeros. `target_segments` and `english_attention_mask` then number them. By default, all at once.
            end_ids: the token that ends each answer.
            llm_states: in stage 3, what `answer_states` returned for these rows; the LLM then does not run.
            num_items_in_batch: from `count_loss_items`, when this batch is one part of an optimiser step.
            return_dict: `False` gives a tuple.
            kwargs: `shift_labels` is the English answer in place of `labels`, as `XBridgeCollator` may give it.
        """
        labels = kwargs.pop("shift_labels", labels)  # In the signature, Trainer would demand it of every batch.
        if kwargs:
            raise TypeError(f"`forward` has no argument {next(iter(kwargs))!r}. Pass a batch from the processor.")
        if labels is None:
            raise ValueError("`forward` returns losses. Pass `english=` to the processor, or call `generate`.")
        stage, answer_mask = STAGES[self.config.stage], labels != IGNORE_INDEX
        decoder_side = stage.decoder_side and self.config.has_decoder
        if decoder_side and target_ids is None:
            raise ValueError(
                f"Stage {self.config.stage} trains the decoder side. Pass `text_target=` and `tgt_lang=` to the "
                "processor, or call `set_stage(2)`."
            )
        counts = count_loss_items([{"labels": labels, "target_ids": target_ids, "segment_spans": segment_spans}])
        english_tokens, target_tokens, segments = denominators(counts, num_items_in_batch)
        prompt = (input_ids, attention_mask, prompt_ids, prompt_attention_mask)

        losses, total = {}, torch.zeros((), device=labels.device)
        if stage.encoder_side:
            if llm_states is not None:
                raise ValueError(f"`llm_states` are for stage 3. In stage {self.config.stage} each step changes them.")
            llm_states, summed = self.read(*prompt, labels, answer_mask, score=True)
            losses["llm_loss"] = summed / english_tokens
            total = total + losses["llm_loss"]
        elif llm_states is None:
            llm_states = self.answer_states(*prompt, labels)
        if decoder_side:
            assert tgt_lang_ids is not None and tgt_lang_mask is not None and target_ids is not None
            assert english_ids is not None and english_attention_mask is not None
            rows, ids, mask = torch.arange(len(labels), device=labels.device), labels[answer_mask], answer_mask
            if segment_spans is not None:
                assert target_segments is not None and end_ids is not None
                is_segment = segment_spans[..., 1] > 0
                rows, spans = is_segment.nonzero()[:, 0], segment_spans[is_segment]
                llm_states, ids, mask = gather_segments(llm_states, ids, answer_mask.sum(1), rows, spans, end_ids)
                target_ids, _ = split_numbered(target_ids, target_segments, IGNORE_INDEX)
                english_ids, english_attention_mask = split_numbered(
                    english_ids, english_attention_mask, self.translator.config.pad_token_id
                )
            decoder, marker = self.decoder, (tgt_lang_ids[rows, 0], tgt_lang_mask[rows, 0])
            scores_marker = self.config.scores_language and decoder.family.marker_is_forced
            target_tokens = target_tokens + segments * scores_marker
            with self.autocast():
                memory = unflatten(self.map_states(llm_states, ids), mask)
                summed = decoder.cross_entropy(memory, mask, *marker, target_ids, scores_marker)
            english = decoder.own_memory(english_ids, english_attention_mask, *marker)
            cost = transport_cost(english, english_attention_mask.bool(), memory, mask)
            losses |= {"decoder_loss": summed / target_tokens, "transport_loss": cost.sum() / segments}
            total = total + self.config.decoder_loss_weight * losses["decoder_loss"]
            total = total + self.config.transport_loss_weight * losses["transport_loss"]
        if total.requires_grad:
            self._note_training_on_backward(total, stage.encoder_side)
        output = XBridgeOutput(loss=total, **losses)
        return output.to_tuple() if return_dict is False else output

    @torch.compiler.disable
    def _note_training_on_backward(self, loss: Tensor, encoder_side: bool) -> None:
        """Every loop that trains the bridge, the user's own too, sends a gradient through its loss."""
        loss.register_hook(lambda gradient: self.note_training(encoder_side))

    @torch.no_grad()
    @attention_for_any_shape()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_ids: Tensor,
        prompt_attention_mask: Tensor,
        tgt_lang_ids: Tensor | None = None,
        tgt_lang_mask: Tensor | None = None,
        end_ids: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        decoder_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Tensor | XBridgeGenerationOutput:
        """Answers a batch from `XBridgeProcessor`, always through the mappings, and decodes each answer in one piece.

        Args:
            generation_config: the LLM's settings, which `kwargs` such as `max_new_tokens` or `num_beams` override.
            decoder_kwargs: the decoder's settings, such as `{"num_beams": 4}`.

        Returns:
            The ids for `processor.batch_decode`, ordered by text and then by target language. With
            `return_dict_in_generate=True`, an `XBridgeGenerationOutput` that holds the English answers too.
        """
        for name in (
            "labels",
            "shift_labels",
            "english_ids",
            "english_attention_mask",
            "target_ids",
            "segment_spans",
            "target_segments",
        ):
            kwargs.pop(name, None)  # Seq2SeqTrainer passes the whole training batch
        settings = generation_xbridge.llm_settings(self, generation_config, prompt_attention_mask, end_ids, kwargs)
        wants_dict, decodes = settings.return_dict_in_generate, tgt_lang_ids is not None
        if decodes and not self.config.has_decoder:
            raise ValueError("This bridge has no decoder and answers in English only. Leave out `tgt_lang`.")
        if self.config.has_decoder and not (decodes or wants_dict):
            raise ValueError(
                "No target language is given. Pass `tgt_lang` to the processor, or `return_dict_in_generate=True` "
                "here for the English answer alone."
            )
        prompt = (input_ids, attention_mask, prompt_ids, prompt_attention_mask)
        output = generation_xbridge.answer_in_english(self, prompt, settings, keep_states=decodes, **kwargs)
        sequences = None if self.config.has_decoder else output.english_sequences
        if tgt_lang_ids is not None and tgt_lang_mask is not None:
            sequences = generation_xbridge.write_answers(
                self, output, tgt_lang_ids, tgt_lang_mask, **decoder_kwargs or {}
            )
        return XBridgeGenerationOutput(sequences=sequences, **output) if wants_dict or sequences is None else sequences

    @attention_for_any_shape()
    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The reading encoder's states, `(batch, seq, hidden)`. Each sentence that the mask numbers is read alone."""
        reader = self.translator if self.encoder is None else self.encoder
        if attention_mask.max() > 1:
            ids, mask = split_numbered(input_ids, attention_mask, reader.config.pad_token_id)
            return unflatten(self.encode(ids, mask.long())[mask], attention_mask > 0)
        if self.encoder is None:
            return self._translator().encode(input_ids, attention_mask)
        reader = reader.get_encoder() if hasattr(reader.base_model, "decoder") else reader
        return reader(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    def embed(self, llm_ids: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        """The LLM's input for `llm_ids`, with the mapped source text, if there is one, in their slots."""
        if input_ids is None or attention_mask is None:
            return self.llm.get_input_embeddings()(token_ids(llm_ids))
        states = self.encode(input_ids, attention_mask)
        with autocast_to(self.llm.dtype, states.device):
            mapped, offsets = self.encoder_mapping(states, attention_mask.bool())
        return fill_slots(llm_ids, self.llm.get_input_embeddings(), mapped, offsets)

    @attention_for_any_shape()
    def read(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        prompt_ids: Tensor,
        prompt_attention_mask: Tensor,
        answer_ids: Tensor,
        answer_mask: Tensor,
        score: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Runs the LLM over given answers. Returns the states that predict them and, if asked, their summed loss."""
        # An answer's last token is predicted but never read.
        ids = torch.cat([prompt_ids, answer_ids[:, :-1]], dim=1)
        rows = Rows.of(ids, torch.cat([prompt_attention_mask.bool(), answer_mask[:, 1:]], dim=1))
        predicts_answer = rows.mask & (rows.mask.cumsum(1) >= prompt_attention_mask.sum(1, keepdim=True))
        embeds = self.embed(rows.ids, input_ids, attention_mask)
        targets = answer_ids[answer_mask] if score else None
        return self.llm_runner.read(self.llm_for(input_ids), rows, embeds, predicts_answer, targets)

    @torch.no_grad()
    def answer_states(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_ids: Tensor,
        prompt_attention_mask: Tensor,
        labels: Tensor,
        **other_columns: Tensor,
    ) -> Tensor:
        """The LLM's states that predict `labels`, row after row without padding: `(answer tokens, hidden)`."""
        prompt = (input_ids, attention_mask, prompt_ids, prompt_attention_mask)
        labels = english_labels({"labels": labels, **other_columns})
        return self.read(*prompt, labels, labels != IGNORE_INDEX)[0]

    def llm_for(self, source_ids: Tensor | None) -> PreTrainedModel:
        """The LLM as mapped text meets it or, with no source, bare."""
        return self.llm if source_ids is None or self.llm_lora is None else self.llm_lora.applied_to(self.llm)

    def map_states(self, llm_states: Tensor, answer_ids: Tensor) -> Tensor:
        """The decoder's memory for these states and the tokens that they chose."""
        return self.decoder_mapping(llm_states, self.llm.get_input_embeddings()(answer_ids))

    @property
    def decoder(self) -> Translator:
        """The translator's decoder with the bridge's cross-attention in place of its own."""
        return self._translator().with_cross_attention(self.cross_attention)

    @property
    def writer(self) -> Translator:
        """`decoder` all in the translator's type, which saves autocast's conversions at every token."""
        return self._translator().with_cross_attention(in_dtype(self.cross_attention, self.translator.dtype))

    @property
    def compiling(self) -> Compiling:
        """Set its `enabled` to overrule when the backbones' layers are compiled."""
        return self.llm_runner.compiling

    def _translator(self) -> Translator:
        is_on = self.compiling.is_on if self.training else self.compiling.is_on_for_inference
        return Translator(self.translator, is_on(self.translator.device))

    def autocast(self) -> torch.autocast:
        """Lets the fp32 decoder side work inside a translator of lower precision."""
        return autocast_to(self.translator.dtype, self.translator.device)

    def get_input_embeddings(self) -> nn.Module:
        return self.llm.get_input_embeddings()
