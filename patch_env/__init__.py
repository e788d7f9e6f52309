"""Adversarial patch placement as Gymnasium environments. Importing this registers them."""

from importlib import import_module
from typing import TYPE_CHECKING

import gymnasium

from patch_env.errors import BudgetExhausted, DownloadError, InputError, VictimError
from patch_env.standards import STANDARDS

if TYPE_CHECKING:
    from patch_env.agents.attack import attack as attack
    from patch_env.agents.batch_attack import BatchResult as BatchResult
    from patch_env.agents.batch_attack import attack_batch as attack_batch
    from patch_env.agents.learning.training import train as train
    from patch_env.agents.result import Result as Result
    from patch_env.agents.strategies.grid.strategy import GridStrategy as GridStrategy
    from patch_env.agents.strategy import Strategy as Strategy
    from patch_env.benchmarks.benchmark import BenchmarkRun as BenchmarkRun
    from patch_env.benchmarks.benchmark import run_benchmark as run_benchmark
    from patch_env.benchmarks.evaluation import evaluate_robustness as evaluate_robustness
    from patch_env.benchmarks.runs.accuracy import AccuracyRow as AccuracyRow
    from patch_env.benchmarks.tables.bench import run_table_benchmark as run_table_benchmark
    from patch_env.envs.sb3 import SB3VecEnv as SB3VecEnv
    from patch_env.hardening.defended_model import DefendedModel as DefendedModel
    from patch_env.hardening.harden import harden_model as harden_model
    from patch_env.hardening.result import RegressionError as RegressionError
    from patch_env.hardening.transforms import RandomMasks as RandomMasks
    from patch_env.victims.gradcam import heat_map as heat_map
    from patch_env.victims.victim import Victim as Victim

_ENV_MODULES = {
    "MonochromePatch": "monochrome",
    "TexturePatch": "texture",
    "PixelPatch": "pixel",
    "RegionPatch": "region",
    "LaVAN": "lavan",
    "GridPatch": "grid",
    "TabularPatch": "tabular",
}
for _name, _module in _ENV_MODULES.items():
    gymnasium.register(
        f"{_name}-v0",
        entry_point=f"patch_env.envs.{_module}:{_name}Env",
        vector_entry_point=f"patch_env.envs.{_module}:{_name}VectorEnv",
    )
for _name, _standard in STANDARDS.items():
    gymnasium.register(
        f"{_name}Attack-v0",
        entry_point="patch_env.envs.texture:TexturePatchEnv",
        vector_entry_point="patch_env.envs.texture:TexturePatchVectorEnv",
        kwargs=_standard.to_env_arguments(),
    )

# These need torch, which takes seconds to load.
_LAZY_MODULES = {
    "attack": "agents.attack",
    "run_table_benchmark": "benchmarks.tables.bench",
    "attack_batch": "agents.batch_attack",
    "BatchResult": "agents.batch_attack",
    "train": "agents.learning.training",
    "evaluate_robustness": "benchmarks.evaluation",
    "AccuracyRow": "benchmarks.runs.accuracy",
    "run_benchmark": "benchmarks.benchmark",
    "BenchmarkRun": "benchmarks.benchmark",
    "SB3VecEnv": "envs.sb3",
    "harden_model": "hardening.harden",
    "RegressionError": "hardening.result",
    "RandomMasks": "hardening.transforms",
    "DefendedModel": "hardening.defended_model",
    "Result": "agents.result",
    "Strategy": "agents.strategy",
    "GridStrategy": "agents.strategies.grid.strategy",
    "heat_map": "victims.gradcam",
    "Victim": "victims.victim",
}
__all__ = ["BudgetExhausted", "DownloadError", "InputError", "VictimError", *_LAZY_MODULES]


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
