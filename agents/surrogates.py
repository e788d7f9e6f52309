"""The surrogate models of one experiment: public models that stand in for the victim's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from patch_env.agents.description import SurrogateDescription
from patch_env.dictionary.surrogate import Surrogate
from patch_env.errors import InputError
from patch_env.inputs.class_files import ClassMapLike, read_class_map
from patch_env.inputs.classes import IMAGENET, Classes
from patch_env.torch_state import DeviceLike, choose_device, reset_torch_modes
from patch_env.victims.lookup import as_victim
from patch_env.victims.network import hash_weights
from patch_env.victims.victim import Victim
from patch_env.victims.zoo import is_published

MAX_CACHED_MODELS = 8


@dataclass(frozen=True)
class SurrogateEnsemble:
    """Surrogate models with the same classes. It holds nothing of the victim.

    Attributes:
        models: by name.
        class_map: from the victim's classes to ImageNet's.
    """

    models: dict[str, Surrogate]
    class_map: ClassMapLike | None

    @property
    def classes(self) -> Classes:
        return next(iter(self.models.values())).source.classes

    def _has_classes(self, victim_classes: Classes) -> bool:
        return victim_classes.matches_identity(self.classes.identity)

    def require_classes(self, victim_classes: Classes) -> None:
        """Raise `InputError` unless the victim's targets can be mapped to the models' classes."""
        can_map = self.class_map is not None and self.classes.identity == IMAGENET
        if not (can_map or self._has_classes(victim_classes)):
            raise InputError(
                f"the surrogate models have other classes ({self.classes.identity}) than the "
                f"victim ({victim_classes.identity}), so they cannot follow a target. Map yours "
                "to ImageNet's with class_map, or name models with your classes in the agent's "
                "setting surrogates=module:name"
            )

    def map_target(self, target: int, victim_classes: Classes) -> int:
        """Return the models' class index for the victim's class `target`."""
        self.require_classes(victim_classes)
        if self.class_map is None or self.classes.identity != IMAGENET:
            return target
        class_map = read_class_map(self.class_map, victim_classes)
        if target not in class_map:
            raise InputError(f"class_map has no line for the target, class {target}")
        return class_map[target]

    def describe(self) -> dict[str, SurrogateDescription]:
        return {
            name: SurrogateDescription(
                architecture=model.source.architecture,
                weights_sha256=hash_weights(model.source.network),
            )
            for name, model in self.models.items()
        }


@reset_torch_modes()
def _load_surrogate(name: str, device: DeviceLike) -> Surrogate:
    return Surrogate(as_victim(name, device).create_snapshot())


@lru_cache(MAX_CACHED_MODELS)
def _load_published_surrogate(name: str, device: torch.device) -> Surrogate:
    return _load_surrogate(name, device)


def load_surrogates(
    names: Sequence[str], victim: Victim, device: DeviceLike, class_map: ClassMapLike | None
) -> SurrogateEnsemble:
    """Load the models `names`, and leave out those with `victim`'s architecture.

    Args:
        device: by default the best one for a named model, and a user's module's own.
    """
    loaded_models = {
        # A user's module may be trained between two attacks, so it is not cached.
        name: _load_published_surrogate(name, choose_device(device))
        if is_published(name)
        else _load_surrogate(name, device)
        for name in names
    }
    victim_architecture = victim.architecture
    models = {
        name: model
        for name, model in loaded_models.items()
        if name != victim.base_name
        and (victim_architecture is None or model.source.architecture != victim_architecture)
    }
    if not models:
        raise InputError(
            f"surrogates must include a model of another architecture than victim {victim.name}; "
            f"got {', '.join(names)}. Preset LaVAN_<area>% uses the victim's own gradients"
        )
    if len({model.source.classes.identity for model in models.values()}) > 1:
        raise InputError(f"surrogates must all have the same classes; got {', '.join(models)}")
    return SurrogateEnsemble(models, class_map)
