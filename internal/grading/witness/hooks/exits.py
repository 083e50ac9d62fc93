"""Sees the calls that end a process at once, in a process that runs tests or a script of the verifier."""

import os
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    import core

# Each is called with whether the exit code is 0, and the stack.
listeners: "list[Callable[[bool, list[FrameType]], None]]" = []


class Spy:
    """Stands for a built-in function. Unlike a function written in Python, it does not become a method in a class."""

    def __init__(self, original: "Any", observe: "Callable[..., None]") -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = original.__module__
        self.observe = core.safe(observe)

    def __call__(self, *args: "Any", **named: "Any") -> "Any":
        self.observe(*args, *named.values())
        return self.__wrapped__(*args, **named)

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


def callers(frames: "list[FrameType]") -> "list[str]":
    """Returns the files of a stack that may be the episode's. An empty stack is that of a timer or an exit handler."""
    files = [frame.f_code.co_filename for frame in frames if core.package(frame) not in core.RUNNERS]
    nameless = all(core.is_stdlib(file) for file in files) and not any(core.package(f) in core.RUNNERS for f in frames)
    return core.visible(files) + [core.UNKNOWN] * nameless


def notify(success: bool) -> None:
    if not core.is_fork():
        frames = list(core.stack(sys._getframe()))
        for listener in listeners:
            listener(success, frames)


def on_exec(path: str, *args: object) -> None:
    if os.access(path, os.X_OK):
        notify(True)


def install() -> None:
    spies = {
        "_exit": Spy(posix._exit, lambda code: notify(code % 256 == 0)),
        "execv": Spy(posix.execv, on_exec),
        "execve": Spy(posix.execve, on_exec),
    }
    if posix.execve in os.supports_fd:
        os.supports_fd.add(spies["execve"])
    for name, spy in spies.items():
        setattr(os, name, spy)
        setattr(posix, name, spy)


install()
