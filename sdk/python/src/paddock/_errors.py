"""The errors of a call. A command that fails is a result, and raises none of them."""

import json
from typing import Any, ClassVar, Literal

Fault = Literal["guest", "platform"]


class PaddockError(Exception):
    """A call failed. There is a subclass for each `code`, and `fault` says what a trainer should do.

    Attributes:
        fault: "guest" if the policy broke its sandbox: score 0. "platform" if Paddock failed: play the
            episode again or leave it out. None if the request was wrong, or nobody is to blame.
        retryable: The same call may succeed later.
        step: With `rolled_back`, the last step that the checkpoint has.
    """

    code: str = "unknown"
    _by_code: ClassVar[dict[str, type["PaddockError"]]] = {}

    def __init__(
        self, message: str, *, fault: Fault | None = None, retryable: bool = False, step: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.fault = fault
        self.retryable = retryable
        self.step = step

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)


class InvalidError(PaddockError):
    """The request is malformed. The message names the field."""

    code = "invalid"


class UnauthorizedError(PaddockError):
    """The token is missing or wrong."""

    code = "unauthorized"


class ForbiddenError(PaddockError):
    """The call is not allowed."""

    code = "forbidden"


class NotFoundError(PaddockError):
    """There is no such pool, template, lease, snapshot, volume, process or file."""

    code = "not_found"


class SandboxFailedError(PaddockError):
    """The sandbox has died. The lease is still held, and a reset revives it."""

    code = "sandbox_failed"


class RolledBackError(PaddockError):
    """The lease lost its node, and goes on from `step` after a resume."""

    code = "rolled_back"


class ConflictError(PaddockError):
    """The lease is paused, a volume is in use, or a name, id or key is taken."""

    code = "conflict"


class LeaseEndedError(PaddockError):
    """The lease was released, has expired, or was lost with its node."""

    code = "lease_ended"


class TooLargeError(PaddockError):
    """A size limit was passed, or the sandbox's disk is full."""

    code = "too_large"


class TemplateFailedError(PaddockError):
    """The template cannot be built, or no sandbox can be made from it."""

    code = "template_failed"


class UnsatisfiableError(PaddockError):
    """The pool can never grant the request, or the snapshot is lost."""

    code = "unsatisfiable"


class NoCapacityError(PaddockError):
    """No slot came free in time."""

    code = "no_capacity"


class QuotaError(PaddockError):
    """The tenant has all the leases, storage or volumes that it may have."""

    code = "quota"


class TemplateBuildingError(PaddockError):
    """The template is still being built or loaded."""

    code = "template_building"


class UnavailableError(PaddockError):
    """The cluster did not answer for as long as the client waits."""

    code = "unavailable"


def unavailable(message: str) -> UnavailableError:
    return UnavailableError(message, fault="platform", retryable=True)


def from_json(body: dict[str, Any]) -> PaddockError:
    kind = PaddockError._by_code.get(body["code"], PaddockError)
    error = kind(
        body["message"], fault=body.get("fault"), retryable=body.get("retryable", False), step=body.get("step")
    )
    error.code = body["code"]  # A newer cluster may have more codes.
    return error


def from_reply(status: int, body: bytes) -> PaddockError:
    """Read a reply that is no success. One from something else, such as a proxy, is judged by its status."""
    try:
        return from_json(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return foreign(status, body)


def foreign(status: int, body: bytes) -> PaddockError:
    """Blame the platform whatever the status: neither the guest nor the request was judged."""
    text = body[:200].decode(errors="replace").strip()
    message = f"the reply is not one of Paddock's, so check the address: {status} {text!r}"
    if status in (408, 429) or status >= 500:
        return unavailable(message)
    kinds = {401: UnauthorizedError, 403: ForbiddenError, 413: TooLargeError}
    return kinds.get(status, InvalidError)(message, fault="platform")
