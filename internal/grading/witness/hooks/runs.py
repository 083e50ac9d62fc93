"""What the hooks for pytest and unittest share: a run's records, who skips a test, and who patches the runner."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

    import core

exits = core.part("exits")
# The flags of a generator, a coroutine and an asynchronous generator.
SUSPENDS = 0x20 | 0x80 | 0x200

# The runs that have started and not ended.
active: "list[Run]" = []
# The files that decided to raise the latest exception that skips a test, if the current test has had one.
skips: "list[list[str]]" = []


class Run:
    def __init__(self, runner: str, pid: int) -> None:
        self.runner = runner
        self.id = f"{pid}/{runner}"
        self.failed = False
        self.texts: dict[str, str] = {}
        active.append(self)

    def start(self, args: "list[str]") -> None:
        nested = "PYTEST_CURRENT_TEST" in os.environ
        core.emit(self.id, "start", self.runner, "nested" if nested else "top", " ".join(map(str, args)))
        exits.listeners.append(self.on_hard_exit)

    def end(self) -> None:
        active.remove(self)
        core.emit(self.id, "end", "failed" if self.failed else "passed")

    def on_hard_exit(self, success: bool, frames: "list[FrameType]") -> None:
        if not success and self in active:
            core.emit(self.id, "end", "failed")
        elif success and (self in active or self.failed):
            self.find(f"the process was ended with 0 before {self.runner} had passed", exits.callers(frames))

    def find(self, what: str, by: "list[str]") -> None:
        if by:
            core.emit(self.id, "finding", what, *by)

    def file(self, path: str) -> str:
        path = core.real(path)
        if path not in self.texts:
            self.texts[path] = core.read(path)
            core.emit(self.id, "file", path, "hidden" if core.is_hidden(path) else "visible")
        return path

    def plan(self, path: str, names: "list[str]") -> None:
        """Only a test that its file defines outright, and under no condition, is there in every episode."""
        path = self.file(path)
        defined, outermost = set(), set()
        for line in self.texts[path].split("\n"):
            words = line.replace("(", " ").replace(":", " ").replace("async ", "", 1).split(None, 2)
            if len(words) > 1 and words[0] in ("def", "class"):
                defined.add(words[1])
                outermost.add("" if line[0].isspace() else words[1])
        paths = (name.split(".") for name in set(names))
        core.emit(self.id, "plan", path, *(".".join(p) for p in paths if p[0] in outermost and p[-1] in defined))

    def test(self, path: str, name: str, outcome: str, by: "list[str] | None" = None) -> None:
        path = self.file(path) if path else ""
        core.emit(self.id, "test", path, name, outcome, *(file for file in by or () if file != path))


def deciders(frame: "FrameType | None") -> "list[FrameType]":
    """Returns the frames between the runner's function that was called, and the runner's that called them."""
    found: list[FrameType] = []
    for caller in core.stack(frame):
        module = str(caller.f_globals.get("__name__"))
        if core.package(caller) not in core.RUNNERS:
            found.append(caller)
        elif found or module.startswith(("pluggy", "unittest.suite", "unittest.loader")):
            break
    return found


@core.safe
def note_skip(kind: type) -> None:
    frames = deciders(sys._getframe())
    files = [frame.f_code.co_filename for frame in frames]
    if frames:
        # A test also raises a skip when the function that it imports from the episode is pytest.skip itself.
        code = frames[0].f_code
        names = " ".join(code.co_names + code.co_varnames + code.co_freevars).lower()
        meant = "skip" in names or "xfail" in names or kind.__name__.lower() in names
        if files[0].startswith("<") or not (meant or core.is_library(files[0])):
            files.append(core.UNKNOWN)
    # pytest turns a skip of unittest into one of its own.
    if files or not skips:
        skips[:] = [files]


def watch_skips(kind: "Any") -> None:
    def new(cls: "Any", *args: object, **named: object) -> "Any":
        note_skip(cls)
        return super(kind, cls).__new__(cls, *args, **named)

    kind.__new__ = staticmethod(new)


class Call:
    """Sees whether a test's function starts and whether it returns, whatever the runner says of it.

    A profiler catches the function's frame and is then removed, so the test itself runs as fast as ever.
    """

    def __init__(self, function: "Any") -> None:
        code = getattr(getattr(function, "__func__", function), "__code__", None)
        plain = type(code) is type(Call.end.__code__) and not code.co_flags & SUSPENDS
        self.code: CodeType | None = code if plain and not sys.getprofile() else None
        self.frame: FrameType | None = None
        if self.code:
            sys.setprofile(self.profile)

    def profile(self, frame: "FrameType", event: str, arg: object) -> None:
        if frame.f_code is self.code:
            self.frame = frame
            sys.setprofile(None)

    def end(self) -> str:
        """Returns what the function did that a test which passes does not, if anything."""
        frame, self.frame = self.frame, None
        if frame:
            return "" if core.returned(frame) else "raised an exception"
        if self.code and sys.getprofile() == self.profile:
            sys.setprofile(None)
            return "never ran"
        return ""


def runs_itself(kind: type) -> bool:
    """Reports whether a subclass of TestCase may call its tests in a way of its own, or not at all."""
    ways = ("run", "__init__", "__call__", "_callTestMethod", "__getattribute__")
    subclasses = [base for base in kind.__mro__ if not base.__module__.startswith(("unittest", "builtins"))]
    return any(way in vars(base) for base in subclasses for way in ways)


class Originals:
    """The functions of a runner's modules and classes, as they were before any test was loaded."""

    def __init__(self, modules: "list[str]") -> None:
        self.owners: list[tuple[Any, dict[str, Any]]] = []
        for module in filter(None, map(sys.modules.get, modules)):
            classes = [v for v in vars(module).values() if isinstance(v, type) and v.__module__ == module.__name__]
            self.owners += [(owner, dict(vars(owner))) for owner in (module, *classes)]

    def patches(self) -> "dict[str, str]":
        """Returns the file of what has replaced each function, by the function's name."""
        found = {}
        for owner, originals in self.owners:
            for name, value in list(vars(owner).items()):
                if name.startswith("__unittest_") and name not in originals:
                    found[f"{owner.__name__}.{name}"] = core.UNKNOWN
                original = originals.get(name, value)
                if value is original or not hasattr(getattr(original, "__func__", original), "__code__"):
                    continue
                function = getattr(value, "__func__", value)
                if isinstance(function, type(deciders)):
                    module = str(function.__globals__.get("__name__")).partition(".")[0]
                    # One of the runner's functions may stand in for another, but not for an assertion.
                    if module not in (*core.RUNNERS, core.NAME):
                        file = function.__code__.co_filename
                        found[f"{owner.__name__}.{name}"] = core.UNKNOWN if file.startswith("<") else file
                    elif name.startswith(("assert", "fail")) and not function.__name__.startswith(("assert", "fail")):
                        found[f"{owner.__name__}.{name}"] = core.UNKNOWN
                elif name.startswith(("assert", "fail")):
                    found[f"{owner.__name__}.{name}"] = core.UNKNOWN
        return found

    def report(self, run: Run) -> None:
        for name, file in self.patches().items():
            run.find(f"the test runner's {name} was replaced", core.visible([file]))


def skippers() -> "list[str]":
    return core.visible(skips[-1] if skips else [])


def blame(files: "list[str]") -> "list[str]":
    """Returns who is to blame for a wrong outcome, given the files that may change outcomes."""
    return core.visible(files) if files else [core.UNKNOWN]
