"""What the commands do, callable from a notebook."""

from jaxformer.api.evaluation import evaluate
from jaxformer.api.resolve import architecture, is_config
from jaxformer.api.running import ablate, report, train
from jaxformer.api.storage import load, save

__all__ = ["ablate", "architecture", "evaluate", "is_config", "load", "report", "save", "train"]
