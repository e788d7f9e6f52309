"""The package's exceptions, and the argument checks that raise them."""

import pkgutil
from collections.abc import Collection
from numbers import Integral
from typing import TYPE_CHECKING, Any, SupportsInt, cast

if TYPE_CHECKING:
    from patch_env.oracle.best_results import Placement


class InputError(ValueError):
    """An argument or a file is invalid. The message names it."""


class DownloadError(OSError):
    """A model's weights, or a dataset, could not be downloaded."""


class _StepError(RuntimeError):
    """A step was not scored. `best` is its task's best placement so far, if any."""

    def __init__(self, message: str, best: Placement | None = None) -> None:
        super().__init__(message)
        self.best = best


class BudgetExhausted(_StepError):
    """A step would exceed a task's query budget."""


class VictimError(_StepError):
    """A call to the victim failed, and so did every retry."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle only the text: `best` refers to the task's images."""
        return VictimError, (". ".join([str(self), *getattr(self, "__notes__", ())]),)


def format_error(error: BaseException) -> str:
    """Return an `InputError`'s message, or any other error's type, message and notes, on a line."""
    if isinstance(error, InputError):
        return str(error)
    parts = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    return " ".join(". ".join(parts).split())


def import_named(name: str, argument: str) -> Any:
    """Import `name`, given as `module:attribute`. Error messages call it `argument`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{argument} {name!r} cannot be imported: {error}") from error


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_count(name: str, value: object, maximum: int | None = None, minimum: int = 1) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum`."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_integer and not isinstance(value, bool):
        number = int(cast(SupportsInt, value))
        if minimum <= number and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise InputError(f"{name} must be an integer {bounds}; got {value!r}")
