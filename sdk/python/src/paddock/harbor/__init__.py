"""Runs the trials of Harbor, the harness of Terminal-Bench, in Paddock's sandboxes.

harbor run --path TASKS --agent oracle --env paddock.harbor:PaddockEnvironment
"""

from ._blame import RuntimeRequestError, SandboxBrokenError, SandboxRefusedError
from ._environment import PaddockEnvironment, PaddockOptions
from ._score import score

__all__ = [
    "PaddockEnvironment",
    "PaddockOptions",
    "RuntimeRequestError",
    "SandboxBrokenError",
    "SandboxRefusedError",
    "score",
]
