"""Models in and out: Hugging Face checkpoints in both directions, and StableHLO."""

from jaxformer.hub.architecture import read_architecture
from jaxformer.hub.exporting import export_hf
from jaxformer.hub.importing import import_model, stored_architecture

__all__ = ["export_hf", "import_model", "read_architecture", "stored_architecture"]
