"""Frozen, validated configs, and the YAML files, presets and overrides that fill them."""

from jaxformer.config.data import DataConfig
from jaxformer.config.files import FORMAT_VERSION, Settings, load_config, presets, read_settings
from jaxformer.config.model import ModelConfig, RopeScaling
from jaxformer.config.registry import register
from jaxformer.config.run import (
    DecodingConfig,
    MeshConfig,
    OptimizerConfig,
    RunConfig,
    RuntimeConfig,
    TrainConfig,
)
from jaxformer.config.schema import from_dict, to_dict

__all__ = [
    "FORMAT_VERSION",
    "DataConfig",
    "DecodingConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "RopeScaling",
    "RunConfig",
    "RuntimeConfig",
    "Settings",
    "TrainConfig",
    "from_dict",
    "load_config",
    "presets",
    "read_settings",
    "register",
    "to_dict",
]
