"""Agents by name. Settings may follow the name, as in `reinforce,batch=50`."""

import inspect
from annotationlib import Format
from dataclasses import dataclass

from patch_env.agents.presets import Preset
from patch_env.agents.strategy import Strategy
from patch_env.errors import InputError, import_named
from patch_env.inputs.files import Json, parse_settings
from patch_env.spaces.texture import TextureSpace

AgentLike = str | type[Strategy] | Strategy | None

# Import paths, so that an attack loads only the library that its agent uses.
AGENTS = {
    "learned": "patch_env.agents.strategies.learned.learned:Learned",
    "guided": "patch_env.agents.strategies.guided.guided:Guided",
    "shrink": "patch_env.agents.strategies.shrink:Shrink",
    "refine": "patch_env.agents.strategies.guided.refine:Refine",
    "surrogate_gradient": "patch_env.agents.strategies.surrogate_gradient.agent:SurrogateGradient",
    "patch_rs": "patch_env.agents.strategies.patch_rs:PatchRS",
    "reinforce": "patch_env.agents.strategies.reinforce.reinforce:Reinforce",
    "random": "patch_env.agents.strategies.uniform:Uniform",
    "center": "patch_env.agents.strategies.center:Center",
    "hastings": "patch_env.agents.strategies.hastings:Hastings",
    "cmaes": "patch_env.agents.strategies.cma:CMAES",
    "ppo": "patch_env.agents.strategies.sb3:PPO",
    "a2c": "patch_env.agents.strategies.sb3:A2C",
    "dqn": "patch_env.agents.strategies.sb3:DQN",
    "sac": "patch_env.agents.strategies.sb3:SAC",
    "td3": "patch_env.agents.strategies.sb3:TD3",
    "recurrent_ppo": "patch_env.agents.strategies.sb3:RecurrentPPO",
    "maskable_ppo": "patch_env.agents.strategies.sb3:MaskablePPO",
    "devopatch": "patch_env.agents.strategies.devopatch:DevoPatch",
    "lavan": "patch_env.agents.strategies.lavan:Lavan",
    "fixed_order": "patch_env.agents.strategies.grid.fixed_order:FixedOrder",
    "gaussian_process": "patch_env.agents.strategies.grid.empirical_process:EmpiricalProcess",
    "pretrained": "patch_env.agents.learning.grid_policies:Pretrained",
    "lavan_search": "patch_env.agents.strategies.white_box.lavan_search:LavanSearch",
    "adaptive": "patch_env.agents.strategies.white_box.adaptive:AdaptiveAttack",
    "policy": "patch_env.agents.learning.stored_policy:TrainedPolicy",
}


@dataclass(frozen=True)
class Agent:
    """A strategy with every setting resolved.

    Attributes:
        text: the name and the explicit settings, as in `reinforce,batch=50`.
        source: the strategy's class, or the user's own instance.
    """

    text: str
    source: type[Strategy] | Strategy
    explicit_settings: Json
    default_settings: Json

    @property
    def name(self) -> str:
        name, _ = parse_settings(self.text)
        return name

    @property
    def settings(self) -> Json:
        return self.explicit_settings | self.default_settings

    def create_strategy(self) -> Strategy:
        """Return a new strategy, or the user's instance."""
        return self.source if isinstance(self.source, Strategy) else self.source(**self.settings)

    def uses_textures(self, preset: Preset) -> bool:
        return preset.uses_space(TextureSpace) or self.source.uses_textures


def get_signature(strategy_type: type[Strategy]) -> inspect.Signature:
    """Return the constructor's signature, with annotations as strings."""
    # A user's annotations may name what is imported only for type checkers.
    return inspect.signature(strategy_type, annotation_format=Format.STRING)


def _format_agent(agent: AgentLike, preset: Preset) -> str:
    if agent is None or isinstance(agent, str):
        return agent or preset.agent
    strategy_type = agent if isinstance(agent, type) else type(agent)
    import_path = f"{strategy_type.__module__}:{strategy_type.__qualname__}"
    return next((name for name, path in AGENTS.items() if path == import_path), import_path)


def _import_strategy(name: str) -> type[Strategy]:
    if name not in AGENTS and ":" not in name:
        raise InputError(f"agent must be one of {', '.join(AGENTS)} or module:Class; got {name!r}")
    return import_named(AGENTS.get(name, name), "agent")


def get_default_preset(agent: AgentLike) -> str | None:
    """Return the name of the preset that `agent` was written for, if it declares one."""
    if agent and isinstance(agent, str):
        name, _ = parse_settings(agent)
        agent = _import_strategy(name)
    return getattr(agent, "preset", None)


def _compute_default_settings(
    strategy_type: type[Strategy], name: str, explicit_settings: Json, preset: Preset
) -> Json:
    """Return the scalar defaults of the constructor's arguments that were not passed."""
    signature = get_signature(strategy_type)
    try:
        signature.bind(**explicit_settings)
    except TypeError as error:
        parameter_names = ", ".join(signature.parameters) or "none"
        raise InputError(f"agent {name!r}: {error}. Its settings: {parameter_names}") from error
    defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
    defaults |= strategy_type.get_default_settings(explicit_settings, preset)
    return {
        key: defaults[key]
        for key in signature.parameters
        if key not in explicit_settings and isinstance(defaults[key], int | float | str)
    }


def resolve_agent(agent: AgentLike, preset: Preset, stored_defaults: Json | None = None) -> Agent:
    """Return an agent that supports `preset`, from a name, `module:Class`, a class or an instance.

    Args:
        stored_defaults: those that a run began with. They override the strategy's own defaults.
    """
    text = _format_agent(agent, preset)
    name, explicit_settings = parse_settings(text)
    source = _import_strategy(name) if agent is None or isinstance(agent, str) else agent
    if isinstance(source, Strategy) and not explicit_settings:
        defaults = {}
    elif isinstance(source, type) and issubclass(source, Strategy):
        defaults = _compute_default_settings(source, name, explicit_settings, preset)
        defaults = {key: (stored_defaults or {}).get(key, value) for key, value in defaults.items()}
    else:
        raise InputError(f"agent {name!r} must be a subclass of patch_env.Strategy")
    if not source.supports_preset(preset):
        supported = ", ".join(
            other for other in AGENTS if _import_strategy(other).supports_preset(preset)
        )
        raise InputError(f"agent {name!r} does not suit {preset.name}. These do: {supported}")
    resolved = Agent(text, source, explicit_settings, defaults)
    resolved.create_strategy()  # The constructor validates the settings' values.
    return resolved
