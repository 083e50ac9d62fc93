"""Makes models from the JSON of replies."""

import base64
import dataclasses
import functools
import json
import re
import types
import typing
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from ._models import ExecResult, Grade

T = TypeVar("T")


def load(kind: type[T], value: Any) -> T:
    """Make a model, or a list of models, from decoded JSON."""
    return typing.cast(T, _loader(typing.cast(Any, kind))(value))


def load_lines(text: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines()]


def load_result(value: dict[str, Any]) -> ExecResult:
    exact = base64.b64decode if value.get("encoding") == "base64" else str.encode
    return load(ExecResult, value | {"stdout_bytes": exact(value["stdout"]), "stderr_bytes": exact(value["stderr"])})


def load_grade(value: dict[str, Any]) -> Grade:
    # JSON writes the reward 1.0 as 1, and a list of such rewards would make a tensor of integers.
    return dataclasses.replace(
        load(Grade, value | {"verify": None}),
        reward=None if value["reward"] is None else float(value["reward"]),
        rewards={name: float(reward) for name, reward in value.get("rewards", {}).items()},
        verify=value["verify"] and load_result(value["verify"]),
    )


@functools.cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _loader(arguments[0])  # Every union here is "X | None", and a null leaves its field out.
    if origin is list:
        item = _loader(arguments[0])
        return lambda values: [item(value) for value in values]
    if kind is datetime:
        return _load_time
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {each.name: _loader(typing.cast(Any, each.type)) for each in dataclasses.fields(kind)}
        return lambda value: kind(**{k: fields[k](v) for k, v in value.items() if k in fields and v is not None})
    return lambda value: value


def _load_time(text: str) -> datetime:
    # Python 3.10 reads neither "Z" nor nanoseconds.
    text = re.sub(r"\.\d+", lambda fraction: fraction[0].ljust(7, "0")[:7], text)
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
