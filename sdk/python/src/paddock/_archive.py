"""Packs local directories, and unpacks the tars of sandboxes, which are hostile."""

import errno
import functools
import logging
import os
import secrets
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from ._call import LocalPath
from ._errors import InvalidError, TooLargeError

log = logging.getLogger("paddock")

_MAX_ENTRIES = 1_000_000
_MAX_DEPTH = 256
_MAX_HEADER_BYTES = 64 << 10


def describe(file: Path, name: str) -> tarfile.TarInfo | None:
    """Make the entry for a file, a directory or a link. Local user ids mean nothing in a sandbox, so are left out."""
    status, entry = file.lstat(), tarfile.TarInfo(name)
    entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISREG(status.st_mode):
        entry.size = status.st_size
    elif stat.S_ISDIR(status.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(file)
    else:
        return None
    return entry


def add(tar: tarfile.TarFile, entry: tarfile.TarInfo, file: Path) -> None:
    if not entry.isreg():
        tar.addfile(entry)
        return
    with file.open("rb") as content:
        tar.addfile(entry, content)


def pack(source: LocalPath, into: IO[bytes]) -> None:
    def add_children(directory: Path, prefix: str) -> None:
        for file in sorted(directory.iterdir()):
            if (entry := describe(file, prefix + file.name)) is None:
                log.warning("left out %s, which is not a file, a directory or a link", file)
                continue
            entry.mode &= 0o777
            add(tar, entry, file)
            if entry.isdir():
                add_children(file, entry.name + "/")

    with tarfile.open(fileobj=into, mode="w") as tar:
        add_children(Path(source), "")


@contextmanager
def replacing(target: LocalPath, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file beside `target`, and rename it over: never through a link, and never in part."""
    with _beside(Path(target)) as fresh, open(fresh, "xb", opener=functools.partial(os.open, mode=mode)) as file:
        yield file


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    fresh = target.with_name(".paddock-" + secrets.token_hex(8))
    try:
        yield fresh
        fresh.replace(target)
    finally:
        fresh.unlink(missing_ok=True)


def unpack(file: IO[bytes], target: LocalPath, max_bytes: int) -> None:
    """Unpack a tar so that it writes nothing outside `target`, and leaves no link that leads there.

    tarfile's own filters would fail a whole download for one absolute link, such as a virtualenv's.
    """
    tree, source = _Tree(Path(target), max_bytes), _Metered(file)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], source), mode="r:") as tar:
            while (entry := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
                source.allowance = entry.size
                tree.add(tar, entry)
                source.allowance = _MAX_HEADER_BYTES
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise InvalidError(f"the sandbox's archive is malformed: {error}", fault="guest") from error
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EISDIR, errno.EILSEQ, errno.EMLINK):
            raise
        raise InvalidError(
            f"the sandbox's archive does not fit in {target}: {error.strerror}", fault="guest"
        ) from error
    if tree.left_out:
        log.warning("left out of %s: %d special files, or links that could lead outside it", target, tree.left_out)


class _Metered:
    """Stops tarfile from reading a header of any size that the guest names into memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.allowance = file, _MAX_HEADER_BYTES
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise ValueError("a header is too long")
        self.allowance -= size
        return self._file.read(size)

    def seekable(self) -> bool:
        return True


class _Tree:
    """A local directory that is being filled, and what may still be put in it."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root, self._max_bytes = root, max_bytes
        self._bytes = self._entries = self.left_out = 0

    def add(self, tar: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        self._count(abs(entry.size))  # A sparse file can claim any size.
        parts = _parts(entry.name)
        if not parts and entry.isdir():
            return
        target = self._directory(parts[:-1]) / parts[-1]
        if entry.isdir():
            _make_directory(target)
        elif entry.isreg():
            with replacing(target, entry.mode & 0o777 | 0o600) as file:
                shutil.copyfileobj(cast(IO[bytes], tar.extractfile(entry)), file)
            with suppress(OverflowError, ValueError):
                os.utime(target, (entry.mtime, entry.mtime))
        elif entry.issym() and _stays_inside(entry.linkname, depth=len(parts) - 1):
            with _beside(target) as fresh:
                fresh.symlink_to(entry.linkname)
        elif entry.islnk() and (original := self._regular_file(entry.linkname)):
            with _beside(target) as fresh:
                os.link(original, fresh)
        else:
            self.left_out += 1

    def _count(self, size: int) -> None:
        self._bytes += size
        self._entries += 1
        if self._bytes > self._max_bytes:
            raise TooLargeError(f"the sandbox's archive unpacks to more than max_bytes, which is {self._max_bytes}")
        if self._entries > _MAX_ENTRIES:
            raise TooLargeError(f"the sandbox's archive has more than {_MAX_ENTRIES} entries")

    def _directory(self, parts: list[str]) -> Path:
        path = self._root
        for part in parts:
            if _make_directory(path := path / part):
                self._count(0)
        return path

    def _regular_file(self, name: str) -> Path | None:
        parts = _parts(name)
        path = self._directory(parts[:-1]) / parts[-1]
        return path if not path.is_symlink() and path.is_file() else None


def _make_directory(path: Path) -> bool:
    """Say whether it is new. A link to a directory will not do."""
    try:
        path.mkdir()
    except FileExistsError:
        if not stat.S_ISDIR(path.lstat().st_mode):
            raise ValueError(f"{path.name!r} is in the way of a directory") from None
        return False
    return True


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or not all(map(_is_name, parts)):
        raise ValueError(f"the name {name[:200]!r} leads outside the target")
    if len(parts) > _MAX_DEPTH:
        raise ValueError(f"the name {name[:200]!r} is more than {_MAX_DEPTH} directories deep")
    return parts


def _is_name(part: str) -> bool:
    return part != ".." and Path(part).name == part  # Windows has more separators than "/".


def _stays_inside(link: str, depth: int) -> bool:
    """Allow ".." only at the start of a link's target, where it passes through real directories and not other links."""
    parts = [part for part in link.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return bool(link) and not link.startswith("/") and climbs <= depth and all(map(_is_name, parts[climbs:]))
