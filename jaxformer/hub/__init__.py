"""Models in and out: Hugging Face checkpoints in both directions, and StableHLO."""

from jaxformer.hub.architecture import read_architecture
from jaxformer.hub.exporting import export_hf
from jaxformer.hub.generation_config import GenerationConfig, read_generation_config
from jaxformer.hub.importing import import_model, stored_architecture

__all__ = [
    "GenerationConfig",
    "export_hf",
    "import_model",
    "read_architecture",
    "read_generation_config",
    "stored_architecture",
]
