"""Settings, loaded and validated once for any number of tasks, with every default resolved."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from patch_env.agents import source_hashes
from patch_env.agents.catalogue import Agent, get_default_preset, resolve_agent
from patch_env.agents.description import (
    ExperimentDefaults,
    ExperimentDescription,
    describe_victim,
)
from patch_env.agents.presets import Preset, find_preset
from patch_env.agents.settings import FILE_SETTINGS, TEXTURE_SETTINGS, AttackSettings
from patch_env.envs.arguments import Arguments
from patch_env.errors import InputError, require_choice
from patch_env.inputs.class_files import read_class_map
from patch_env.inputs.classes import IMAGENET
from patch_env.inputs.files import Json
from patch_env.objective import FEEDBACKS
from patch_env.spaces.dictionary import Dictionary
from patch_env.spaces.shipped import (
    DEFAULT_DICTIONARY_NAME,
    load_shipped_dictionary,
    open_dictionary,
)
from patch_env.spaces.space import PatchSpace
from patch_env.spaces.texture import TextureSpace
from patch_env.victims.lookup import as_victim
from patch_env.victims.victim import Victim

if TYPE_CHECKING:
    from patch_env.agents.surrogates import SurrogateEnsemble

_TRANSPORT_ARGUMENTS = ("batch_limit", "calls_per_second", "retries")
"""Arguments of `Victim` that cannot change a result."""


@dataclass(frozen=True)
class Experiment:
    """Everything that determines a task's result.

    Attributes:
        requested_settings: as the user passed them.
        settings: resolved, with names in place of the victim, the agent and the dictionary.
        defaults: the resolved values of the settings that the user left out.
    """

    requested_settings: AttackSettings
    settings: AttackSettings
    defaults: ExperimentDefaults
    victim: Victim
    preset: Preset
    agent: Agent
    dictionary: Dictionary | None
    surrogates: SurrogateEnsemble | None = None

    @property
    def surrogate_names(self) -> list[str]:
        return list(self.surrogates.models) if self.surrogates else []

    def describe(self) -> ExperimentDescription:
        """Return the settings and hashes that identify this experiment. It reads their files."""
        settings = self.settings
        values: Json = {
            name: value for name, value in settings if name in ExperimentDescription.model_fields
        }
        values |= dict(describe_victim(self.victim))
        values |= {
            "victim_arguments": self._describe_victim_arguments(),
            "class_map": self._describe_class_map(),
            "dictionary": self.dictionary and self.dictionary.describe(),
            "surrogates": self.surrogates and self.surrogates.describe(),
            "preset_sha256": source_hashes.hash_preset_code(self.preset),
            "preset_files": source_hashes.hash_preset_files(self.preset),
            "agent_settings": self.agent.settings,
            "agent_sha256": source_hashes.hash_agent_code(self.agent),
            "agent_files": source_hashes.hash_agent_files(self.agent),
        }
        for name, value in self.agent.create_strategy().provenance().items():
            # A strategy's own "weights_sha256" must not overwrite the victim's.
            values[f"agent_{name}" if name in values else name] = value
        return ExperimentDescription(**values)

    def _describe_victim_arguments(self) -> Json:
        """Files are identified by the victim's hashes, so their paths are left out."""
        return {
            name: "given" if name in FILE_SETTINGS else value
            for name, value in self.settings.get_victim_arguments().items()
            if name not in _TRANSPORT_ARGUMENTS
        }

    def _describe_class_map(self) -> list[tuple[int, int]] | None:
        if self.settings.class_map is None:
            return None
        classes = self.victim.resolve_classes()
        return sorted(read_class_map(self.settings.class_map, classes).items())

    def create_env_arguments(self, **task_arguments: object) -> Arguments:
        """Return the arguments of the preset's env. `task_arguments` hold `image` or `tasks`."""
        settings = self.settings
        values: Json = {"victim": self.victim, "targeted": settings.targeted, "seed": settings.seed}
        if self.preset.uses_space(TextureSpace):
            values |= {
                "dictionary": self.dictionary,
                "texture_class": settings.texture_class,
                "pool_seed": settings.pool_seed or 0,
                "class_map": settings.class_map,
            }
        if self.preset.uses_space(PatchSpace):
            values["feedback"] = settings.feedback
        values |= self.agent.source.get_env_arguments(self.agent.settings)
        values |= self.preset.arguments
        values |= task_arguments
        return self.preset.env(**values)


def load_victim(settings: AttackSettings) -> Victim:
    """Return the victim behind its defences, as a snapshot."""
    arguments = settings.get_victim_arguments()
    return as_victim(
        settings.victim, settings.device, settings.defence, arguments
    ).create_snapshot()


def _select_precision(victim: Victim, requested: AttackSettings, preset: Preset) -> Victim:
    is_white_box = not preset.uses_space(PatchSpace)
    return victim.replace(precision="float32" if is_white_box else requested.precision)


def _has_full_scores(requested: AttackSettings, victim: Victim) -> bool:
    if requested.feedback not in (None, "scores") or victim.defence:
        return False
    # A victim without a size cannot be probed before it has an image.
    return victim.framing is None or victim.probe().feedback == "scores"


def _uses_texture_pool(requested: AttackSettings) -> bool:
    return not requested.targeted and requested.texture_class is None


def _choose_default_agent(
    requested: AttackSettings, stored: ExperimentDefaults, preset: Preset, victim: Victim
) -> str:
    """Return the preset's agent, or a substitute where that one lacks its textures."""
    dictionary_name = requested.dictionary or stored.dictionary
    if preset.agent_without_textures and not dictionary_name:
        has_textures = (
            _uses_texture_pool(requested)
            or requested.class_map is not None
            or victim.resolve_class_identity() == IMAGENET
        )
        return preset.agent if has_textures else preset.agent_without_textures
    # The priors of `learned` were trained on the default textures.
    if preset.agent == "learned" and not open_dictionary(dictionary_name).has_tuned_pool:
        return "guided" if _has_full_scores(requested, victim) else preset.agent
    return preset.agent


def _load_dictionary(
    requested: AttackSettings, default_name: str, preset: Preset, agent: Agent
) -> Dictionary | None:
    if not agent.uses_textures(preset):
        for name in TEXTURE_SETTINGS:
            if getattr(requested, name) is not None:
                raise InputError(f"{name} does not apply to {preset.name} with this agent")
        return None
    if requested.dictionary is not None:
        return open_dictionary(requested.dictionary)
    if preset.name == "AdvPatch":
        raise InputError(
            "preset AdvPatch needs an AdvPatch dictionary: make one with `patchattack dictionary "
            "build --method advpatch` or `import`, and pass dictionary=DIR"
        )
    return load_shipped_dictionary(default_name)


def _load_surrogates(
    requested: AttackSettings, agent: Agent, victim: Victim
) -> SurrogateEnsemble | None:
    names = agent.create_strategy().surrogate_names
    if not names:
        return None
    from patch_env.agents.surrogates import load_surrogates  # It imports timm, which is slow.

    surrogates = load_surrogates(names, victim, requested.device, requested.class_map)
    if requested.targeted and victim.framing:
        surrogates.require_classes(victim.resolve_classes())
    return surrogates


def create_experiment(
    requested: AttackSettings,
    stored_defaults: ExperimentDefaults | None = None,
    victim: Victim | None = None,
) -> Experiment:
    """Load the victim, the agent and the dictionary, and resolve every default.

    Args:
        stored_defaults: those that a run began with, if it is being resumed.
        victim: what `load_victim` has returned for these settings, to be reused with its backends.
    """
    stored = stored_defaults or ExperimentDefaults()
    preset_name = requested.preset or stored.preset or get_default_preset(requested.agent)
    preset = find_preset(preset_name, requested.targeted)
    preset = preset.replace(stall_queries=requested.stall_queries)
    feedback = requested.feedback or "scores"
    require_choice("feedback", feedback, FEEDBACKS if preset.uses_space(PatchSpace) else ["scores"])
    # Before the victim, which takes seconds to load, so that an invalid agent fails at once.
    chosen_agent = requested.agent or stored.agent
    agent = resolve_agent(chosen_agent, preset, stored.agent_settings) if chosen_agent else None
    victim = _select_precision(victim or load_victim(requested), requested, preset)
    if agent is None:
        default_agent = _choose_default_agent(requested, stored, preset, victim)
        agent = resolve_agent(default_agent, preset, stored.agent_settings)

    fallbacks: Json = {"dictionary": DEFAULT_DICTIONARY_NAME, "pool_seed": 0}
    fallbacks |= agent.create_strategy().get_attack_defaults()
    fallbacks |= stored.model_dump(exclude_none=True)
    dictionary = _load_dictionary(requested, fallbacks["dictionary"], preset, agent)
    surrogates = _load_surrogates(requested, agent, victim)
    uses_pool = _uses_texture_pool(requested)
    if dictionary and victim.framing and requested.class_map is None:
        dictionary.require_classes(victim.resolve_classes(), uses_pool)
    pool_seed = None
    if dictionary and uses_pool and not dictionary.has_tuned_pool:
        pool_seed = fallbacks["pool_seed"] if requested.pool_seed is None else requested.pool_seed

    resolved: Json = {
        "preset": preset.name,
        "budget": requested.budget or stored.budget or preset.budget,
        "agent": agent.text,
        "dictionary": dictionary and dictionary.name,
        "pool_seed": pool_seed,
    }
    defaults = {name: value for name, value in resolved.items() if getattr(requested, name) is None}
    return Experiment(
        requested_settings=requested,
        settings=requested.replace(
            victim=victim.name,
            defence=None,
            feedback=feedback,
            precision=victim.precision,
            **resolved,
        ),
        defaults=ExperimentDefaults(agent_settings=agent.default_settings, **defaults),
        victim=victim,
        preset=preset,
        agent=agent,
        dictionary=dictionary,
        surrogates=surrogates,
    )
