"""Turns arguments into requests. The cluster checks the values; this refuses only what it could not see."""

import dataclasses
import io
import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import IO, Any, Literal, TypedDict
from urllib.parse import quote, urlencode

from ._errors import InvalidError
from ._models import Mount, Snapshot, Template

DEFAULT_TTL = 600.0
_MAX_TARGET_BYTES = 60_000  # httpx refuses a URL of 64 KiB.
_IN_MEMORY = (str, bytes, bytearray, memoryview)

Command = str | Sequence[str]
Content = str | bytes | IO[bytes]
LocalPath = str | os.PathLike[str]


class PoolNeeds(TypedDict, total=False):
    """What a lease needs of its pool. Numbers are the least that will do."""

    runtime: str
    vcpus: int
    memory_mb: int
    disk_mb: int
    node_class: str
    gpus: int


class LeaseOptions(TypedDict, total=False):
    """The keyword arguments of `Client.lease` and `Client.group`. Times are in seconds, and None is the default.

    Attributes:
        pool: The pool to lease from; "default".
        needs: In place of `pool`, any pool that has these.
        template: A name, or name@digest; the pool's.
        image: A reference to a registry, in place of `template`. Its first use builds it.
        snapshot: An id or a name, in place of `template`.
        ttl: How long the lease outlives this process's last call or renewal; 600.
        wait: How long to wait for the image and a free slot; 60.
        env: Variables for every command.
        labels: To list and release leases by.
        egress: The hosts that the sandbox may reach, within the pool's list. [] is no network.
        volumes: Directories that outlive the lease.
        standby_after: Puts the sandbox to sleep, background processes and all, after so long without a call.
        on_expiry: What the TTL running out does; "end".
        checkpoint: Saves the sandbox after each command, so that the lease can outlive its node.
        fixed_ttl: Makes the TTL run during calls too, so that only a renewal starts it again.
        idempotency_key: Makes a repeat of the call, even from another process, return the same leases.
    """

    pool: str | None
    needs: PoolNeeds | None
    template: str | Template | None
    image: str | None
    snapshot: str | Snapshot | None
    ttl: float | None
    wait: float | None
    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    egress: Sequence[str] | None
    volumes: Sequence[Mount] | None
    standby_after: float | None
    on_expiry: Literal["end", "pause"] | None
    checkpoint: bool | None
    fixed_ttl: bool | None
    idempotency_key: str | None


class Call:
    """One request, with all that it takes to send it again.

    Fields of `query` and `body` that are None are left out. `once` forbids a repeat of a request that
    may have arrived, and must be set where the operation's x-paddock in api/openapi.yaml has it. Any other
    POST has an idempotency key, so that a repeat does nothing twice.
    """

    def __init__(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        content: Content | EllipsisType = ...,
        key: str | None = None,
        once: bool = False,
    ) -> None:
        self.method, self.target, self.once = method, path, once
        self.headers: dict[str, str] = {}
        self.content: bytes | Upload | None = None
        if query := _present(query or {}):
            try:
                self.target += "?" + urlencode(query, doseq=True, errors="surrogateescape")
            except UnicodeEncodeError as error:
                raise InvalidError(f"a path or a label is not Unicode: {error}") from None
        if len(self.target) > _MAX_TARGET_BYTES:
            raise InvalidError(f"a path, a name or a label is too long: {self.target[:100]}...")
        if method == "POST" and not once:
            self.headers["Idempotency-Key"] = secrets.token_hex(16) if key is None else _checked_key(key)
        if body is not None:
            self.headers["Content-Type"], self.content = "application/json", _encode(_present(body))
        elif content is not ...:
            self.headers["Content-Type"] = "application/octet-stream"
            self.content = as_bytes(content) if isinstance(content, _IN_MEMORY) else Upload.of(content)
            self.once |= isinstance(self.content, Upload) and self.content.start is None


@dataclass(frozen=True)
class Upload:
    """A file to send. `start` is None if it cannot be read twice."""

    file: IO[bytes]
    start: int | None

    @classmethod
    def of(cls, file: IO[bytes]) -> "Upload":
        if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise TypeError(f"content must be str, bytes or a file in binary mode, not {type(file).__name__}")
        return cls(file, position(file))


def position(file: IO[bytes]) -> int | None:
    """Say where a file stands, or None if it cannot go back there."""
    try:
        start = file.tell()
        file.seek(start)
    except (OSError, AttributeError):
        return None
    return start


def as_bytes(data: str | bytes | bytearray | memoryview) -> bytes:
    if not isinstance(data, str):
        return bytes(data)
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidError(f"the text is not Unicode: {error}") from None


def path(*segments: str | int) -> str:
    """Join segments below /v1, each of which stays one segment whatever it holds."""
    for segment in segments:
        if segment in ("", ".", ".."):  # These would name another route.
            raise InvalidError(f"{segment!r} is not an id")
    return "/v1/" + "/".join(quote(as_bytes(str(segment)), safe="") for segment in segments)


def words(name: str, values: Iterable[str] | None) -> list[str] | None:
    """Refuse a string where a list belongs, which would otherwise be taken letter by letter."""
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} must be a list of strings, not one string")
    return None if values is None else list(values)


def program(command: Command) -> dict[str, Any]:
    return {"command": command} if isinstance(command, str) else {"argv": words("argv", command)}


def label_query(labels: Mapping[str, str] | None) -> list[str]:
    for key in labels or {}:
        if "=" in key:  # It would select by another key.
            raise InvalidError(f"the label {key!r} has a '=' in its key")
    return [f"{key}={value}" for key, value in (labels or {}).items()]


def snapshot_id(snapshot: str | Snapshot) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def template_ref(template: str | Template) -> str:
    return template.ref if isinstance(template, Template) else template


def lease_body(options: LeaseOptions) -> dict[str, Any]:
    if unknown := sorted(options.keys() - LeaseOptions.__optional_keys__):
        known = ", ".join(LeaseOptions.__annotations__)
        raise TypeError(f"a lease has no option {unknown[0]!r}; it takes {known}")
    body = {"ttl": DEFAULT_TTL} | _present(options)
    body.pop("idempotency_key", None)
    for name in body.keys() & {"ttl", "wait", "standby_after"}:
        body[name + "_seconds"] = body.pop(name)
    if "egress" in body:
        body["egress"] = {"allow": words("egress", options["egress"])}
    if template := options.get("template"):
        body["template"] = template_ref(template)
    if snapshot := options.get("snapshot"):
        body["snapshot"] = snapshot_id(snapshot)
    return body


def annotation(lease: str, reward: float | None, labels: Mapping[str, str] | None, key: str | None) -> Call:
    # A trainer's reward is often a number of NumPy's or PyTorch's.
    body = {"reward": None if reward is None else float(reward), "labels": labels}
    return Call("POST", path("leases", lease, "annotations"), body=body, key=key)


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _checked_key(key: str) -> str:
    if not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise InvalidError(f"the idempotency key {key!r} must be printable ASCII, with no space at its ends")
    return key


def _encode(body: dict[str, Any]) -> bytes:
    try:
        return json.dumps(body, default=_plain, allow_nan=False, ensure_ascii=False).encode()
    except ValueError as error:
        raise InvalidError(
            f"the request holds a number that is not finite, or text that is not Unicode: {error}"
        ) from None


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a request cannot hold a value of type {type(value).__name__}")
