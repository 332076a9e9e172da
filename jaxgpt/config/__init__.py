"""Settings: their defaults, meanings and checks, and the presets."""

from jaxgpt.config.data import DataConfig
from jaxgpt.config.load import default_config, load_config, preset_names
from jaxgpt.config.model import ModelConfig
from jaxgpt.config.optimizer import OptimizerConfig
from jaxgpt.config.parallel import CompilerConfig, ParallelConfig
from jaxgpt.config.schema import SETTINGS, Config
from jaxgpt.config.train import CheckpointConfig, LogConfig, TrainConfig

__all__ = [
    "SETTINGS",
    "CheckpointConfig",
    "CompilerConfig",
    "Config",
    "DataConfig",
    "LogConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "TrainConfig",
    "default_config",
    "load_config",
    "preset_names",
]
