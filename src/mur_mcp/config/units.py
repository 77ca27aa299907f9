"""Durations, sizes and amounts, as people write them."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from mur_mcp.errors import quoted

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT_NAMES = {
    "d day days": 86400,
    "h hr hrs hour hours": 3600,
    "m min mins minute minutes": 60,
    "s sec secs second seconds": 1,
    "ms": 0.001,
}
_UNITS = {name: seconds for names, seconds in _UNIT_NAMES.items() for name in names.split()}
_PART = re.compile(rf"([0-9]+(?:\.[0-9]+)?) *({'|'.join(_UNITS)})(?![a-z]) *")
_LONGEST = 3650 * _SECONDS["d"]
_LARGEST = 2**62


def parse_duration(value: object) -> float:
    """Seconds from `90`, `90s`, `30min` or `1h30m`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
        seconds = float(text)
    elif 0 < len(text) <= 40 and not _PART.sub("", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    else:
        raise ValueError(f"{quoted(value)} is not a duration such as 90s, 30m or 1h30m")
    if seconds > _LONGEST:
        raise ValueError("must be at most 3650d")
    return _positive(seconds)


def format_duration(seconds: float) -> str:
    rest, parts = round(seconds, 3), []
    for unit in "dhm":
        count, rest = divmod(rest, _SECONDS[unit])
        if count:
            parts.append(f"{int(count)}{unit}")
    if rest or not parts:
        parts.append(f"{round(rest, 3):g}s")
    return "".join(parts)


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _positive(number: float) -> float:
    if number <= 0:
        raise ValueError("must be greater than zero")
    if number > _LARGEST:
        raise ValueError("is too large")
    return number


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _parse_size(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_flag(value)
    # pydantic ignores what follows the unit, so `1,5 GiB` would read as one byte.
    if size := re.fullmatch(
        r" *([0-9]+(?:\.[0-9]+)?) *(?:([kmgt]i?b|b)|([kmgt])i?)? *", value, re.IGNORECASE
    ):
        # A bare letter is binary, as it is to systemd, Docker and Java.
        unit = f"{size[3]}iB" if size[3] else size[2] or ""
        return int(TypeAdapter(ByteSize).validate_python(size[1] + unit))
    raise ValueError(f"{quoted(value)} is not a size such as 268435456, 256MiB or 4G")


def _parse_stuck(value: object) -> float | Literal["off"]:
    return "off" if value is False or str(value).strip().lower() == "off" else parse_duration(value)


def problem_text(error: ValidationError) -> str:
    """What is wrong with the first bad value, without pydantic's framing."""
    message = error.errors()[0]["msg"]
    return message.removeprefix("Value error, ").replace("Input should", "must")


Count = Annotated[int, BeforeValidator(_not_a_flag), AfterValidator(_positive)]
Size = Annotated[int, BeforeValidator(_parse_size), AfterValidator(_positive)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Stuck = Annotated[float | Literal["off"], BeforeValidator(_parse_stuck)]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Dollars = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag), AfterValidator(_positive)
]
