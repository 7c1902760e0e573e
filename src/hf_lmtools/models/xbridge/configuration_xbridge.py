"""Defines the configuration of a bridge."""

import copy
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from ..common.mixins import FORMAT_VERSION, HubReadyConfig, check_format

STAGE_SIDES = {1: ("encoder", "decoder"), 2: ("encoder",), 3: ("decoder",)}
"""Each of the paper's stages trains these sides of the bridge."""


def check_stage(stage: int, side: str | None) -> None:
    if stage not in STAGE_SIDES:
        raise ValueError(f"`stage` is {stage!r}; it must be 1, 2 or 3.")
    if side not in (None, *STAGE_SIDES[stage]):
        raise ValueError(f"Stage {stage} has no side {side!r}. Leave `side` out, or use one of {STAGE_SIDES[stage]}.")


class XBridgeConfig(HubReadyConfig):
    """Describes a bridge and names its frozen backbones. The model's `from_backbones` creates one.

    Args:
        text_config: the LLM's config.
        translator_config: the translator's config.
        encoder_config: the config of a separate encoder, which is then used in place of the translator's encoder.
        backbones: the name, revision, checksums and dtype of the `"llm"`, the `"translator"` and the `"encoder"`.
        use_decoder: whether the translator's decoder writes the answers. If not, they are in English.
        llm_layer: the negative index into the LLM's `hidden_states` of the states that the decoder mapping reads.
        embedding_width: the width of the LLM's input embeddings, which in some LLMs differs from the hidden size.
        state_width: the width of the hidden states at `llm_layer`, which may differ too.
        encoder_mapping_ratio: the encoder mapping's inner width divided by the encoder's width.
        embedding_scale: the factor on the encoder mapping's output. `from_backbones` sets it to the root mean square
            of the LLM's embeddings, so that one learning rate suits every LLM. The paper uses 1.
        num_prompt_offsets: how many prompt tokens before the mapped text have a learned vector added to their
            embeddings. The paper uses none.
        decoder_reads_tokens: whether the decoder mapping also gets the embedding of the token that was chosen from
            each hidden state. In the paper it does not.
        scores_language: whether the decoder's cross-entropy includes the forced language token, as in the paper.
        decoder_loss_weight: the weight of the decoder's cross-entropy.
        transport_loss_weight: the weight of the optimal transport loss.
        llm_lora: the `LoraConfig` fields of the bridge's own adapter on the LLM. `add_llm_lora` sets them.
        languages: the languages that the bridge was trained on.
        routes: the routes that training chose, as `routes[task][side][language]`. A side is `"input"` or `"output"`.
        default_route: the route for a language that `routes` does not list.
        has_trained_encoder_mapping: whether the encoder mapping has been trained. If not, the pipeline does not fall
            back to the mappings when the default route is unavailable.
        stage: the paper's training stage. `set_stage` sets it.
        side: `"encoder"` or `"decoder"`, if stage 1 trains only that side.
        format_version: the version of the checkpoint format.

    Raises:
        ValueError: if the stage or the side is unknown, or the format is newer than this package.
    """

    model_type = "xbridge"
    sub_configs_defaults = {
        name: SubConfigSpec(config_class=AutoConfig, model_type=model_type, optional=True)
        for name, model_type in (("text_config", "llama"), ("translator_config", "m2m_100"), ("encoder_config", "t5"))
    }

    text_config: Any = None
    translator_config: Any = None
    encoder_config: Any = None
    backbones: Any = None
    use_decoder: bool = True
    llm_layer: int = -2
    embedding_width: int | None = None
    state_width: int | None = None
    encoder_mapping_ratio: int = 4
    embedding_scale: float = 1.0
    num_prompt_offsets: int = 32
    decoder_reads_tokens: bool = True
    scores_language: bool = False
    decoder_loss_weight: float = 1.0
    transport_loss_weight: float = 6.0
    llm_lora: Any = None
    languages: Any = None
    routes: Any = None
    default_route: str = "cascade"
    has_trained_encoder_mapping: bool = True
    stage: int = 1
    side: str | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format(self.format_version)
        check_stage(self.stage, self.side)
        # The base class resets each sub-config's attention implementation, which makes a live LLM non-causal.
        for name in self.sub_configs_defaults:
            setattr(self, name, copy.deepcopy(getattr(self, name)))
        self.backbones, self.routes, self.languages = self.backbones or {}, self.routes or {}, self.languages or []
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if fields["text_config"]:  # Transformers would otherwise load the mappings as quantised too.
            fields["text_config"].pop("quantization_config", None)
        return fields

    def exported_classes(self) -> tuple[Path, dict[str, str]]:
        models = dict.fromkeys(("AutoModel", "AutoModelForSeq2SeqLM"), "XBridgeForConditionalGeneration")
        return Path(__file__).with_name("modeling_xbridge.py"), {"AutoConfig": "XBridgeConfig", **models}

    @property
    def has_decoder(self) -> bool:
        return self.use_decoder and self.translator_config is not None

    def trains(self, side: str) -> bool:
        """Returns whether the current stage trains the `"encoder"` side or the `"decoder"` side."""
        return side in STAGE_SIDES[self.stage] and self.side in (None, side) and (side == "encoder" or self.has_decoder)
