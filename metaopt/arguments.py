"""Types that check the arguments of public classes, for Python callers and configs alike."""

from typing import Annotated, Any, Literal, dataclass_transform

from pydantic import ConfigDict, Field, dataclasses, validate_call
from pydantic.fields import FieldInfo

from metaopt.errors import UserError

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Split = Literal["train", "validation", "test"]

_ON_FIRST_USE = ConfigDict(arbitrary_types_allowed=True, defer_build=True)  # A run builds few of the classes.
STRICT = _ON_FIRST_USE | ConfigDict(extra="forbid")
checked = validate_call(config=_ON_FIRST_USE)


@dataclass_transform(kw_only_default=True, eq_default=False)
def checked_fields[C: type](cls: C) -> C:
    """Makes a class's annotated fields its checked arguments."""
    dataclasses.dataclass(cls, eq=False, repr=False, kw_only=True, config=STRICT)
    return cls


def check_defaults(instance: Any, decorator: str) -> None:
    """A subclass's new default counts only if it is annotated and the class is decorated."""
    kind = type(instance)
    for name, field in kind.__dataclass_fields__.items():
        meant = getattr(kind, name, field.default)
        if name in kind.__pydantic_fields__ and meant is not field.default and not isinstance(field.default, FieldInfo):
            raise UserError(
                f"{kind.__name__}.{name} = {meant!r} would be ignored. Annotate it, as in `{name}: "
                f'{type(meant).__name__} = {meant!r}`, and put {decorator}("a_name") above the class.'
            )


def register(registry: dict[str, Any], name: str, cls: Any) -> Any:
    """Makes a class's annotated fields its checked arguments, and files it under its name."""
    cls.name = name
    registry[name] = checked_fields(cls)
    return cls
