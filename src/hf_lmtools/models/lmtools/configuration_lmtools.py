"""Defines and validates the configuration of a small model."""

import copy
from pathlib import Path
from typing import Any, Self

from ..common.mixins import FORMAT_VERSION, HubReadyConfig, check_format

POSITION_TYPES = ("sinusoidal", "learned", "rotary")
TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "mask_token_id")
TASK_CLASSES = {
    "causal": "LMToolsForCausalLM",
    "masked": "LMToolsForMaskedLM",
    "block_diffusion": "LMToolsForBlockDiffusion",
}


class LMToolsConfig(HubReadyConfig):
    """Describes a model of the small family. The defaults are GPT-2 small's shape.

    Args:
        vocab_size: the number of tokens in the vocabulary.
        hidden_size: the width of the hidden states.
        num_hidden_layers: the number of layers.
        num_attention_heads: the number of attention heads, which must divide `hidden_size`.
        intermediate_size: the feed-forward width. The default is four times `hidden_size`.
        position_embedding_type: `"sinusoidal"`, `"learned"` or `"rotary"`.
        max_position_embeddings: the length that the model is trained for. It is a hard limit only for learned
            positions.
        tie_word_embeddings: whether the head shares its weight with the input embeddings.
        head_correction_rank: the rank of a learned correction to a tied head, or 0 for none.
        dropout: the dropout probability for the embeddings and for each layer's attention and feed-forward outputs.
        objective: `"causal"`, `"masked"` or `"block_diffusion"`, which sets the attention pattern. A class such as
            `LMToolsForCausalLM` writes its own objective into its copy of the config.
        mask_token_id: the mask token. The masked and block diffusion objectives require it, and never predict it.
        mask_probability: the probability with which the masked objective masks each token.
        block_size: the number of tokens per diffusion block. `None` makes the whole text one block, as in MDLM.
        canvas_length: for an MDLM, the fixed length to which every text is padded with EOS tokens, so that the model
            cannot tell a text's length in advance. `PackedText` chooses one if this is `None`.
        start_ids: the tokens that begin each text of a diffusion model. `PackedText` takes them from the tokenizer.
        ends_with_eos: whether the last position of each text held EOS in training. If so, scoring puts one there too.
        pad_token_id: the padding token.
        bos_token_id: the token that starts a text.
        eos_token_id: the token that ends a text, or a list of them.
        use_cache: whether `forward` returns a KV cache by default.
        format_version: the version of the checkpoint format.

    Raises:
        ValueError: if a field is out of range or contradicts another.

    Example:
        ```python
        from hf_lmtools import LMToolsConfig, LMToolsForCausalLM, LMToolsForMaskedLM

        config = LMToolsConfig(
            vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, mask_token_id=999
        )
        causal, masked = LMToolsForCausalLM(config), LMToolsForMaskedLM(config)  # One config serves both.
        print(causal.config.objective, masked.config.objective)  # causal masked
        ```
    """

    model_type = "lmtools"
    keys_to_ignore_at_inference = ["cache"]

    vocab_size: int = 50257
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int | None = None
    position_embedding_type: str = "rotary"
    max_position_embeddings: int = 1024
    tie_word_embeddings: bool = True
    head_correction_rank: int = 0
    dropout: float = 0.0
    objective: str | None = None
    mask_token_id: int | None = None
    mask_probability: float = 0.15
    block_size: int | None = None
    canvas_length: int | None = None
    start_ids: list[int] | None = None
    ends_with_eos: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self.intermediate_size = 4 * self.hidden_size if self.intermediate_size is None else self.intermediate_size
        self.head_correction_rank = self.head_correction_rank or 0
        # `AutoModelForMaskedLM` chooses between its two classes by this list.
        task_class = [name for objective, name in TASK_CLASSES.items() if objective == self.objective]
        self.architectures: list[str] = list(dict.fromkeys([*(self.architectures or []), *task_class]))
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def for_tokenizer(cls, tokenizer: Any, **fields: Any) -> Self:
        """Creates a config with a tokenizer's vocabulary size and special token ids.

        Args:
            tokenizer: the tokenizer that the model will use.
            fields: other fields of the config. They override those from the tokenizer.

        Returns:
            The config.
        """
        token_ids = {name: getattr(tokenizer, name) for name in TOKEN_FIELDS}
        return cls(**token_ids | {"vocab_size": len(tokenizer)} | fields)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Creates a config from saved fields. Overrides may change the objective, but not the kind of head."""
        for name in ("tie_word_embeddings", "head_correction_rank"):
            if name in kwargs and config_dict.get(name, kwargs[name]) != kwargs[name]:
                raise ValueError(
                    f"The checkpoint has `{name}={config_dict[name]}`, and another value would lose its head. "
                    "Load it as it is, then call `hf_lmtools.untie_head` or `hf_lmtools.tie_head`."
                )
        is_mdlm = config_dict.get("objective") == "block_diffusion" and config_dict.get("block_size") is None
        if is_mdlm and "canvas_length" not in config_dict:  # These checkpoints were trained with one EOS per text.
            config_dict = config_dict | {"ends_with_eos": isinstance(config_dict.get("eos_token_id"), int)}
        if "objective" in kwargs:
            config_dict = config_dict | {"objective": kwargs.pop("objective"), "architectures": None}
        return super().from_dict(config_dict, **kwargs)

    def for_objective(self, objective: str) -> Self:
        """Returns a copy with this objective, so that several models can be built from one config."""
        if self.objective not in (None, objective):
            raise ValueError(
                f"This model's objective is {self.objective!r}, and {TASK_CLASSES[objective]} would run it with "
                f"another attention pattern. Use {TASK_CLASSES.get(str(self.objective))}, or pass "
                f"`objective={objective!r}` to convert it and train it further."
            )
        config = copy.deepcopy(self)
        config.objective = objective
        config.check()  # `from_pretrained` sets fields after `__post_init__` has checked them.
        return config

    def exported_classes(self) -> tuple[Path, dict[str, str]]:
        denoiser = TASK_CLASSES["block_diffusion" if self.objective == "block_diffusion" else "masked"]
        return Path(__file__).with_name("modeling_lmtools.py"), {
            "AutoConfig": "LMToolsConfig",
            "AutoModel": "LMToolsModel",
            "AutoModelForCausalLM": TASK_CLASSES["causal"],
            "AutoModelForMaskedLM": denoiser,
            "AutoModelForSequenceClassification": "LMToolsForSequenceClassification",
        }

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def attention_block_size(self) -> int | None:
        """Returns the attention pattern's block size: 1 if causal, and `None` if the whole text is one block."""
        return {"causal": 1, "block_diffusion": self.block_size}.get(str(self.objective))

    def check(self) -> None:
        """Raises a `ValueError` if a field is out of range or contradicts another."""
        check_format(self.format_version)
        self._check_ranges()
        if self.hidden_size % self.num_attention_heads:
            fitting = [heads for heads in range(1, 33) if self.hidden_size % heads == 0]
            raise ValueError(
                f"{self.num_attention_heads} attention heads do not divide a `hidden_size` of {self.hidden_size}. "
                f"Set `num_attention_heads` to one of {fitting}."
            )
        paired = {"sinusoidal": self.hidden_size, "rotary": self.head_width}
        if paired.get(self.position_embedding_type, 0) % 2:
            raise ValueError(
                f"{self.position_embedding_type.capitalize()} positions work on pairs of features, and here there are "
                f"{paired[self.position_embedding_type]}. Make `hidden_size` a multiple of twice `num_attention_heads`."
            )
        if self.head_correction_rank and not self.tie_word_embeddings:
            raise ValueError(
                f"`head_correction_rank={self.head_correction_rank}` corrects a tied head, and this one is untied. "
                "Set `tie_word_embeddings=True` or `head_correction_rank=0`."
            )

    def _check_ranges(self) -> None:
        for name, allowed in (("position_embedding_type", POSITION_TYPES), ("objective", (*TASK_CLASSES, None))):
            if getattr(self, name) not in allowed:
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Use one of {allowed}.")
        sizes = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"]
        sizes += [name for name in ("block_size", "canvas_length") if getattr(self, name) is not None]
        if self.block_size and self.canvas_length:
            raise ValueError("`canvas_length` is for a model without blocks. Set it or `block_size` to None.")
        for name in (*sizes, "max_position_embeddings"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"`{name}` is {value!r}. Set it to a whole number of at least 1.")
        if not 0 <= self.head_correction_rank <= (limit := min(self.hidden_size, self.vocab_size)):
            raise ValueError(f"`head_correction_rank` is {self.head_correction_rank}. Set it between 0 and {limit}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"`dropout` is {self.dropout}. Set it to at least 0 and below 1.")
        if not 0 < self.mask_probability <= 1:
            raise ValueError(f"`mask_probability` is {self.mask_probability}. Set it above 0 and to at most 1.")

    def required_mask_token_id(self) -> int:
        if self.mask_token_id is None or not 0 <= self.mask_token_id < self.vocab_size:
            raise ValueError(
                f"The {self.objective} objective needs a mask token among the {self.vocab_size} of `vocab_size`, and "
                f"`mask_token_id` is {self.mask_token_id}. Set it to `tokenizer.mask_token_id`; a tokenizer gets one "
                'from `add_special_tokens({"mask_token": "<mask>"})`.'
            )
        return self.mask_token_id
