"""An experiment as JSON: every setting and content hash that determines its results."""

from pydantic import ConfigDict, Field

from patch_env.config import Config
from patch_env.inputs.files import Json
from patch_env.victims.victim import Victim


class DefendedVictimName(Config):
    """A victim's name, and the names of its defences, outermost first."""

    victim: str
    defences: list[str] = Field(default_factory=list)

    @property
    def victim_name(self) -> str:
        """The name for display, as in `lgs+resnet50`."""
        return "+".join([*self.defences, self.victim])


class VictimIdentity(DefendedVictimName):
    """What is known of a victim without its outputs. Other keys of `Victim.describe` are kept.

    Attributes:
        architecture: a fingerprint of the layers' sizes.
        framing: the fields of its `ResizeConfig`.
        classes: its `Classes.identity`.
    """

    model_config = ConfigDict(extra="allow")

    weights_sha256: str | None = None
    architecture: str | None = None
    framing: Json | None = None
    classes: str | None = None


def describe_victim(victim: Victim) -> VictimIdentity:
    names: Json = {"victim": victim.base_name, "defences": victim.defence_names}
    return VictimIdentity(**victim.describe() | names)


class DictionaryDescription(Config):
    """A texture dictionary's name, its content hash, and the fields of its `Manifest`."""

    model_config = ConfigDict(extra="allow")

    name: str
    method: str
    count: int
    size: tuple[int, int]
    sources: dict[str, str | None] = Field(default_factory=dict)
    sha256: str | None = None


class SurrogateDescription(Config):
    """The hashes of a model whose gradients an agent follows."""

    architecture: str | None
    weights_sha256: str


class ExperimentDefaults(Config):
    """The values that were chosen for settings that the user left out. A resumed run keeps them."""

    preset: str | None = None
    budget: int | None = None
    agent: str | None = None
    agent_settings: Json = Field(default_factory=dict)
    dictionary: str | None = None
    pool_seed: int | None = None


class ExperimentDescription(VictimIdentity):
    """The resolved `AttackSettings`, with hashes in place of files and code.

    The keys of `Strategy.provenance` are fields too, whether they are declared here or not.

    Attributes:
        class_map: pairs of the victim's class index and ImageNet's.
        agent_sha256, preset_sha256: of the modules that define a user's strategy or patch space.
        agent_files, preset_files: the content hash for each setting that names a path.
        surrogates: the models whose gradients the agent may follow, by name.
        training_victims: the architecture of each victim that the agent was trained on, by name.
    """

    victim_arguments: Json = Field(default_factory=dict)
    class_map: list[tuple[int, int]] | None = None
    feedback: str = "scores"
    targeted: bool
    attack_wrong: bool = False
    preset: str
    preset_sha256: str | None = None
    preset_files: dict[str, str] = Field(default_factory=dict)
    agent: str
    agent_settings: Json = Field(default_factory=dict)
    agent_sha256: str | None = None
    agent_files: dict[str, str] = Field(default_factory=dict)
    budget: int
    stall_queries: int | None = None
    seed: int
    precision: str = "float32"
    dictionary: DictionaryDescription | None = None
    texture_class: str | int | None = None
    pool_seed: int | None = None
    surrogates: dict[str, SurrogateDescription] | None = None
    training_queries: int | None = None
    training_victims: dict[str, str | None] | None = None
    policy_sha256: str | None = None
