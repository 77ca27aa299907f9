"""The base of every block in a YAML file."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """A frozen block, in which a blank value is an absent one."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    # Keys of the format that have no effect here; each draws a warning.
    unimplemented: ClassVar[frozenset[str]] = frozenset()
    # Keys that belong to another program that shares the file.
    foreign: ClassVar[frozenset[str]] = frozenset()
    # True where the format's owner has many more keys than are documented.
    open_ended: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _blank_means_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Bounds(Section):
    """A block of limits, where a misspelt key would be no limit at all."""

    model_config = ConfigDict(extra="forbid")
