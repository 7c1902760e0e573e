"""The names that the package takes from here when one is first used."""

from .likelihood_callback import LikelihoodCallback
from .lm.muon import MuonAdamW
from .lm.recipe import LMRecipe
from .lm.run import train_lm
from .lm.trainer import LMTrainer, LMTrainingArguments
from .lm.validation import loss_per_token
from .xbridge.recipe import Phase, Recipe, WarmStart
from .xbridge.routes import choose_routes
from .xbridge.run import train_bridge
from .xbridge.trainer import XBridgeTrainer, XBridgeTrainingArguments
from .xbridge.warm_start import warm_start_encoder

__all__ = [
    "LMRecipe",
    "LMTrainer",
    "LMTrainingArguments",
    "LikelihoodCallback",
    "MuonAdamW",
    "Phase",
    "Recipe",
    "WarmStart",
    "XBridgeTrainer",
    "XBridgeTrainingArguments",
    "choose_routes",
    "loss_per_token",
    "train_bridge",
    "train_lm",
    "warm_start_encoder",
]
