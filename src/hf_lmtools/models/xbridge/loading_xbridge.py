"""Builds, saves and loads a bridge. Its checkpoint names the frozen backbones instead of holding their weights."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging
from transformers.utils.loading_report import LoadStateDictInfo

from ..common.loading import check_revisions, fast_dtype, import_peft, weight_checksum
from ..common.mixins import HUB_OPTIONS, Adaptable, HubReady
from ..common.modules import execution_device, is_dispatched, is_quantised, is_sharded, with_module, with_modules
from .backbones import (
    SUB_CONFIGS,
    Backbone,
    BackboneRecord,
    build_backbone,
    dtype_name,
    embedding_checksum_of,
    load_backbone,
    move_to_llm_device,
    prepare_backbone,
    restore_backbone,
    take_llm_options,
    usable_dtype,
)
from .configuration_xbridge import XBridgeConfig
from .executor import XBridgeExecutor, measure_llm
from .translators import copy_cross_attention

logger = logging.get_logger("transformers.hf_lmtools")
LORA_DEFAULTS = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
REFUSED_LORA_FIELDS = ("modules_to_save", "bias", "trainable_token_indices", "layer_replication", "target_parameters")


def lora_config(settings: dict[str, Any]) -> Any:
    """Returns PEFT's `LoraConfig` for these settings. Refuses any that would train or change the LLM's own weights."""
    refused = [name for name in REFUSED_LORA_FIELDS if name in settings]
    if str(settings.get("init_lora_weights", True)) not in ("True", "False", "gaussian"):
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(f"The LoRA setting {refused[0]!r} would change the frozen LLM itself. Leave it out.")
    try:
        return import_peft().LoraConfig(**settings)
    except TypeError as error:
        raise ValueError(f"{error}. The LoRA settings are the fields of PEFT's LoraConfig.") from None


class LLMLora(nn.ModuleList):
    """Holds the bridge's own fp32 LoRA for the LLM. It is applied to a view, so other routes get the unchanged LLM."""

    def __init__(self, llm: PreTrainedModel, settings: dict[str, Any]) -> None:
        view = with_modules(llm, {name: module for name, module in llm.named_modules() if not list(module.children())})
        import_peft().inject_adapter_in_model(lora_config(settings), view)
        super().__init__()
        self.layers: dict[str, Any] = {name: each for name, each in view.named_modules() if hasattr(each, "lora_A")}
        for layer in self.layers.values():
            parts = nn.ModuleDict({name: child for name, child in layer.named_children() if name != "base_layer"})
            self.append(parts.float())
            if is_dispatched(llm):  # Next to an offloaded weight, PEFT leaves its own weights on the meta device.
                parts.to_empty(device=execution_device(layer.base_layer))
                for child in (each for each in parts.modules() if isinstance(each, nn.Linear)):
                    child.reset_parameters()
                layer.reset_lora_parameters("default", settings.get("init_lora_weights", True))

    def applied_to(self, llm: PreTrainedModel) -> PreTrainedModel:
        """Returns a view of the LLM that runs this LoRA."""
        layers = {name: with_module(each, "base_layer", llm.get_submodule(name)) for name, each in self.layers.items()}
        return with_modules(llm, layers)


class XBridgePreTrainedModel(HubReady, Adaptable):
    """Loads, freezes and saves the `llm`, `translator` and `encoder` of `XBridgeForConditionalGeneration`."""

    # Each of these parts is `None` if the bridge does not have it.
    llm: Any
    translator: Any
    encoder: Any
    cross_attention: Any
    llm_lora: Any
    executor: Any
    make_executor: Callable[[], XBridgeExecutor] = XBridgeExecutor
    """Importing the package replaces this with the fast executor of `hf_lmtools.runtime`."""
    _pending_adapters: list[Callable[[], Any]] | None = None
    _ever_adapted: frozenset[str] = frozenset()

    @classmethod
    def from_backbones(
        cls,
        translator: Backbone | None = None,
        llm: Backbone | None = None,
        encoder: Backbone | None = None,
        *,
        dtype: torch.dtype | str = "auto",
        revisions: dict[str, str | None] | None = None,
        llm_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Builds an untrained bridge. Each backbone may be a model id, a folder or a loaded model.

        Args:
            translator: an NLLB, M2M100, mBART-50, T5 or MADLAD-400 model. Without one, answers are in English.
            llm: a causal LM that takes `inputs_embeds`, a multimodal model that holds one, or a PEFT adapter's folder.
            encoder: a text encoder, such as XLM-R, to use in place of the translator's encoder.
            dtype: the dtype of the backbones that are loaded here. `"auto"` is bf16 if the hardware has instructions
                for it, and otherwise fp32.
            revisions: Hub revisions by role, such as `{"llm": "main"}`.
            llm_kwargs: further options for the LLM's `from_pretrained`.
            options: fields of `XBridgeConfig`, and Hub options such as `token`.

        Returns:
            The bridge, in eval mode.

        Raises:
            ValueError: if an option is unknown, or a backbone is missing or does not suit its role.
        """
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        if unknown := options.keys() - {field.name for field in dataclasses.fields(XBridgeConfig)}:
            raise ValueError(f"Unknown options {sorted(unknown)}. See the fields of `XBridgeConfig`.")
        if llm is None or (translator is None and encoder is None):
            raise ValueError("A bridge needs an `llm=`, and a `translator=` or an `encoder=` to encode its input.")
        dtype = fast_dtype() if dtype == "auto" else dtype
        models, records, sources = {}, {}, {"translator": translator, "encoder": encoder, "llm": llm}
        check_revisions(revisions, sources)
        for role, source in sources.items():
            if source is not None:
                load_options = {"dtype": dtype, "revision": (revisions or {}).get(role), **hub_options}
                load_options |= (llm_kwargs or {}) if role == "llm" else {}
                models[role], record = load_backbone(role, source, **load_options)
                records[role] = dataclasses.asdict(record)
        options = {"has_trained_encoder_mapping": False} | options
        options = measure_llm(models["llm"], options.get("llm_layer", XBridgeConfig.llm_layer)) | options
        configs = {SUB_CONFIGS[role]: model.config for role, model in models.items()}
        return cls(XBridgeConfig(backbones=records, **configs, **options), **models).eval()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        *,
        llm: Backbone | None = None,
        translator: Backbone | None = None,
        encoder: Backbone | None = None,
        llm_kwargs: dict[str, Any] | None = None,
        check_weights: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Loads a bridge, and then the backbones that its checkpoint names.

        Args:
            pretrained_model_name_or_path: the bridge's folder or model id.
            llm: the LLM to use in place of the named one, for example because its folder has moved.
            translator: the translator to use in place of the named one.
            encoder: the separate encoder to use in place of the named one.
            llm_kwargs: further options for the LLM's `from_pretrained`.
            check_weights: whether to refuse a backbone whose weights differ from those used in training.
            kwargs: as in Transformers. `dtype` applies to the backbones. `quantization_config`, `max_memory`,
                `offload_folder` and a `device_map` such as `"auto"` apply to the LLM.

        Returns:
            The bridge, in eval mode.

        Raises:
            OSError: if the checkpoint or a backbone cannot be found.
            ValueError: if a backbone's shape or weights differ from those used in training.
        """
        dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
        wants_info = kwargs.pop("output_loading_info", False)
        options = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
        if dtype not in (None, "auto"):
            options["dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        llm_kwargs = take_llm_options(kwargs) | (llm_kwargs or {})
        by_role = {role: options | (llm_kwargs if role == "llm" else {}) for role in SUB_CONFIGS}
        dtypes = {role: each["dtype"] for role, each in by_role.items() if "dtype" in each}
        model, info = super().from_pretrained(
            pretrained_model_name_or_path, dtypes, dtype=torch.float32, output_loading_info=True, **kwargs
        )
        if model._pending_adapters:  # Transformers has then reported on the adapter, and not on the bridge.
            _, info = super().from_pretrained(model.name_or_path, dtypes, output_loading_info=True, **options)
        if wrong := sorted({*info["missing_keys"], *info["unexpected_keys"]}):
            raise ValueError(
                f"The weights in {model.name_or_path} do not fit its config, beginning with {wrong[0]!r}. "
                "Restore the checkpoint's files, and override no field that changes the mappings."
            )
        sources = {"llm": llm, "translator": translator, "encoder": encoder}
        for role in sources.keys() - model.config.backbones.keys():
            if sources[role] is not None:
                raise ValueError(f"This bridge was trained without a separate {role}. Leave out `{role}=`.")
        device = model.encoder_mapping.boundary.device
        for role in sorted(model.config.backbones, key="llm".__eq__):  # The LLM is last, to use the memory left.
            model._restore_backbone(role, sources[role], check_weights, device, by_role[role])
        model._attach_backbones()
        pending, model._pending_adapters = model._pending_adapters, None
        for load in pending:
            info = load().to_dict()
        return (model.eval(), info) if wants_info else model.eval()

    def load_adapter(self, *args: Any, **kwargs: Any) -> LoadStateDictInfo:
        """Loads a PEFT adapter as Transformers does. In `from_pretrained`, it waits until the backbones are loaded."""
        if self._pending_adapters is None:
            return super().load_adapter(*args, **kwargs)
        self._pending_adapters.append(partial(super().load_adapter, *args, **kwargs))
        return LoadStateDictInfo(set(), set(), set(), [], {}, set())  # There is nothing to report yet.

    def _has_loaded_adapter(self) -> bool:
        """Returns whether an adapter came from `load_adapter` or `add_adapter`, and not from `get_peft_model`."""
        try:
            return self.has_adapter and self.active_adapters() is not None
        except ValueError:
            return False

    def _adapter_added(self) -> None:
        super()._adapter_added()
        self.note_training(encoder_side=True)
        self._ever_adapted |= {name.partition(".")[0] for name, _ in self.named_modules() if ".base_layer" in name}

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *,
        bundle_backbones: bool | Collection[str] = False,
        **kwargs: Any,
    ) -> None:
        """Saves the trained parts, and any backbone that could not be loaded again by name as it is now.

        Args:
            save_directory: the folder to write.
            is_main_process: whether this process writes the files, as in Transformers.
            state_dict: the weights to save in place of the model's own, as in Transformers.
            bundle_backbones: `True` saves all backbones, so that the checkpoint needs no other model. A list such as
                `["translator"]` saves only those.
            kwargs: as in Transformers.

        Raises:
            ValueError: if the folder holds one of the backbones, the model has an unmerged adapter from
                `get_peft_model`, or a backbone that must be saved is quantised or sharded.
        """
        for role, record_fields in self.config.backbones.items():
            if record_fields["name"] == str(Path(save_directory).resolve()):
                raise ValueError(f"{save_directory} holds this bridge's {role}. Save the bridge in another folder.")
        if self._has_loaded_adapter():  # Transformers then saves the adapter alone.
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
            return
        state_dict = self.state_dict() if state_dict is None else state_dict
        named = tuple(f"{role}." for role, each in self.named_backbones() if getattr(each, "came_with_adapter", False))
        if adapted := next((key for key in state_dict if ".base_layer." in key and not key.startswith(named)), None):
            raise ValueError(
                f"{adapted.partition('.base_layer')[0]} has an unmerged PEFT adapter. Save through the PeftModel, or "
                "call `merge_and_unload()` first."
            )
        wanted = set(SUB_CONFIGS if bundle_backbones is True else bundle_backbones or ())
        if unknown := sorted(wanted - SUB_CONFIGS.keys()):
            raise ValueError(f"`bundle_backbones` names {unknown}. Pass True, or a list from {list(SUB_CONFIGS)}.")
        live_records, records = self.config.backbones, {}
        for role, backbone in self.named_backbones():
            record = self._record(role)
            record.bundled = role in wanted or self.holds_weights_of(role)
            if record.bundled and (is_quantised(backbone) or is_sharded(backbone)):
                raise ValueError(
                    f"The {role} is quantised or sharded, and cannot be saved with the bridge. Keep it frozen, save "
                    "adapters unmerged, and bundle or merge after loading the bridge without quantising or sharding."
                )
            if not record.bundled:
                state_dict = {key: value for key, value in state_dict.items() if not key.startswith(f"{role}.")}
            records[role] = dataclasses.asdict(record)
        self.config.backbones = records
        try:
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
        finally:
            self.config.backbones = live_records

    def load_state_dict(self, state_dict: dict[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Loads weights as torch does, but does not report the backbones' as missing, which every resume would log."""
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        result.missing_keys[:] = [key for key in result.missing_keys if key.partition(".")[0] not in SUB_CONFIGS]
        if strict and (result.missing_keys or result.unexpected_keys):
            raise RuntimeError(f"The state dict does not fit this bridge: {result}")
        self.note_training(encoder_side=True)
        return result

    def note_training(self, encoder_side: bool) -> None:
        """Records that the weights have changed, and drops the routes that were chosen for the old weights.

        A backward pass calls this by itself. Call it yourself after you change the mappings in any other way.

        Args:
            encoder_side: whether the encoder mapping is among the parts that changed.
        """
        self.config.routes = {}
        self.config.has_trained_encoder_mapping |= encoder_side

    def add_llm_lora(self, **settings: Any) -> Self:
        """Adds a LoRA to the LLM that trains with the encoder mapping and applies only to prompts with mapped text.

        Args:
            settings: fields of PEFT's `LoraConfig`. The default is rank 16 on all linear layers.

        Returns:
            This model.

        Raises:
            ValueError: if the bridge already has such a LoRA, or a setting would change the LLM's own weights.
        """
        if self.llm_lora is not None:
            raise ValueError("This bridge already has a LoRA on its LLM. Train that one instead of adding another.")
        self.llm_lora = LLMLora(self.llm, LORA_DEFAULTS | settings).train(self.training)
        self.config.llm_lora = LORA_DEFAULTS | settings
        return self.set_stage(self.config.stage, self.config.side)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, but keeps frozen backbones in eval mode so that they apply neither dropout nor layerdrop."""
        self.training = mode
        for child in self.children():
            # Only the first weight is checked, since Trainer calls this at every step and backbones have thousands.
            frozen = child is self.cross_attention or not next(child.parameters()).requires_grad
            if child.training != (wanted := mode and not frozen):
                child.train(wanted)
        for module in self.modules() if self.has_adapter else ():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout.train(mode)
        return self

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """Turns on activation checkpointing with Transformers' arguments, but refuses `use_reentrant=True`."""
        if (activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("With `use_reentrant=True`, the decoder's memory gets no valid gradient. Set it to False.")
        super().activation_checkpointing_enable(activation_checkpointing_kwargs, every_n_layers, offload)
        self.executor.offloads = offload

    def enable_input_require_grads(self) -> None:
        """Does nothing. Only reentrant checkpointing needs it, and the frozen encoder would keep its activations."""

    def named_backbones(self) -> Iterator[tuple[str, PreTrainedModel]]:
        """Yields the role and the model of each backbone that the bridge has."""
        return ((role, getattr(self, role)) for role in SUB_CONFIGS if getattr(self, role) is not None)

    def _record(self, role: str) -> BackboneRecord:
        backbone = getattr(self, role)
        unnamed = {"name": None, "revision": None, "checksum": None, "dtype": "float32"}
        record = BackboneRecord(**self.config.backbones.get(role, unnamed))
        return record if backbone is None else dataclasses.replace(record, dtype=dtype_name(backbone.dtype))

    def holds_weights_of(self, role: str) -> bool:
        """Returns whether a checkpoint must hold this backbone, as it could not be loaded by name as it is now."""
        backbone, record = getattr(self, role), self._record(role)
        if record.bundled:
            return True
        if any(parameter.requires_grad for parameter in backbone.parameters()):
            differs = True
        elif is_quantised(backbone) or is_sharded(backbone):  # Such weights have no checksum.
            differs = is_quantised(backbone) and role in self._ever_adapted
        else:
            differs = weight_checksum(backbone) not in (record.checksum, record.loaded_checksum)
        if differs:
            logger.warning_once(f"The {role} is unfrozen, changed or unnamed, so the checkpoint holds its weights.")
        return differs

    def _init_backbones(self, given: dict[str, PreTrainedModel], dtypes: dict[str, torch.dtype]) -> None:
        """Finishes `__init__`. While a checkpoint loads, the backbones that it does not hold stay `None` for now."""
        loading = torch.get_default_device().type == "meta"
        if unknown := given.keys() - SUB_CONFIGS.keys():
            raise TypeError(f"Unexpected arguments {sorted(unknown)}.")
        self.llm = self.translator = self.encoder = self.llm_lora = None
        for role, name in SUB_CONFIGS.items():
            record, config = self._record(role), getattr(self.config, name)
            if role in given:
                setattr(self, role, given[role])
            elif config is not None and (record.bundled or not loading):
                setattr(self, role, build_backbone(role, config, dtypes.get(role) or usable_dtype(record.dtype)))
        if loading and self.config.has_decoder:  # The trained weights need empty modules to load into.
            empty = build_backbone("translator", self.config.translator_config, torch.float32)
            self.cross_attention = copy_cross_attention(empty)
        if loading and self.config.llm_lora:
            self.llm_lora = LLMLora(build_backbone("llm", self.config.text_config, torch.float32), self.config.llm_lora)
        self.post_init()
        if loading:
            self._pending_adapters = []
        else:
            self._attach_backbones()

    def _restore_backbone(
        self, role: str, source: Backbone | None, check_weights: bool, device: torch.device, options: dict[str, Any]
    ) -> None:
        record = self._record(role)
        if record.bundled and source is None:
            if options.get("quantization_config") is not None:
                raise ValueError(
                    "This checkpoint holds its LLM, which cannot be quantised in it. Save `model.llm` on its own, and "
                    "pass that folder as `llm=`."
                )
            return
        if record.bundled:
            record.checksum = record.loaded_checksum = weight_checksum(getattr(self, role))
            record.embedding_checksum = embedding_checksum_of(getattr(self, role))
        expected = getattr(self.config, SUB_CONFIGS[role])
        backbone, record = restore_backbone(role, record, expected, source, check_weights, **options)
        is_placed = ("device_map" in options and backbone is not source) or is_dispatched(backbone)
        setattr(self, role, backbone if is_placed or is_quantised(backbone) else backbone.to(device))
        self.config.backbones[role] = dataclasses.asdict(record)

    def _attach_backbones(self) -> None:
        """Sets up everything that needs the loaded backbones: the trained copies, the devices and the executor."""
        for role, backbone in self.named_backbones():
            prepare_backbone(role, backbone)
            setattr(self.config, SUB_CONFIGS[role], backbone.config)
            self._no_split_modules |= set(backbone._no_split_modules or ())
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)
        if self.config.has_decoder:
            trained, self.cross_attention = self.cross_attention, copy_cross_attention(self.translator)
            if trained is not None:
                self.cross_attention.load_state_dict(trained.state_dict())
        if self.config.llm_lora:
            trained, self.llm_lora = self.llm_lora, LLMLora(self.llm, self.config.llm_lora)
            if trained is not None:
                self.llm_lora.load_state_dict(trained.state_dict())
        move_to_llm_device(self)
        self.executor = type(self).make_executor()
        self.executor.attach(self.llm, self.translator, self.config.llm_layer)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if getattr(self.generation_config, name) is None:
                setattr(self.generation_config, name, getattr(self.llm.generation_config, name))
        self.set_stage(self.config.stage, self.config.side)
