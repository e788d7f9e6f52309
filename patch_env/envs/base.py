"""What the single and the vector env share: their arguments, and their `spec`."""

import inspect
from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self

from gymnasium.envs.registration import EnvSpec

from patch_env.config import Config
from patch_env.episodes.batch import Episodes

Info = dict[str, Any]
"""Gymnasium's type for `info` and `options`."""


class EnvArguments(Config):
    """The keywords of an env's constructor."""

    render_mode: Literal["rgb_array"] | None = None

    @abstractmethod
    def build_episodes(self) -> Episodes:
        """Return a batch of one episode."""


class _UncopiedArguments(dict[str, object]):
    """Gymnasium deep-copies `spec` at each access, which must not copy a model or a dataset."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self)


class EnvBase:
    """A subclass sets `arguments_type`, whose fields become its constructor's keywords."""

    arguments_type: ClassVar[type[EnvArguments]]
    _spec: EnvSpec | None = None

    def __init_subclass__(cls) -> None:
        """Let `help()` and `inspect` show those fields in place of `**arguments`."""
        super().__init_subclass__()
        if "arguments_type" in vars(cls):
            _self, *named, _arguments = inspect.signature(cls.__init__).parameters.values()
            keywords = [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
                for name, field in cls.arguments_type.model_fields.items()
            ]
            cls.__signature__ = inspect.Signature([*named, *keywords])  # type: ignore[attr-defined]

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        if spec is not None:
            spec.kwargs = _UncopiedArguments(spec.kwargs)
        self._spec = spec
