"""Importing this package registers its models, processor and pipeline with Transformers."""

from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoProcessor
from transformers.pipelines import PIPELINE_REGISTRY

from .data.collator import XBridgeCollator
from .data.corpus import Corpus, TranslationRows, read_corpus
from .data.synthesis import complete_corpus
from .models.xbridge.configuration_xbridge import XBridgeConfig
from .models.xbridge.losses import count_loss_items
from .models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from .models.xbridge.processing_xbridge import XBridgeProcessor
from .pipelines.xbridge import XBridgePipeline
from .training.recipe import Phase, Recipe, WarmStart
from .training.run import train_bridge
from .training.trainer import XBridgeTrainer, XBridgeTrainingArguments
from .training.warm_start import warm_start_encoder

__all__ = [
    "Corpus",
    "Phase",
    "Recipe",
    "TranslationRows",
    "WarmStart",
    "XBridgeCollator",
    "XBridgeConfig",
    "XBridgeForConditionalGeneration",
    "XBridgePipeline",
    "XBridgeProcessor",
    "XBridgeTrainer",
    "XBridgeTrainingArguments",
    "complete_corpus",
    "count_loss_items",
    "read_corpus",
    "train_bridge",
    "warm_start_encoder",
]

AutoConfig.register(XBridgeConfig.model_type, XBridgeConfig)
AutoModel.register(XBridgeConfig, XBridgeForConditionalGeneration)
AutoModelForSeq2SeqLM.register(XBridgeConfig, XBridgeForConditionalGeneration)
AutoProcessor.register(XBridgeConfig, XBridgeProcessor)
PIPELINE_REGISTRY.register_pipeline("xbridge", pipeline_class=XBridgePipeline, pt_model=AutoModel, type="text")
