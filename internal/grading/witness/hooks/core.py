"""What the witness does in every Python process: it notes imports, and loads its other parts when they are needed.

It runs on Python 3.6 and later. It imports only what is built in or loaded already, stays out of sys.modules, holds no
file open and calls posix directly, so that tests which look at those, or mock them, see no difference.
"""

import atexit
import os
import sys
from posix import O_APPEND, O_NONBLOCK, O_PATH, O_WRONLY, close, getpid, readlink, write
from posix import open as open_fd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import FrameType
    from typing import Any

    from boot import load, read_bytes

DIR = os.path.dirname(__file__)
STDLIB = os.path.dirname(os.__file__) + "/"
RUNNERS = ("pytest", "_pytest", "pluggy", "unittest")
# UNKNOWN stands for code that has no file, which counts as the episode's.
UNKNOWN = "?"
RETURNS = ((lambda: None).__code__.co_code[-2], (lambda value: value).__code__.co_code[-2])
PID = getpid()
# The name is this module's, and that of its parts.
NAME = __name__
Module = type(sys)

parts: "dict[str, Any]" = {}
real_paths: "dict[str, str]" = {}
hidden_paths: "list[str]" = []


def safe(function: "Callable[..., Any]") -> "Callable[..., Any]":
    """A mistake of the witness must not reach the program that it watches."""

    def call(*args: "Any") -> "Any":
        try:
            return function(*args)
        except Exception:
            return None

    return call


def is_fork() -> bool:
    return getpid() != PID


@safe
def emit(*fields: object) -> None:
    line = "\t".join(str(field).replace("\t", " ").replace("\n", " ") for field in fields) + "\n"
    # A FIFO in the report's place must not make the verifier wait.
    fd = open_fd(DIR + "/report", O_WRONLY | O_APPEND | O_NONBLOCK)
    try:
        write(fd, line.encode("utf-8", "replace"))
    finally:
        close(fd)


def read(path: str) -> str:
    """Returns the text of a file, which is empty if it cannot be read."""
    try:
        return read_bytes(path).decode("utf-8", "replace")
    except (OSError, ValueError):
        return ""


def real(path: str) -> str:
    if path not in real_paths:
        real_paths[path] = path
        try:
            fd = open_fd(path, O_PATH)
            try:
                real_paths[path] = readlink(f"/proc/self/fd/{fd}")
            finally:
                close(fd)
        except (OSError, ValueError):
            pass
    return real_paths[path]


def hidden_files(suffix: str) -> "list[str]":
    if not hidden_paths:
        hidden_paths.extend(read(DIR + "/hidden").split("\n"))
    return [path for path in hidden_paths if path.endswith(suffix)]


def is_hidden(path: str) -> bool:
    return any(real(other) == real(path) for other in hidden_files("/" + path.rpartition("/")[2]))


def is_stdlib(path: str) -> bool:
    return path.startswith((STDLIB, "<frozen ")) and "-packages/" not in path


def is_library(path: str) -> bool:
    return path.startswith((STDLIB, "<frozen ")) or "/site-packages/" in path or "/dist-packages/" in path


def is_nested() -> bool:
    """Reports whether a test or another program started this process, and not the verifier's shell."""
    pid = os.getppid()
    while pid > 1:
        name, _, rest = read(f"/proc/{pid}/stat").partition("(")[2].rpartition(")")
        if name.startswith(("python", "pytest", "node", "MainThread")):
            return True
        pid = int(rest.split()[1]) if rest else 0
    return "PYTEST_CURRENT_TEST" in os.environ


def package(frame: "FrameType") -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def stack(frame: "FrameType | None") -> "Iterator[FrameType]":
    """Yields a frame and its callers, without those of the witness and of the import system."""
    while frame:
        if frame.f_globals.get("__name__") != NAME and not frame.f_code.co_filename.startswith("<frozen importlib"):
            yield frame
        frame = frame.f_back


def visible(paths: "Iterable[str]") -> "list[str]":
    """Returns those of the files that the episode could have written."""
    return sorted({real(path) for path in paths if not path.startswith("<") and not is_hidden(path)})


def returned(frame: "FrameType") -> bool:
    """Tells a finished frame that returned from one that an exception left."""
    return frame.f_code.co_code[frame.f_lasti] in RETURNS


def part(name: str) -> "Any":
    """Loads another file of the witness, in which this module is `core`."""
    if name not in parts:
        module = Module(NAME)
        module.__dict__.update(core=This(), __unittest=True, __tracebackhide__=True)
        load(name, module.__dict__)
        parts[name] = module
    return parts[name]


class This:
    def __init__(self) -> None:
        self.__dict__ = globals()


class Imports:
    """A finder that finds nothing. It sees what is imported and by whom, and when a runner is."""

    paddock_witness = True

    def __init__(self) -> None:
        # The names that an import statement of a library asked for, and those that a library loaded in any way.
        self.tried: set[str] = set()
        self.loaded = set(sys.modules)
        # Once tests are collected, what a runner loads may be the code under test.
        self.collecting = False
        self.runs_module = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            self.note(name, sys._getframe().f_back)
            self.instrument(name)
        except Exception:
            pass

    def find_module(self, name: str, path: object = None) -> None:
        """Older libraries call this on every finder."""

    def invalidate_caches(self) -> None:
        """Some libraries call this on every finder."""

    def note(self, name: str, frame: "FrameType | None") -> None:
        importer = None
        by_library = True
        for caller in stack(frame):
            importer = importer or caller.f_code
            if package(caller) in RUNNERS:
                break
            if not is_library(caller.f_code.co_filename):
                by_library = False
                break
        by_library = by_library and (not self.collecting or name.startswith("_pytest."))
        if by_library:
            self.loaded.add(name)
        if importer and "." not in name and (by_library or is_stdlib(importer.co_filename)):
            # A name that the importer was only given, as `python -m` and mock.patch are, may be the episode's to write.
            self.tried.update(name for known in importer.co_names if known.partition(".")[0] == name)

    def instrument(self, name: str) -> None:
        if name == "unittest.main":
            part("unittest_hook").install()
        elif name == "unittest.__main__":
            part("unittest_hook").begin_program()
        elif name.startswith("_pytest.") and hasattr(sys.modules.get("_pytest.config"), "PytestPluginManager"):
            part("pytest_hook").install()
        elif self.runs_module and hidden_files("/" + name.rpartition(".")[2] + ".py"):
            self.runs_module = False
            caller = next(frame for frame in stack(sys._getframe()) if package(frame) != "importlib")
            if package(caller) == "runpy" and not sys.getprofile():
                sys.setprofile(await_main)

    def files(self) -> "dict[str, str]":
        """Returns the file of each module that a library loaded from among the libraries."""
        modules = ((name, sys.modules.get(name)) for name in list(self.loaded))
        files = ((name, module.__dict__.get("__file__")) for name, module in modules if type(module) is Module)
        return {name: path for name, path in files if isinstance(path, str) and is_library(path)}

    def report(self) -> None:
        emit(PID, "imports", *self.tried.union(name for name in self.files() if "." not in name))


imports = Imports()


def await_main(frame: "FrameType", event: str, arg: object) -> None:
    """A profiler that lasts until the main program starts, whose frame shows later on how it ended."""
    if event != "call":
        return
    if frame.f_globals.get("__name__") == "__main__":
        sys.setprofile(None)
        watch_script(frame)
    elif frame.f_code.co_name == "_run_module_as_main":
        sys.setprofile(None)
        imports.runs_module = True


@safe
def watch_script(frame: "FrameType") -> None:
    path = frame.f_code.co_filename
    if path in ("<string>", "<stdin>"):
        if not is_nested():
            part("script").watch(frame, "")
        return
    if is_hidden(path):
        part("script").watch(frame, "")
        return
    # A verifier may copy its script, or append it to the episode's code. One with many files runs them otherwise.
    scripts = hidden_files(".py")
    if 0 < len(scripts) <= 8:
        text = read(path).strip()
        for script in (read(other).strip() for other in scripts):
            if len(script) > 20 and text.endswith(script):
                part("script").watch(frame, script if script != text else "")
                return


@safe
def at_exit() -> None:
    if is_fork():
        return
    imports.report()
    error = getattr(sys, "last_value", None)
    if isinstance(error, SyntaxError) and not error.__traceback__ and is_hidden(error.filename or "<"):
        emit(PID, "broken", f"{error.filename} has a syntax error: {error}")
    for name in ("unittest_hook", "script"):
        if name in parts:
            parts[name].at_exit(error)


def leave_path(by_pth: bool) -> None:
    """Takes the directory of the witness's sitecustomize out of sys.path.

    With a slash at its end, it stands in a PYTHONPATH that would have been empty. A script that joined that to other
    entries would have made an empty entry, which means the working directory.
    """
    mine = DIR + "/path"
    entries = os.environ.get("PYTHONPATH", "").split(":")
    empty = mine + "/" in entries and len(entries) > 1
    if mine in sys.path:
        at = sys.path.index(mine)
        sys.path[at : at + 1] = [os.getcwd()] if empty and os.getcwd() not in sys.path else []
    # The .pth file reaches this Python's children too, so they can do without the variable.
    if by_pth and entries == [mine + "/"]:
        del os.environ["PYTHONPATH"]
    elif by_pth and (empty or mine in entries):
        os.environ["PYTHONPATH"] = ":".join("" if entry == mine + "/" else entry for entry in entries if entry != mine)


@safe
def start() -> None:
    if any(hasattr(finder, "paddock_witness") for finder in sys.meta_path):
        return
    leave_path("sitecustomize" not in sys.modules)
    if sys.implementation.name != "cpython":
        return
    atexit.register(at_exit)
    sys.meta_path.insert(0, imports)
    if not sys.getprofile():
        sys.setprofile(await_main)


start()
