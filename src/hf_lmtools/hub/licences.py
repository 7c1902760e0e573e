"""Works out a bridge's licence from the licences of its backbones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.constants import REPOCARD_NAME
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers import PreTrainedConfig

from ..models.xbridge.backbones import SUB_CONFIGS, BackboneRecord

PERMISSIVE = ("apache-2.0", "bsd-3-clause", "bsd-2-clause", "mit", "cc0-1.0")  # The strictest comes first.
UNKNOWN, NLLB_LICENCE, NLLB_TOKENS = "unknown", "cc-by-nc-4.0", 256_206


@dataclass
class Credit:
    """One backbone's row in the model card."""

    role: str
    model_type: str
    hub_id: str | None
    licence: str

    @property
    def is_non_commercial(self) -> bool:
        return "nc" in self.licence.split("-")


def credits_of(config: PreTrainedConfig, token: str | bool | None) -> list[Credit]:
    credits = []
    for role, fields in sorted(config.backbones.items()):
        record, backbone = BackboneRecord(**fields), getattr(config, SUB_CONFIGS[role])
        licence = _metadata(record, token).get("license") or (NLLB_LICENCE if _is_nllb(record, backbone) else UNKNOWN)
        hub_id = None if record.is_local else record.name
        credits.append(Credit(role, backbone.model_type, hub_id, licence if isinstance(licence, str) else "other"))
    return credits


def choose_licence(credits: list[Credit], wanted: str | None, earlier: str | None) -> str | None:
    """Returns `wanted`, or else the repository's `earlier` licence, if the backbones allow it, or else theirs."""
    licences = {credit.licence for credit in credits}
    if not (strict := sorted(licences - {*PERMISSIVE, UNKNOWN})):
        return wanted or earlier or next((each for each in (UNKNOWN, *PERMISSIVE) if each in licences), None)
    imposed = strict[0] if len(strict) == 1 else "other"
    if wanted not in (None, imposed, "other"):
        raise ValueError(
            f"This bridge cannot be under {wanted!r}, since its backbones are under {' and '.join(strict)}. Leave out "
            "`license`, or pass 'other' and give the terms in the card."
        )
    return wanted or (earlier if earlier == "other" else imposed)


def _metadata(record: BackboneRecord, token: str | bool | None) -> dict[str, Any]:
    card: str | Path | None
    if record.is_local:
        card = record.name and Path(record.name, REPOCARD_NAME)
    else:
        try:
            card = hf_hub_download(str(record.name), REPOCARD_NAME, revision=record.revision, token=token)
        except RemoteEntryNotFoundError:
            return {}
    return (metadata_load(card) or {}) if card and Path(card).is_file() else {}


def _is_nllb(record: BackboneRecord, config: PreTrainedConfig) -> bool:
    """Recognises NLLB by its name or its vocabulary size, because copies of it often have no model card."""
    has_its_name = "nllb" in Path(record.name or "").name.lower()
    return config.model_type == "m2m_100" and (has_its_name or config.vocab_size == NLLB_TOKENS)
