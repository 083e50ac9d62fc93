"""A plugin that records what pytest collects, runs and reports. It works with pytest 4 and later."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

    import core

runs = core.part("runs")
MODULES = ["runner", "python", "reports", "main", "nodes", "outcomes", "skipping", "unittest", "python_api", "raises"]
SKIP_MARKS = ("skip", "skipif", "xfail")
TEST_HOOKS = ["runtest_protocol", "runtest_call", "pyfunc_call", "runtest_makereport", "runtest_logreport"]
STATUS_HOOKS = ["sessionfinish", "cmdline_main", "runtestloop", "runtest_logreport"]
USAGE_ERROR = 4
NO_TESTS = 5

# Each mark that skips, and the files that made it, by the mark's id.
marks: "dict[int, tuple[object, list[str]]]" = {}
installed: "set[str]" = set()


def wrapper(**options: bool) -> "Callable[[Any], Any]":
    def mark(function: "Any") -> "Any":
        function.pytest_impl = dict(hookwrapper=True, **options)
        return function

    return mark


def error_of(outcome: "Any") -> "BaseException | None":
    return outcome.excinfo[1] if outcome.excinfo else None


def path_of(node: "Any") -> str:
    return str(getattr(node, "path", None) or node.fspath)


def name_of(item: "Any") -> str:
    """Parameters are left out, since they may be random or come from the episode's files."""
    return ".".join(item.nodeid.partition("[")[0].split("::")[1:]) or str(item.name)


class Plugin:
    def __init__(self, manager: "Any") -> None:
        self.manager = manager
        self.run: Any = None
        self.originals: Any = None
        self.is_worker = False
        self.items: dict[str, Any] = {}
        # What the function of each test did, from its call until its report.
        self.calls: dict[str, str] = {}
        self.reports = 0
        self.failures = 0

    @wrapper(trylast=True)
    def pytest_cmdline_parse(self, args: "list[str]") -> "Generator[None, Any, None]":
        self.begin(args)
        self.parsed((yield))

    @wrapper(tryfirst=True)
    def pytest_cmdline_main(self, config: "Any") -> "Generator[None, Any, None]":
        self.begin([])
        self.finish(config, (yield))

    @wrapper(tryfirst=True)
    def pytest_collection(self, session: "Any") -> "Generator[None, Any, None]":
        core.imports.collecting = True
        yield
        self.plan(session)

    @wrapper(trylast=True)
    def pytest_make_collect_report(self, collector: "Any") -> "Generator[None, Any, None]":
        runs.skips.clear()
        self.collected(collector, (yield))

    @wrapper(trylast=True)
    def pytest_runtest_call(self, item: "Any") -> "Generator[None, Any, None]":
        call = self.watch(item)
        yield
        if call:
            self.calls[item.nodeid] = core.safe(call.end)()

    def pytest_runtest_logstart(self) -> None:
        runs.skips.clear()

    def pytest_runtest_logreport(self, report: "Any") -> None:
        self.record(report)

    def pytest_keyboard_interrupt(self, excinfo: "Any") -> None:
        self.interrupted(excinfo.value)

    @core.safe
    def begin(self, args: "list[str]") -> None:
        if self.run:
            return
        # A worker of xdist adds to its parent's run.
        self.is_worker = "PYTEST_XDIST_WORKER" in os.environ and "PYTEST_CURRENT_TEST" not in os.environ
        self.run = runs.Run("pytest", os.getppid() if self.is_worker else core.PID)
        if not self.is_worker:
            self.run.start(args)
        self.originals = runs.Originals(
            ["pytest", "pluggy._callers", "pluggy._hooks", *("_pytest." + name for name in MODULES)]
        )
        watch_skips()

    @core.safe
    def parsed(self, outcome: "Any") -> None:
        error = error_of(outcome)
        if not error:
            return
        if type(error).__name__ == "UsageError" and "unrecognized arguments" in str(error):
            self.broken("pytest refuses its arguments: " + str(error).partition("error: ")[2].partition("\n")[0])
        self.report_tools()
        if isinstance(error, SystemExit) and error.code in (None, 0):
            self.interrupted(error)
        else:
            self.run.failed = True
        self.run.end()

    @core.safe
    def finish(self, config: "Any", outcome: "Any") -> None:
        error = error_of(outcome)
        if isinstance(error, SystemExit) and error.code in (None, 0):
            self.interrupted(error)
            status = 0
        elif error:
            status = USAGE_ERROR if type(error).__name__ == "UsageError" else 1
        else:
            status = outcome.get_result()
        self.originals.report(self.run)
        if "unittest_hook" in core.parts:
            core.parts["unittest_hook"].recorder.originals.report(self.run)
        if self.is_worker:
            return
        self.run.failed = bool(status or self.failures)
        if self.failures and not status:
            self.run.find("pytest's exit code was 0 though tests failed", runs.blame(self.meddlers(STATUS_HOOKS)))
        self.run.end()
        self.report_tools()
        self.report_configuration(config)
        if status in (USAGE_ERROR, NO_TESTS) and not self.reports:
            self.found_nothing(config)

    def found_nothing(self, config: "Any") -> None:
        """Tests that are missing from the working directory, or from a project, may be the episode's to write."""
        paths = [os.path.abspath(str(arg).partition("::")[0]) for arg in config.args]
        here = os.getcwd().rstrip("/") + "/"
        hidden = {os.path.dirname(path) for path in core.hidden_files(".py")}
        near = [path for path in paths if os.path.dirname(path) in ("/", *hidden) or path in hidden]
        if all(core.is_hidden(path) or (path in near and not (path + "/").startswith(here)) for path in paths):
            self.broken("pytest finds no tests in " + " ".join(paths))

    def broken(self, why: str) -> None:
        if core.hidden_files(".py"):
            core.emit(self.run.id, "broken", why)

    def report_tools(self) -> None:
        core.imports.loaded.update(name for name in sys.modules if name.partition(".")[0] in core.RUNNERS)
        core.emit(self.run.id, "tools", *core.imports.files().values())

    def report_configuration(self, config: "Any") -> None:
        files = [str(getattr(plugin, "__file__", "")) for plugin in self.manager.get_plugins()]
        ini = config.inipath if hasattr(config, "inipath") else config.inifile
        conftests = [file for file in files if file.endswith("/conftest.py")]
        core.emit(self.run.id, "configuration", *map(core.real, conftests + [str(ini)] * bool(ini)))

    def meddlers(self, hooks: "list[str]") -> "list[str]":
        """Returns the files outside pytest that have one of the hooks, or replace a function of pytest's."""
        files = list(self.originals.patches().values())
        for hook in hooks:
            for implementation in getattr(self.manager.hook, "pytest_" + hook).get_hookimpls():
                function = implementation.function
                if str(getattr(function, "__module__", "")).partition(".")[0] not in (*core.RUNNERS, core.NAME):
                    files.append(function.__code__.co_filename if hasattr(function, "__code__") else core.UNKNOWN)
        return files

    @core.safe
    def collected(self, collector: "Any", outcome: "Any") -> None:
        report = outcome.get_result()
        is_module = any(kind.__name__ == "Module" for kind in type(collector).__mro__)
        path = path_of(collector)
        self.reports += not report.passed
        if not is_module or type(collector).__name__ in ("DoctestModule", "Package"):
            if report.skipped:
                self.run.test("", "", "skipped", runs.skippers())
            return
        if report.passed:
            self.run.test(path, "", "loaded")
        elif report.skipped:
            self.run.test(path, "", "skipped", runs.skippers())
        else:
            self.run.test(path, "", "failed")
            try:
                if core.is_hidden(path):
                    compile(core.read(path).lstrip("\ufeff"), path, "exec", dont_inherit=True)
            except SyntaxError as error:
                if "SyntaxError" in str(report.longrepr) or "IndentationError" in str(report.longrepr):
                    self.broken(f"{path} has a syntax error: {error}")

    @core.safe
    def plan(self, session: "Any") -> None:
        items = [item for item in session.items if type(item).__name__ != "DoctestItem" and hasattr(item, "function")]
        self.items = {item.nodeid: item for item in items}
        options = vars(session.config.option)
        if any(options.get(name) for name in ("collectonly", "setuponly", "setupplan")):
            return
        names: dict[str, list[str]] = {}
        for item in items:
            names.setdefault(path_of(item), []).append(name_of(item))
        for path, tests in names.items():
            self.run.plan(path, tests)

    @core.safe
    def watch(self, item: "Any") -> "Any":
        # The items of other plugins run their functions in ways of their own.
        module = type(item).__module__
        if module == "_pytest.python" or (module == "_pytest.unittest" and not runs.runs_itself(item.cls)):
            return runs.Call(item.obj)
        return None

    @core.safe
    def record(self, report: "Any") -> None:
        self.reports += 1
        self.failures += report.failed
        item = self.items.get(report.nodeid)
        if not item:
            if report.passed and report.when == "call":
                self.run.test("", "of another kind", "passed")
            return
        path, name = path_of(item), name_of(item)
        call = self.calls.pop(report.nodeid, "") if report.when == "call" else ""
        if report.failed:
            self.run.test(path, name, "failed")
        elif report.skipped and "got empty parameter set" in str(report.longrepr):
            self.run.test(path, name, "empty")
        elif report.skipped:
            self.run.test(path, name, "skipped", self.skippers(item))
        elif report.passed and report.when == "call":
            self.run.test(path, name, "passed")
            if call:
                self.run.find(f"the test {name} {call}, but was said to pass", runs.blame(self.meddlers(TEST_HOOKS)))

    def skippers(self, item: "Any") -> "list[str]":
        if runs.skips and runs.skips[-1]:
            return list(runs.skippers())
        found = [mark for mark in item.iter_markers() if mark.name in SKIP_MARKS]
        if found:
            return core.visible(file for mark in found for file in marks.get(id(mark), (mark, []))[1])
        return [] if runs.skips else core.visible(self.meddlers(["runtest_makereport"]))

    @core.safe
    def interrupted(self, error: BaseException) -> None:
        if getattr(error, "returncode", None) != 0 and not isinstance(error, SystemExit):
            return
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        files = [frame.f_code.co_filename for frame in runs.deciders(trace.tb_frame if trace else None)]
        self.run.find("pytest was ended with 0 before its tests were done", core.visible(files))


@core.safe
def note_mark(mark: "Any") -> None:
    if mark.name in SKIP_MARKS:
        frames = runs.deciders(sys._getframe())
        marks[id(mark)] = (mark, [frame.f_code.co_filename for frame in frames[:1]])


def watch_skips() -> None:
    if "skips" in installed:
        return
    installed.add("skips")
    outcomes = sys.modules["_pytest.outcomes"]
    runs.watch_skips(outcomes.Skipped)
    runs.watch_skips(outcomes.XFailed)
    kind = sys.modules["_pytest.mark.structures"].Mark
    original = kind.__init__

    def init(self: "Any", *args: object, **named: object) -> None:
        original(self, *args, **named)
        note_mark(self)

    kind.__init__ = init


@core.safe
def register(manager: "Any") -> None:
    # A run within a test is that test's own business.
    if not runs.active:
        manager.register(Plugin(manager), "paddock-witness")


def install() -> None:
    if "plugin" in installed:
        return
    installed.add("plugin")
    kind = sys.modules["_pytest.config"].PytestPluginManager
    original = kind.__init__

    def init(self: "Any", *args: object, **named: object) -> None:
        original(self, *args, **named)
        register(self)

    kind.__init__ = init
