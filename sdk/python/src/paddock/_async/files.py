"""Files and directories, to and from a sandbox. The guest decides what comes back, so every read has a limit."""

import io
import os
import tempfile
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING

from .. import _archive
from .._call import Call, Content, LocalPath
from .._load import load
from .._models import FileEvent, FileInfo
from . import runtime
from .handle import AsyncHandle

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_MEMORY_BYTES = 256 << 20
MAX_DISK_BYTES = 16 << 30


class AsyncFiles(AsyncHandle):
    async def write_file(
        self, path: str, content: Content, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Write a file, and make its parents. An open file is streamed, and sent again after a break if it can seek."""
        query = {"path": path, "mode": None if mode is None else f"{mode:o}", "user": user}
        await self._http.read(Call("PUT", self._path("files"), query=query, content=content))

    async def read_file(self, path: str, *, max_bytes: int = MAX_MEMORY_BYTES) -> bytes:
        """Read a regular file into memory."""
        content = io.BytesIO()
        await self._http.download(Call("GET", self._path("files"), query={"path": path}), content, max_bytes)
        return content.getvalue()

    async def remove(self, path: str) -> None:
        """Remove a path and all under it, if it exists."""
        await self._http.read(Call("DELETE", self._path("files"), query={"path": path}))

    async def stat(self, path: str) -> FileInfo:
        """Describe a path, without following a link at its end."""
        return await self._http.fetch(FileInfo, Call("GET", self._path("stat"), query={"path": path}))

    async def list_dir(self, path: str, *, depth: int = 1) -> list[FileInfo]:
        """Describe what is in a directory, depth first and by name."""
        call = Call("GET", self._path("directory"), query={"path": path, "depth": depth})
        return await self._http.fetch(list[FileInfo], call, "entries")

    async def make_dir(self, path: str, *, user: str | None = None) -> FileInfo:
        """Make a directory and its parents, unless it exists."""
        call = Call("PUT", self._path("directory"), query={"path": path, "user": user})
        return await self._http.fetch(FileInfo, call)

    async def move(self, path: str, to: str, *, user: str | None = None) -> FileInfo:
        """Rename a path, and make the parents of its new name. After a break this raises, as it may have happened."""
        call = Call("POST", self._path("move"), body={"from": path, "to": to, "user": user}, once=True)
        return await self._http.fetch(FileInfo, call)

    async def set_attributes(self, path: str, attributes: Mapping[str, str]) -> FileInfo:
        """Set extended attributes, whose names start with "user.", and leave the others as they are."""
        call = Call("PUT", self._path("attributes"), body={"path": path, "attributes": attributes})
        return await self._http.fetch(FileInfo, call)

    async def watch(self, path: str, *, recursive: bool = False) -> "AsyncWatch":
        """Begin to record the changes in a directory."""
        call = Call("POST", self._path("watches"), body={"path": path, "recursive": recursive})
        return AsyncWatch(self, await self._http.fetch(str, call, "id"))

    async def write_archive(self, path: str, tar: bytes | IO[bytes], *, user: str | None = None) -> None:
        """Unpack a tar under a directory."""
        await self._http.read(Call("PUT", self._path("archive"), query={"path": path, "user": user}, content=tar))

    async def read_archive(self, path: str, into: IO[bytes], *, max_bytes: int = MAX_DISK_BYTES) -> None:
        """Write a tar of a directory's contents, or of one file, to `into`. Trust neither its names nor its links."""
        await self._http.download(Call("GET", self._path("archive"), query={"path": path}), into, max_bytes)

    async def diff(self, into: IO[bytes], *, max_bytes: int = MAX_DISK_BYTES) -> None:
        """Write what differs from the template to `into`, as an OCI layer. Trust neither its names nor its links."""
        await self._http.download(Call("GET", self._path("diff")), into, max_bytes)

    async def upload_file(self, source: LocalPath, path: str, *, user: str | None = None) -> None:
        """Copy a local file, with its permissions, to `path`."""
        with await runtime.offload(lambda: open(source, "rb")) as file:
            await self.write_file(path, file, mode=os.fstat(file.fileno()).st_mode & 0o777, user=user)

    async def upload_dir(self, source: LocalPath, path: str, *, user: str | None = None) -> None:
        """Copy the files, directories and links in a local directory into `path`, which is made if it is missing."""
        with tempfile.TemporaryFile() as tar:
            await runtime.offload(lambda: _archive.pack(source, tar))
            tar.seek(0)
            await self.write_archive(path, tar, user=user)

    async def download_file(self, path: str, target: LocalPath, *, max_bytes: int = MAX_DISK_BYTES) -> None:
        """Copy a regular file to `target`, which is replaced only once the copy is whole."""
        with _archive.replacing(target) as file:
            await self._http.download(Call("GET", self._path("files"), query={"path": path}), file, max_bytes)

    async def download_dir(self, path: str, target: LocalPath, *, max_bytes: int = MAX_DISK_BYTES) -> None:
        """Copy a directory's contents into `target`, which is made if it is missing.

        Nothing is written outside `target`. Devices, setuid bits and links that could lead out of it are left out.
        """
        with tempfile.TemporaryFile() as tar:
            await self.read_archive(path, tar, max_bytes=max_bytes)
            tar.seek(0)
            await runtime.offload(lambda: _archive.unpack(tar, target, max_bytes))


class AsyncWatch:
    """The changes in a directory, for one reader. It ends with a `with`, or with its sandbox."""

    def __init__(self, lease: AsyncHandle, id: str) -> None:
        self._lease, self.id, self._next = lease, id, 0

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.end()

    async def events(self, *, wait: float = 0) -> list[FileEvent]:
        """Return the changes since the last call, and wait up to `wait` seconds for a first one."""
        query = {"from": self._next, "wait_seconds": wait}
        call = Call("GET", self._lease._path("watches", self.id, "events"), query=query)
        found, self._next = await self._lease._http.parse(
            call, lambda reply: (load(list[FileEvent], reply["events"] or []), reply["next"])
        )
        return found

    async def end(self) -> None:
        """Stop recording."""
        await self._lease._http.read(Call("DELETE", self._lease._path("watches", self.id)))
