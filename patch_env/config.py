"""The base class of all typed configuration: arguments, settings and stored JSON."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo

from patch_env.errors import InputError, require_count


def validate_count(minimum: int = 1, maximum: int | None = None) -> BeforeValidator:
    """Return a validator for a field that holds an integer within these bounds."""

    def validate(value: object, info: ValidationInfo) -> int:
        return require_count(str(info.field_name), value, maximum, minimum)

    return BeforeValidator(validate)


Count = Annotated[int, validate_count()]


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names the first invalid field and its value."""
    detail = error.errors()[0]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return str(cause)
    field_name = ".".join(map(str, detail["loc"])) or error.title
    if detail["type"] == "missing":
        return f"{field_name} is required"
    if detail["type"] == "extra_forbidden":
        return f"{field_name} is not a known setting"
    requirement = detail["msg"].replace("Input should", "must", 1)
    return f"{field_name} {requirement}; got {detail['input']!r:.200}"


class Config(BaseModel):
    """An immutable, validated model. Its constructor raises `InputError` for an invalid field."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the fields that were passed to the constructor, without copying their values."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`. Fields that were unset stay unset."""
        return type(self)(**self.get_explicit_values() | changes)

    def to_json_dict(self, *, exclude_unset: bool = False) -> dict[str, Any]:
        """Return the fields as they read back from a JSON file."""
        # Pydantic's JSON mode rejects the surrogates that stand for non-UTF-8 bytes in file names.
        return json.loads(json.dumps(self.model_dump(exclude_unset=exclude_unset)))
