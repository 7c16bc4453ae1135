"""Types that check the arguments of public classes, for Python callers and configs alike."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, validate_call

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Split = Literal["train", "validation", "test"]

STRICT = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
