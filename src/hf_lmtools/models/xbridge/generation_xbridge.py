"""Generates with a bridge: the LLM answers once in English, and the decoder writes that answer in each language."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.utils import ModelOutput

from ..common.modules import in_dtype
from ..common.padding import length_mask, unflatten
from .executor import DecodingTrace
from .translators import Translator, with_cross_attention

DEFAULT_MAX_NEW_TOKENS = 256
LABEL_COLUMNS = (
    *("labels", "shift_labels", "english_ids", "english_attention_mask", "english_segments"),
    *("target_ids", "segment_spans", "target_segments"),
)
StepCallback = Callable[[Tensor, Callable[[], Tensor]], None]
"""After each step, such a callback gets the ids so far and a function that returns their hidden states."""


class Prompt(NamedTuple):
    """Holds the batch columns that make up the LLM's input. Without mapped text, the last three are `None`."""

    prompt_ids: Tensor
    prompt_attention_mask: Tensor
    prompt_token_types: Tensor
    input_ids: Tensor | None
    attention_mask: Tensor | None
    sentence_ids: Tensor | None

    @classmethod
    def check(cls, batch: dict[str, Any]) -> None:
        needed = cls._fields[:3] if batch.get("input_ids") is None else (*cls._fields[:3], "attention_mask")
        if missing := [name for name in needed if batch.get(name) is None]:
            raise ValueError(f"The batch has no `{missing[0]}`. Pass all that the processor returns, as `**inputs`.")

    @classmethod
    def pop_from(cls, batch: dict[str, Any]) -> "Prompt":
        cls.check(batch)
        return cls(*(batch.pop(name, None) for name in cls._fields))


def default_generation_config() -> GenerationConfig:
    """Returns greedy settings in place of the LLM's own, since a translation should neither vary nor avoid repeats."""
    # Without `max_length`, Seq2SeqTrainer would fill in Transformers' default of 20.
    return GenerationConfig(do_sample=False, num_beams=1, repetition_penalty=1.0, max_length=DEFAULT_MAX_NEW_TOKENS)


@dataclass
class XBridgeGenerationOutput(ModelOutput):
    """Holds the result of `generate(return_dict_in_generate=True)`.

    Attributes:
        sequences: the decoder's ids, ordered by answer and then by target language. They are the English ids if the
            bridge has no decoder, and `None` if it has one but no target language was given.
        english_sequences: the LLM's ids, `(answers, seq)`.
        english_mask: true for those of the LLM's ids that belong to the answer, including its EOS token.
        truncated: `(answers,)`, true for an answer that stopped without an EOS token, as at the token limit.
        llm_states: `(answers, seq, hidden)`, the LLM's hidden states that the decoder mapping read.
    """

    sequences: Tensor | None = None
    english_sequences: Tensor | None = None
    english_mask: Tensor | None = None
    truncated: Tensor | None = None
    llm_states: Tensor | None = None


class XBridgeGenerationMixin(GenerationMixin):
    """Provides the generation methods of `XBridgeForConditionalGeneration`."""

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        prompt_ids: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        tgt_lang_ids: Tensor | None = None,
        tgt_lang_mask: Tensor | None = None,
        end_ids: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        decoder_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Tensor | XBridgeGenerationOutput:
        """Generates an answer in each target language for a batch from `XBridgeProcessor`.

        This method always goes through the mappings, and decodes each answer in one piece. The `"xbridge"` pipeline
        also chooses a route per language and decodes sentence by sentence.

        Args:
            input_ids: the source texts in the encoder's tokens. All tensor arguments come from the processor.
            attention_mask: the padding mask of `input_ids`.
            prompt_ids: the LLM's prompts, with slots for the mapped text.
            prompt_attention_mask: the padding mask of `prompt_ids`.
            tgt_lang_ids: `(batch, languages, marker)`, the token ids that name each text's target languages.
            tgt_lang_mask: the padding mask of `tgt_lang_ids`.
            end_ids: the token that ends each English answer.
            generation_config: the LLM's generation settings. The default is greedy search.
            decoder_kwargs: the decoder's generation settings, such as `{"num_beams": 4}`.
            kwargs: the rest of the batch, and settings that override `generation_config`, such as `max_new_tokens`.

        Returns:
            The ids for `processor.batch_decode`, ordered by text and then by target language. With
            `return_dict_in_generate=True`, an `XBridgeGenerationOutput` that holds the English answers too.

        Raises:
            ValueError: if a bridge without a decoder gets a target language, or a bridge with one gets neither a
                target language nor `return_dict_in_generate=True`.

        Example:
            ```python
            from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor

            backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
            model = XBridgeForConditionalGeneration.from_backbones(**backbones)  # It writes nonsense until trained.
            processor = XBridgeProcessor.from_backbones(**backbones)
            inputs = processor(["Ein Hund rennt."], src_lang="de", tgt_lang="fr")
            output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
            print(processor.decode_english(output.english_sequences))
            print(processor.batch_decode(output.sequences, skip_special_tokens=True))
            ```
        """
        kwargs = {name: each for name, each in kwargs.items() if name not in LABEL_COLUMNS}  # Seq2SeqTrainer adds them.
        kwargs |= {"input_ids": input_ids, "attention_mask": attention_mask}
        kwargs |= {"prompt_ids": prompt_ids, "prompt_attention_mask": prompt_attention_mask}
        Prompt.check(kwargs)
        wants_dict = self.llm_generation_config(generation_config, dict(kwargs)).return_dict_in_generate
        decodes = tgt_lang_ids is not None
        if decodes and not self.config.has_decoder:
            raise ValueError("This bridge has no decoder and answers in English only. Leave out `tgt_lang`.")
        if self.config.has_decoder and not (decodes or wants_dict):
            raise ValueError(
                "No target language is given. Pass `tgt_lang` to the processor, or `return_dict_in_generate=True` "
                "here for the English answer alone."
            )
        english: Any = self.generate_english(end_ids, generation_config, output_llm_states=decodes, **kwargs)
        ids, mask = english.english_sequences, english.english_mask
        sequences = None if self.config.has_decoder else ids
        if tgt_lang_ids is not None and tgt_lang_mask is not None:
            copies = len(ids) // len(tgt_lang_ids)  # `num_return_sequences` gives each text several answers.
            markers = (each.repeat_interleave(copies, 0).flatten(0, 1) for each in (tgt_lang_ids, tgt_lang_mask))
            rows = torch.arange(len(ids), device=ids.device).repeat_interleave(tgt_lang_ids.shape[1])
            states = english.llm_states[mask]
            sequences = self.generate_from_states(states, ids[mask], mask, rows, *markers, **decoder_kwargs or {})
        return XBridgeGenerationOutput(sequences=sequences, **english) if wants_dict or sequences is None else sequences

    @torch.no_grad()
    def generate_english(
        self,
        end_ids: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        output_llm_states: bool = False,
        on_step: StepCallback | None = None,
        **kwargs: Any,
    ) -> XBridgeGenerationOutput:
        """Runs the first half of `generate`, in which the LLM answers in English.

        Args:
            end_ids: the token that ends each answer.
            generation_config: the LLM's generation settings.
            output_llm_states: whether to return the hidden states that `generate_from_states` needs.
            on_step: a function that is called after each token, with the ids so far and a function that returns their
                hidden states.
            kwargs: a batch from the processor or from its `for_bare_llm`, and settings such as `max_new_tokens`.

        Returns:
            The English answers, in an `XBridgeGenerationOutput` whose `sequences` is `None`.
        """
        prompt, trace = Prompt.pop_from(kwargs), DecodingTrace(output_llm_states)
        config = self.llm_generation_config(generation_config, kwargs, prompt.prompt_attention_mask, end_ids)
        config.return_dict_in_generate = False

        def states_of(ids: Tensor, mask: Tensor) -> Tensor:
            if trace.states is not None:
                return trace.states() * mask[..., None]
            copies = len(ids) // len(prompt.prompt_ids)
            rows: Any = (each if each is None else each.repeat_interleave(copies, 0) for each in prompt)
            return unflatten(self.run_llm(Prompt(*rows), ids, mask, self.executor).states, mask)

        def report(ids: Tensor, scores: Tensor, **others: Any) -> Tensor:
            assert on_step is not None
            on_step(ids, lambda: states_of(ids, torch.ones_like(ids, dtype=torch.bool)))
            return ids.new_zeros(len(ids), dtype=torch.bool)

        if on_step is not None:
            kwargs["stopping_criteria"] = StoppingCriteriaList([*kwargs.get("stopping_criteria", ()), report])
        ids = self.executor.generate_with_llm(self.llm_for(prompt), self.embed(prompt), config, trace, **kwargs)
        is_end = torch.isin(ids, ids.new_tensor(config.eos_token_id or []))
        # A row that another criterion stopped is padded with EOS, so the loop's own lengths are more exact.
        mask = is_end.cumsum(1) - is_end.long() == 0 if trace.lengths is None else length_mask(trace.lengths)
        states = states_of(ids, mask) if output_llm_states else None
        return XBridgeGenerationOutput(None, ids, mask, ~(is_end & mask).any(1), states)

    @torch.no_grad()
    def generate_from_states(
        self,
        llm_states: Tensor,
        english_ids: Tensor,
        english_mask: Tensor,
        rows: Tensor,
        tgt_lang_ids: Tensor,
        tgt_lang_mask: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        """Runs the second half of `generate`, in which the decoder writes the LLM's answers in other languages.

        Args:
            llm_states: `(tokens, hidden)`, the hidden states of all answers, concatenated without padding.
            english_ids: `(tokens,)`, the token that was chosen from each of those states.
            english_mask: `(answers, longest)`, the padding mask that gives each answer's length.
            rows: `(outputs,)`, the index of the answer to write in each output. Each answer is mapped only once.
            tgt_lang_ids: `(outputs, marker)`, the token ids that name each output's language.
            tgt_lang_mask: the padding mask of `tgt_lang_ids`.
            kwargs: the decoder's generation settings.

        Returns:
            The decoder's ids, `(outputs, seq)`.
        """
        dtype = self.translator.dtype
        with self.autocast():
            memory = unflatten(self.map_states(llm_states, english_ids), english_mask).to(dtype)
        # Converting the cross-attention once saves autocast's conversions at every token.
        cross_attention = in_dtype(self.cross_attention, dtype)
        decoder = Translator(with_cross_attention(self.translator, cross_attention), self.executor)
        return decoder.generate(memory[rows], english_mask[rows], tgt_lang_ids, tgt_lang_mask, **kwargs)

    @torch.no_grad()
    def translate(self, **kwargs: Any) -> Tensor:
        """Translates with the translator alone, as the cascade does.

        Args:
            kwargs: a batch from `processor.translator_vocabulary.translation_inputs`, and generation settings.

        Returns:
            The translator's ids.
        """
        return Translator(self.translator, self.executor).translate(**kwargs)

    def llm_generation_config(
        self,
        config: GenerationConfig | None,
        kwargs: dict[str, Any],
        prompt_mask: Tensor | None = None,
        end_ids: Tensor | None = None,
    ) -> GenerationConfig:
        """Merges the LLM's generation settings from all their sources.

        Args:
            config: settings that override the bridge's own generation config, which overrides the LLM's.
            kwargs: settings that override all others. They are removed from this dict.
            prompt_mask: the prompts' attention mask, which is used to keep the answers within the LLM's context.
            end_ids: further tokens that end an answer.

        Returns:
            A new config, whose `max_new_tokens` is set.

        Raises:
            ValueError: if a prompt leaves no room for an answer.
        """
        settings = copy.deepcopy(config or GenerationConfig())
        overrides = {key: kwargs.pop(key) for key in list(kwargs) if hasattr(settings, key)}
        vars(settings).update({key: value for key, value in overrides.items() if value is not None})
        settings.update(**self.generation_config.to_dict(), defaults_only=True)

        # The prompt is passed as embeddings and is not part of the output, so both limits count only the answer.
        limit = overrides.get("max_new_tokens") or overrides.get("max_length")
        limit = limit or settings.max_new_tokens or settings.max_length or DEFAULT_MAX_NEW_TOKENS
        if positions := getattr(self.config.get_text_config(), "max_position_embeddings", None):
            if (prompt_length := 0 if prompt_mask is None else int(prompt_mask.sum(1).max())) >= positions:
                raise ValueError(f"The prompt fills the LLM's {positions} positions. Use a shorter text.")
            limit = min(limit, positions - prompt_length)
        settings.max_new_tokens, settings.max_length = limit, None

        ends: list[int] = []
        for ids in (settings.eos_token_id, self.llm.generation_config.eos_token_id, end_ids):
            ends += [] if ids is None else torch.as_tensor(ids).unique().tolist()
        # Padding with EOS also marks the end of the rows that stopped for another reason.
        settings.eos_token_id, settings.pad_token_id = (ends, ends[-1]) if ends else (None, None)
        return settings
