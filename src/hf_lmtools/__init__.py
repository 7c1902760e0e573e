"""Importing this package registers its models, processor and pipeline with Transformers."""

# `Trainer` imports `datasets` and PEFT, which takes a second, so these load when one of their names is first used.
__lazy_modules__ = [
    "hf_lmtools.training.likelihood_callback",
    "hf_lmtools.training.lm.muon",
    "hf_lmtools.training.lm.recipe",
    "hf_lmtools.training.lm.run",
    "hf_lmtools.training.lm.trainer",
    "hf_lmtools.training.lm.validation",
    "hf_lmtools.training.xbridge.recipe",
    "hf_lmtools.training.xbridge.routes",
    "hf_lmtools.training.xbridge.run",
    "hf_lmtools.training.xbridge.trainer",
    "hf_lmtools.training.xbridge.warm_start",
]

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pipelines import PIPELINE_REGISTRY

from . import runtime
from ._version import __version__
from .convert.run import convert_checkpoint
from .data.collator import XBridgeCollator
from .data.corpus import Corpus, TranslationRows, read_corpus
from .data.documents import read_documents
from .data.packed_text import PackedText, ShuffledPasses
from .data.synthesis import complete_corpus
from .data.task_synthesis import complete_task_rows
from .data.tasks import read_task_rows
from .data.tokenization import tokenizer_for
from .evaluation.suites import Suite
from .evaluation.systems import evaluate_bridge, read_suites
from .hub.metric_space import publish_metric
from .hub.publishing import publish
from .hub.stale_code import upgrade_code
from .likelihood import bounds
from .likelihood.comparison import compare
from .likelihood.lattice import exact_elbo, exact_log_likelihood
from .likelihood.result import LikelihoodResult
from .likelihood.scoring import log_likelihood
from .metrics.paths import metric_path
from .models.common.mixins import HubReady
from .models.lmtools.backbone import LMToolsModel
from .models.lmtools.configuration_lmtools import LMToolsConfig
from .models.lmtools.layers import sinusoidal_positions, sinusoidal_rotation
from .models.lmtools.modeling_lmtools import (
    LMToolsForBlockDiffusion,
    LMToolsForCausalLM,
    LMToolsForMaskedLM,
    LMToolsForSequenceClassification,
)
from .models.lmtools.tying import explain_prediction, parameters_saved_by_tying, tie_head, untie_head
from .models.xbridge.configuration_xbridge import XBridgeConfig
from .models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration, count_loss_items
from .models.xbridge.processing_xbridge import XBridgeProcessor
from .pipelines.xbridge import XBridgePipeline
from .text.rendering import translate_document
from .training.likelihood_callback import LikelihoodCallback
from .training.lm.muon import MuonAdamW
from .training.lm.recipe import LMRecipe
from .training.lm.run import train_lm
from .training.lm.trainer import LMTrainer, LMTrainingArguments
from .training.lm.validation import loss_per_token
from .training.xbridge.recipe import Phase, Recipe, WarmStart
from .training.xbridge.routes import choose_routes
from .training.xbridge.run import train_bridge
from .training.xbridge.trainer import XBridgeTrainer, XBridgeTrainingArguments
from .training.xbridge.warm_start import warm_start_encoder

__all__ = [
    "Corpus",
    "LMRecipe",
    "LMToolsConfig",
    "LMToolsForBlockDiffusion",
    "LMToolsForCausalLM",
    "LMToolsForMaskedLM",
    "LMToolsForSequenceClassification",
    "LMToolsModel",
    "LMTrainer",
    "LMTrainingArguments",
    "LikelihoodCallback",
    "LikelihoodResult",
    "MuonAdamW",
    "PackedText",
    "Phase",
    "Recipe",
    "ShuffledPasses",
    "Suite",
    "TranslationRows",
    "WarmStart",
    "XBridgeCollator",
    "XBridgeConfig",
    "XBridgeForConditionalGeneration",
    "XBridgePipeline",
    "XBridgeProcessor",
    "XBridgeTrainer",
    "XBridgeTrainingArguments",
    "__version__",
    "bounds",
    "choose_routes",
    "compare",
    "complete_corpus",
    "complete_task_rows",
    "convert_checkpoint",
    "count_loss_items",
    "evaluate_bridge",
    "exact_elbo",
    "exact_log_likelihood",
    "explain_prediction",
    "log_likelihood",
    "loss_per_token",
    "metric_path",
    "parameters_saved_by_tying",
    "publish",
    "publish_metric",
    "read_corpus",
    "read_documents",
    "read_suites",
    "read_task_rows",
    "sinusoidal_positions",
    "sinusoidal_rotation",
    "tie_head",
    "tokenizer_for",
    "train_bridge",
    "train_lm",
    "translate_document",
    "untie_head",
    "warm_start_encoder",
]


def __dir__() -> list[str]:
    return __all__


runtime.install()
# A checkpoint's own code cannot import these, so the models get them from here.
HubReady.publish, HubReady.upgrade_code = publish, upgrade_code

AutoConfig.register(XBridgeConfig.model_type, XBridgeConfig)
AutoModel.register(XBridgeConfig, XBridgeForConditionalGeneration)
AutoModelForSeq2SeqLM.register(XBridgeConfig, XBridgeForConditionalGeneration)
AutoProcessor.register(XBridgeConfig, XBridgeProcessor)
PIPELINE_REGISTRY.register_pipeline("xbridge", pipeline_class=XBridgePipeline, pt_model=AutoModel, type="text")

AutoConfig.register(LMToolsConfig.model_type, LMToolsConfig)
AutoModel.register(LMToolsConfig, LMToolsModel)
AutoModelForCausalLM.register(LMToolsConfig, LMToolsForCausalLM)
AutoModelForMaskedLM.register(LMToolsConfig, (LMToolsForMaskedLM, LMToolsForBlockDiffusion))
AutoModelForSequenceClassification.register(LMToolsConfig, LMToolsForSequenceClassification)
# Trainer's label smoothing shifts the labels only for the classes in this table, which registering leaves out.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[LMToolsConfig.model_type] = LMToolsForCausalLM.__name__
