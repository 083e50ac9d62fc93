"""Reads a Dockerfile and packs its build context, as `paddock template build` does."""

import posixpath
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from . import _archive
from ._call import LocalPath
from ._errors import InvalidError, TooLargeError

_MAX_DOCKERFILE_BYTES = 1 << 20

# It also matches a line in a heredoc, or a COPY --from, which only costs a needless upload.
_READS_CONTEXT = re.compile(r"^\s*(copy|add)\b", re.IGNORECASE | re.MULTILINE)

# Holds the target of a link that climbs out of the context, which a stored layer may not have.
# See internal/image/build.
_PAX_LINK = "PADDOCK.v1.link"


@dataclass(frozen=True)
class Recipe:
    """A Dockerfile's text, its context if it reads one, and the files that may say what to leave out of that."""

    text: str
    context: Path | None
    ignore_files: list[Path]

    @classmethod
    def read(cls, dockerfile: LocalPath | None, text: str | None, context: LocalPath | None) -> "Recipe":
        directory, ignore_files = None if context is None else Path(context), []
        if dockerfile is not None:
            file = Path(dockerfile, "Dockerfile") if Path(dockerfile).is_dir() else Path(dockerfile)
            if file.stat().st_size > _MAX_DOCKERFILE_BYTES:
                raise TooLargeError(f"{file} is larger than 1 MiB, which is too much for a Dockerfile")
            text, directory, ignore_files = _read_text(file), directory or file.parent, [Path(f"{file}.dockerignore")]
        if directory is None or not _READS_CONTEXT.search(text or ""):
            return cls(text or "", None, [])
        return cls(text or "", directory, [*ignore_files, directory / ".dockerignore"])

    def pack(self, into: IO[bytes]) -> None:
        """Write the context as a tar. The same files always give the same bytes."""
        assert self.context is not None
        ignore = Ignore(next((_read_text(file) for file in self.ignore_files if file.exists()), ""))
        with tarfile.open(fileobj=into, mode="w") as tar:
            _add_children(tar, ignore, self.context, "", [])


def _add_children(
    tar: tarfile.TarFile, ignore: "Ignore", directory: Path, prefix: str, held: list[tarfile.TarInfo]
) -> None:
    """`held` are the ignored directories above. They are written if anything in them is."""
    for file in sorted(directory.iterdir()):
        name = prefix + file.name
        if (entry := _archive.describe(file, name)) is None:
            continue
        if ignore.matches(name):
            if entry.isdir() and ignore.may_return(name):
                held.append(entry)
                _add_children(tar, ignore, file, name + "/", held)
                del held[-1:]
            continue
        while held:
            tar.addfile(held.pop(0))
        if entry.issym() and posixpath.normpath(posixpath.join(prefix, entry.linkname)).split("/")[0] == "..":
            entry.pax_headers = {_PAX_LINK: entry.linkname}
            entry.linkname = posixpath.normpath(f"/{prefix}{entry.linkname}")
        _archive.add(tar, entry, file)
        if entry.isdir():
            _add_children(tar, ignore, file, name + "/", held)


class Ignore:
    """The patterns of a .dockerignore. The last that matches a name, or a directory above it, decides."""

    _TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^]\\])+]|\\.|.", re.DOTALL)

    def __init__(self, text: str) -> None:
        self._rules: list[tuple[bool, re.Pattern[str]]] = []
        # What each exception starts with, up to its first wildcard.
        self._returns: list[str] = []
        for line in text.split("\n"):
            if line.startswith("#") or not (line := line.strip()):
                continue
            exception = line.startswith("!")
            pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
            try:
                self._rules.append((not exception, re.compile(self._translate(pattern) + "(/.*)?", re.DOTALL)))
            except re.error as error:
                raise InvalidError(f".dockerignore: the pattern {line!r} is malformed: {error.msg}") from None
            if exception:
                self._returns.append(re.split(r"[*?[\\]", pattern)[0])

    def matches(self, name: str) -> bool:
        return next((ignored for ignored, pattern in reversed(self._rules) if pattern.fullmatch(name)), False)

    def may_return(self, directory: str) -> bool:
        """Say whether an exception could match something in an ignored directory, which is otherwise not read."""
        return any(start.startswith(directory + "/") or (directory + "/").startswith(start) for start in self._returns)

    @classmethod
    def _translate(cls, pattern: str) -> str:
        tokens, out = cls._TOKEN.findall(pattern), []
        for index, token in enumerate(tokens):
            if token.startswith("**"):
                suffix = index == 0 and token == "**" and not set(pattern[2:]) & set("*?[\\")
                out.append(".*" if suffix or index == len(tokens) - 1 else "(.*/)?")
            elif token in ("[", "\\"):
                raise re.error(f"{token} is not followed by its end")
            elif token.startswith("["):
                out.append(token)
            else:
                out.append({"*": "[^/]*", "?": "[^/]"}.get(token, re.escape(token[-1])))
        return "".join(out)


def _read_text(file: Path) -> str:
    data = file.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # Patterns that silently matched nothing would upload what was meant to be kept out.
        raise InvalidError(f"{file} is not text in UTF-8")
    return text
