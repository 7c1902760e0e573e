"""Building, saving and loading a bridge whose checkpoint names its backbones instead of holding them."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import logging
from transformers.utils.loading_report import LoadStateDictInfo

from ...nn.adapters import Adaptable
from ...nn.checksum import weight_checksum
from ...nn.hub_ready import HUB_OPTIONS, HubReady
from ...nn.placement import is_quantised, is_sharded
from ...nn.precision import fast_dtype
from ...nn.pretrained import check_revisions
from . import backbones
from .backbones import SUB_CONFIGS, Backbone, BackboneRecord
from .configuration_xbridge import XBridgeConfig
from .devices import join_the_llm, moved, take_llm_options
from .llm import measure_llm
from .llm_lora import LLMLora
from .translators import Translator

logger = logging.get_logger("transformers.hf_lmtools")


class XBridgePreTrainedModel(HubReady, Adaptable):
    """The half of `XBridgeForConditionalGeneration` that looks after its `llm`, `translator` and `encoder`."""

    # Modules, or `None` where a bridge does without them.
    llm: Any
    translator: Any
    encoder: Any
    cross_attention: Any
    llm_lora: Any
    _waiting_adapters: list[Callable[[], Any]] | None = None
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
        """Builds an untrained bridge.

        Args:
            translator: a model id, a folder or a loaded model, as are the next two.
            llm: a causal LM that takes `inputs_embeds`, a multimodal model that holds one, or a PEFT adapter's folder.
            encoder: reads in place of the translator's encoder. With no translator, answers are in English.
            dtype: for the backbones that are loaded here. `"auto"` is bf16 where the hardware is fast at it.
            revisions: Hub revisions by role, such as `{"llm": "main"}`.
            llm_kwargs: further options for the LLM's `from_pretrained`.
            options: fields of `XBridgeConfig`, and Hub options such as `token`.
        """
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        if unknown := options.keys() - {field.name for field in dataclasses.fields(XBridgeConfig)}:
            raise ValueError(f"Unknown options {sorted(unknown)}. See the fields of `XBridgeConfig`.")
        if llm is None or (translator is None and encoder is None):
            raise ValueError("A bridge needs an `llm=`, and a `translator=` or an `encoder=` to read with.")
        dtype = fast_dtype() if dtype == "auto" else dtype
        models, records, sources = {}, {}, {"translator": translator, "encoder": encoder, "llm": llm}
        check_revisions(revisions, sources)
        for role, source in sources.items():
            if source is not None:
                load_options = {"dtype": dtype, "revision": (revisions or {}).get(role), **hub_options}
                load_options |= (llm_kwargs or {}) if role == "llm" else {}
                models[role], record = backbones.adopt(role, source, **load_options)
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
        """Loads a bridge, and then the backbones that it names.

        Args:
            llm: where the LLM is now, if it has moved. Likewise `translator` and `encoder`.
            llm_kwargs: further options for the LLM's `from_pretrained`.
            check_weights: whether to refuse backbones with other weights than the bridge was trained on.
            kwargs: as in Transformers. `dtype` applies to the backbones; `quantization_config`, `max_memory`,
                `offload_folder` and a `device_map` such as `"auto"` to the LLM.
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
        sources = {"llm": llm, "translator": translator, "encoder": encoder}
        for role in sources.keys() - model.config.backbones.keys():
            if sources[role] is not None:
                raise ValueError(f"This bridge was trained without a separate {role}. Leave out `{role}=`.")
        device = model.encoder_mapping.boundary.device
        for role in sorted(model.config.backbones, key="llm".__eq__):  # the LLM last, to spread over what is left
            model._restore_backbone(role, sources[role], check_weights, device, by_role[role])
        model._attach_backbones()
        waiting, model._waiting_adapters = model._waiting_adapters, None
        for load in waiting:
            info = load().to_dict()
        return (model.eval(), info) if wants_info else model.eval()

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> LoadStateDictInfo:
        info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        if wrong := sorted({*info.missing_keys, *info.unexpected_keys}):
            raise ValueError(
                f"The weights in {model.name_or_path} do not fit its config, beginning with {wrong[0]!r}. "
                "Restore the checkpoint's files, and override no field that changes the mappings."
            )
        return info

    def load_adapter(self, *args: Any, **kwargs: Any) -> LoadStateDictInfo:
        """Given an adapter's folder, `from_pretrained` asks for this before the backbones are there."""
        if self._waiting_adapters is None:
            return super().load_adapter(*args, **kwargs)
        self._waiting_adapters.append(partial(super().load_adapter, *args, **kwargs))
        return LoadStateDictInfo(set(), set(), set(), [], {}, set())  # with nothing to report yet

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
        """Saves the trained parts, and each backbone that its name would not bring back as it is now.

        `bundle_backbones=True` saves all of them, so that the checkpoint loads with nothing else at hand. A list such
        as `["translator"]` saves those.
        """
        for role, record_fields in self.config.backbones.items():
            if record_fields["name"] == str(Path(save_directory).resolve()):
                raise ValueError(f"{save_directory} holds this bridge's {role}. Save the bridge in another folder.")
        if getattr(self, "_hf_peft_config_loaded", False):  # Transformers saves the adapter alone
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
                    "adapters unmerged, and bundle or merge after loading the bridge plainly."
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
        """Does not miss the backbones' weights, which Trainer would list on every resume."""
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        result.missing_keys[:] = [key for key in result.missing_keys if key.partition(".")[0] not in SUB_CONFIGS]
        if strict and (result.missing_keys or result.unexpected_keys):
            raise RuntimeError(f"The state dict does not fit this bridge: {result}")
        self.note_training(encoder_side=True)
        return result

    def note_training(self, encoder_side: bool) -> None:
        """Drops the routes, which were chosen for other weights. Call it after changing the mappings by hand."""
        self.config.routes = {}
        self.config.has_trained_encoder_mapping |= encoder_side

    def named_backbones(self) -> Iterator[tuple[str, PreTrainedModel]]:
        return ((role, getattr(self, role)) for role in SUB_CONFIGS if getattr(self, role) is not None)

    def _record(self, role: str) -> BackboneRecord:
        backbone = getattr(self, role)
        unnamed = {"name": None, "revision": None, "checksum": None, "dtype": "float32"}
        record = BackboneRecord(**self.config.backbones.get(role, unnamed))
        return record if backbone is None else dataclasses.replace(record, dtype=backbones.dtype_name(backbone.dtype))

    def holds_weights_of(self, role: str) -> bool:
        """Whether a checkpoint must hold this backbone, since its name would not bring it back as it is now."""
        backbone, record = getattr(self, role), self._record(role)
        if record.bundled:
            return True
        if any(parameter.requires_grad for parameter in backbone.parameters()):
            differs = True
        elif is_quantised(backbone) or is_sharded(backbone):  # neither has a checksum
            differs = is_quantised(backbone) and role in self._ever_adapted
        else:
            differs = weight_checksum(backbone) not in (record.checksum, record.loaded_checksum)
        if differs:
            logger.warning_once(f"The {role} is unfrozen, changed or unnamed, so the checkpoint holds its weights.")
        return differs

    def _init_backbones(self, given: dict[str, PreTrainedModel], dtypes: dict[str, torch.dtype]) -> None:
        """Ends `__init__`. While a checkpoint loads, the backbones that it lacks stay `None`, and cost nothing."""
        loading = torch.get_default_device().type == "meta"
        if unknown := given.keys() - SUB_CONFIGS.keys():
            raise TypeError(f"Unexpected arguments {sorted(unknown)}.")
        self.llm = self.translator = self.encoder = self.llm_lora = None
        for role, name in SUB_CONFIGS.items():
            record, config = self._record(role), getattr(self.config, name)
            if role in given:
                setattr(self, role, given[role])
            elif config is not None and (record.bundled or not loading):
                dtype = dtypes.get(role) or backbones.usable_dtype(record.dtype)
                setattr(self, role, backbones.build(role, config, dtype))
        if loading and self.config.has_decoder:  # a shell for the trained weights to load into
            shell = backbones.build("translator", self.config.translator_config, torch.float32)
            self.cross_attention = Translator(shell).copy_cross_attention()
        if loading and self.config.llm_lora:
            self.llm_lora = LLMLora(
                backbones.build("llm", self.config.text_config, torch.float32), self.config.llm_lora
            )
        self.post_init()
        if loading:
            self._waiting_adapters = []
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
            record.embedding_checksum = backbones.embedding_checksum_of(getattr(self, role))
        expected = getattr(self.config, SUB_CONFIGS[role])
        backbone, record = backbones.restore(role, record, expected, source, check_weights, **options)
        is_placed = "device_map" in options and backbone is not source
        setattr(self, role, backbone if is_placed else moved(backbone, device))
        self.config.backbones[role] = dataclasses.asdict(record)

    def _attach_backbones(self) -> None:
        for role, backbone in self.named_backbones():
            backbones.prepare(role, backbone)
            setattr(self.config, SUB_CONFIGS[role], backbone.config)
            self._no_split_modules |= set(backbone._no_split_modules or ())
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)
        if self.config.has_decoder:
            trained, self.cross_attention = self.cross_attention, Translator(self.translator).copy_cross_attention()
            if trained is not None:
                self.cross_attention.load_state_dict(trained.state_dict())
        if self.config.llm_lora:
            trained, self.llm_lora = self.llm_lora, LLMLora(self.llm, self.config.llm_lora)
            if trained is not None:
                self.llm_lora.load_state_dict(trained.state_dict())
        join_the_llm(self)
        self._backbones_attached()
