"""Node classification: the training loop, saved models and tuning."""

from jacobiconv_fast.data.datasets import DATASETS, load_data
from jacobiconv_fast.models import MODELS
from jacobiconv_fast.training.classifier import Classifier, Prediction
from jacobiconv_fast.training.fitting import fit
from jacobiconv_fast.training.results import Progress, Result, Run
from jacobiconv_fast.training.settings import PRESETS, Settings
from jacobiconv_fast.training.storage import load_model, save_model

__all__ = [
    "DATASETS",
    "MODELS",
    "PRESETS",
    "Classifier",
    "Prediction",
    "Progress",
    "Result",
    "Run",
    "Settings",
    "fit",
    "load_data",
    "load_model",
    "save_model",
]
