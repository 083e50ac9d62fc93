"""Watches a plain script of the verifier, which must reach its end or exit by its own code."""

import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from dis import Instruction
    from types import CodeType, FrameType
    from typing import Any

    import core

exits = core.part("exits")
RUN = f"{core.PID}/script"


def instructions(code: "CodeType") -> "list[Instruction]":
    # The episode's directory comes first in sys.path, and may have a module of this name.
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if core.is_stdlib(entry + "/")]
    try:
        import dis
    finally:
        sys.path[:] = path
    return list(dis.get_instructions(code))


def has_more_to_check(code: "CodeType", position: int) -> bool:
    """Reports whether code does more after a position than print and exit."""
    calls = -1 if "exit" in code.co_names else 0
    for step in instructions(code):
        if step.offset <= position:
            continue
        if step.opname.startswith(("RAISE", "COMPARE", "POP_JUMP", "IMPORT_NAME", "JUMP_BACKWARD", "JUMP_ABSOLUTE")):
            return True
        if step.opname.startswith("RETURN"):
            break
        calls += step.opname.startswith("CALL") - (step.argval == "print")
    return calls > 0


def functions(code: "CodeType") -> "Iterator[CodeType]":
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield constant
            yield from functions(constant)


def words(code: "CodeType") -> "set[str]":
    return {word for part in (code, *functions(code)) for word in part.co_names + part.co_varnames}


class Script:
    def __init__(self, frame: "FrameType", appended: str) -> None:
        self.frame = frame
        self.code = frame.f_code
        self.inline = self.code.co_filename.startswith("<")
        self.path = self.code.co_filename if self.inline else core.real(self.code.co_filename)
        # The hidden part of a script that starts with the episode's code.
        self.appended = appended
        self.ended = False
        # What the last call of sys.exit would mean, and the place of the script in which it was made.
        self.exit: tuple[bool, list[str]] | None = None
        self.exit_frame: tuple[FrameType, int] | None = None

    def owns(self, frame: "FrameType") -> bool:
        if self.inline and frame.f_code.co_filename == self.path:
            return any(frame.f_code is code for code in (self.code, *functions(self.code)))
        return frame.f_code.co_filename == self.code.co_filename or core.is_hidden(frame.f_code.co_filename)

    def exits_in_appended_code(self) -> bool:
        """Reports whether the script is the episode's code and then a hidden file, which itself never exits."""
        if self.path == "<stdin>":
            for text in map(core.read, core.hidden_files(".py")[:8]):
                code = core.safe(compile)(text, "", "exec")
                if code and "assert" in text and words(code) <= words(self.code):
                    self.appended = text
        return bool(self.appended) and not any(word in self.appended for word in ("exit", "Exit", "quit", "main("))

    def blame(self, frames: "list[FrameType]") -> "list[str]":
        """Returns the files other than the script's that decide an exit from a stack."""
        others = [frame for frame in frames if not self.owns(frame) and core.package(frame) != "runpy"]
        if not others and frames:
            return [core.UNKNOWN] if self.exits_in_appended_code() else []
        if frames and self.owns(frames[0]):
            return []
        files = [frame.f_code.co_filename for frame in others]
        alone = not any(self.owns(frame) for frame in frames)
        if not all(map(core.is_library, files)) or alone:
            return [*core.visible(files), core.UNKNOWN]
        return core.visible(frame.f_code.co_filename for frame in others if core.package(frame) not in core.RUNNERS)

    def unfinished(self, frames: "list[FrameType]") -> bool:
        own = [frame for frame in frames if self.owns(frame)]
        return not own or any(has_more_to_check(frame.f_code, frame.f_lasti) for frame in own)

    def on_sys_exit(self, code: object = None) -> None:
        frames = [frame for frame in core.stack(sys._getframe()) if core.package(frame) != "_sitebuiltins"]
        own = [frame for frame in frames if self.owns(frame)]
        if self.frame not in own and not hasattr(sys, "last_value"):
            return  # It ends only a thread.
        by = self.blame(frames)
        self.exit = (code in (None, 0), by if by and self.unfinished(frames) else [])
        self.exit_frame = (own[0], own[0].f_lasti) if by and own else None

    def on_hard_exit(self, success: bool, frames: "list[FrameType]") -> None:
        if core.returned(self.frame) or (self.exit and self.exit[0] and self.frame not in frames and not self.exit[1]):
            self.end("passed")
        else:
            by = self.blame(frames)
            self.end_by_exit(success, by if by and self.unfinished(frames) else [])

    def may_raise_exit(self) -> bool:
        """Reports whether the script's own `raise SystemExit` can have ended it."""
        last = [step for step in instructions(self.code) if step.offset <= self.frame.f_lasti][-1].opname
        if "SystemExit" in self.code.co_names and not last.startswith(("CALL", "PRECALL", "IMPORT")):
            return True
        if not last.startswith("IMPORT") and any("SystemExit" in code.co_names for code in functions(self.code)):
            return True
        others = [path for path in core.hidden_files(".py") if core.real(path) != self.path]
        return not self.inline and any("raise SystemExit" in core.read(path) for path in others)

    def on_exit(self, error: "BaseException | None") -> None:
        went_on = self.exit_frame and self.exit_frame[0].f_lasti != self.exit_frame[1]
        # A program can also run the exit handlers itself, and go on.
        if core.returned(self.frame) or self.frame in core.stack(sys._getframe()):
            self.end("passed")
        elif error and self.exit and self.exit[0] and not self.exit_frame and self.exit[1]:
            self.end_by_exit(*self.exit)  # sys.excepthook has exited.
        elif error:
            self.end("failed", type(error).__name__)
        elif self.exit and not (went_on and self.may_raise_exit()):
            self.end_by_exit(*self.exit)
        else:
            self.end_by_raise()

    def end_by_exit(self, success: bool, by: "list[str]") -> None:
        if success and by:
            self.find("finding", by)
        if success:
            self.end("passed")
        else:
            self.end("failed")

    def end_by_raise(self) -> None:
        """A SystemExit that no function raised leaves neither its code nor its stack behind."""
        own = self.may_raise_exit() and not self.exits_in_appended_code()
        checks = any(step.opname.startswith("RAISE") for code in functions(self.code) for step in instructions(code))
        if not own and (checks or has_more_to_check(self.code, self.frame.f_lasti)):
            self.find("doubt", [core.UNKNOWN])
        self.end("passed")

    def find(self, kind: str, by: "list[str]") -> None:
        core.emit(RUN, kind, f"the script {self.path} was ended before its checks were done", *by)

    def end(self, status: str, cause: str = "") -> None:
        if self.ended:
            return
        self.ended = True
        if status == "passed" or (cause and not self.inline):
            core.emit(RUN, "test", self.path, cause, status)
        core.emit(RUN, "end", status)


scripts: "list[Script]" = []


def watch(frame: "FrameType", appended: str) -> None:
    script = Script(frame, appended)
    scripts.append(script)
    core.emit(RUN, "start", "script", "nested" if core.is_nested() else "top", script.path)
    exits.listeners.append(script.on_hard_exit)
    targets: list[tuple[Any, str]] = [(sys, "exit"), (builtins, "exit"), (builtins, "quit")]
    for module, name in targets:
        if hasattr(module, name):
            setattr(module, name, exits.Spy(getattr(module, name), script.on_sys_exit))


def at_exit(error: "BaseException | None") -> None:
    for script in scripts:
        script.on_exit(error)
        script.exit_frame = None
