"""Finds out who is calling.

Harbor tells an environment neither its trial nor the phase that a call belongs to, and an agent could imitate the
text of the verifier's commands. It cannot imitate the stack.
"""

import inspect
from collections.abc import Callable
from typing import Any


def argument(function: Callable[..., Any], name: str) -> Any:
    """Return an argument of the innermost call of `function` that awaits the caller, or None if there is none."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals[name]
