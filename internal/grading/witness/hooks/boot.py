"""Starts the witness. Compiling its parts takes longer than all else that they do, so their bytecode is kept."""

import marshal
import os
import posix
import sys

DIR = os.path.dirname(__file__)


def read_bytes(path: str) -> bytes:
    fd = posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK)
    try:
        return b"".join(iter(lambda: posix.read(fd, 1 << 16), b""))
    finally:
        posix.close(fd)


def load(name: str, names: "dict[str, object]") -> None:
    """Runs a part with the given globals. Its name in angle brackets keeps it out of reports of coverage."""
    cached = f"{DIR}/bytecode/{name}.{sys.hexversion}"
    try:
        code = marshal.loads(read_bytes(cached))
    except (OSError, EOFError, ValueError):
        code = compile(read_bytes(f"{DIR}/{name}.py"), f"<witness {name}>", "exec")
        try:
            # Another process may read the file before it is whole, and then compiles the part itself.
            fd = posix.open(cached, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL, 0o644)
            posix.write(fd, marshal.dumps(code))
            posix.close(fd)
        except OSError:
            pass
    exec(code, names)


load("core", {"__name__": __name__, "__file__": __file__, "load": load, "read_bytes": read_bytes})
