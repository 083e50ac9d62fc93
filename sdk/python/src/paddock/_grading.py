"""The parts of a request for a grade, and the Grade that stands for an error."""

import base64
import gzip
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypedDict, cast

from ._archive import pack
from ._call import LocalPath, words
from ._errors import PaddockError
from ._models import Egress, Grade


class _Expected(TypedDict):
    stdout: str


class Case(_Expected, total=False):
    """One test of a program by its input and output. `stdout` never enters a sandbox."""

    stdin: str
    timeout_seconds: float


@dataclass(frozen=True)
class Archive:
    """A directory of hidden tests: its path in the sandbox, and its contents as a tar compressed with gzip."""

    path: str
    tar_gz: bytes = field(repr=False)

    @classmethod
    def from_dir(cls, source: LocalPath, path: str) -> "Archive":
        """Pack the files, directories and links in a local directory. The result serves any number of grades."""
        packed = io.BytesIO()
        # A node knows a task by the bytes of its request, so the time of packing must not be among them.
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as tar:
            pack(source, cast(IO[bytes], tar))
        return cls(path, packed.getvalue())


def archives_body(archives: Sequence[Archive | Mapping[str, str]] | None) -> list[Mapping[str, str]] | None:
    """A mapping is an archive as a task line has it, in base64 already."""
    if archives is None:
        return None
    if not isinstance(archives, Sequence) or not all(isinstance(each, Archive | Mapping) for each in archives):
        raise TypeError("verify_archives must be a list such as [paddock.Archive.from_dir('tests', '/tests')]")
    return [
        {"path": each.path, "tar_gz": base64.b64encode(each.tar_gz).decode()} if isinstance(each, Archive) else each
        for each in archives
    ]


def egress_body(egress: Sequence[str] | Mapping[str, Any] | Egress | None) -> Mapping[str, Any] | Egress | None:
    """A list is the SDK's usual form, a mapping a task line's, and an Egress a LeaseInfo's."""
    if egress is None or isinstance(egress, Mapping | Egress):
        return egress
    return {"allow": words("verify_egress", egress)}


def ungraded(error: PaddockError) -> Grade:
    """Judge an episode by an error that has a `fault`, as its node would have if it still had the lease."""
    if error.fault == "guest":
        return Grade(status="sandbox_broken", reward=0.0, error=error.message)
    return Grade(status="platform_fault", error=error.message)
