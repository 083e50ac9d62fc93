"""Records what unittest loads, runs and reports, under any runner but pytest."""

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    import core

runs = core.part("runs")
MODULES = ["unittest.case", "unittest.result", "unittest.suite", "unittest.loader"]
LISTS = ("failures", "errors", "unexpectedSuccesses", "skipped", "expectedFailures")


def cases(suite: "Any") -> "Iterator[Any]":
    """Iterating over a suite could run code of its own, or use it up."""
    tests = getattr(suite, "_tests", None)
    for test in tests if isinstance(tests, list) else ():
        if hasattr(test, "_testMethodName"):
            yield test
        else:
            yield from cases(test)


def identify(case: "Any") -> "tuple[str, str]":
    """Returns a test's file and name. Both are empty for one that stands for a module, or is a doctest."""
    kind = type(case)
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not path or core.is_stdlib(path):
        return "", ""
    return path, f"{kind.__name__}.{case._testMethodName}"


def counts(result: "Any") -> "list[int]":
    return [len(getattr(result, name)) for name in LISTS]


class Recorder:
    def __init__(self) -> None:
        self.run: Any = None
        self.originals: Any = None
        # The result of the outermost suite, while that runs.
        self.result: Any = None
        # The threads that are within a test. What a test runs is its own business.
        self.busy: set[int] = set()
        # The tests of the run that have no outcome yet.
        self.waiting: set[tuple[str, str]] = set()

    def begin(self) -> None:
        if not runs.active:
            self.run = runs.Run("unittest", core.PID)
            self.run.start(sys.argv[1:])

    @core.safe
    def begin_suite(self, suite: "Any", result: "Any") -> bool:
        if self.result is not None or self.busy or core.is_fork():
            return False
        self.begin()
        if not self.run:
            return False
        self.result = result
        self.waiting = {identify(case) for case in cases(suite)} - {("", "")}
        names: dict[str, list[str]] = {}
        for path, name in self.waiting:
            names.setdefault(path, []).append(name)
        for path, tests in names.items():
            self.run.plan(path, tests)
        return True

    @core.safe
    def end_suite(self, result: "Any", error: "BaseException | None") -> None:
        run, self.run, self.result = self.run, None, None
        self.originals.report(run)
        if isinstance(error, SystemExit) and error.code in (None, 0):
            run.find("unittest was ended with 0 before its tests were done", self.raisers(error))
        run.failed = run.failed or bool(error) or any((core.safe(counts)(result) or [])[:3])
        if run.failed and not error and result.wasSuccessful():
            run.find("unittest succeeded though tests failed", runs.blame(self.meddlers(result)))
        run.end()
        files = [getattr(module, "__file__", "") for name, module in sys.modules.items() if name.startswith("unittest")]
        core.emit(run.id, "tools", *filter(core.is_stdlib, files))
        core.imports.tried.add("unittest")

    def raisers(self, error: BaseException) -> "list[str]":
        trace = error.__traceback__
        files = []
        while trace:
            if core.package(trace.tb_frame) not in (*core.RUNNERS, core.NAME):
                files.append(trace.tb_frame.f_code.co_filename)
            trace = trace.tb_next
        return core.visible(files)

    def meddlers(self, result: object) -> "list[str]":
        """Returns the files outside unittest that define the class of a result, or patch unittest."""
        modules = {kind.__module__ for kind in type(result).__mro__}
        files = [getattr(sys.modules.get(name), "__file__", "") for name in modules]
        return [file for file in files if file and not core.is_stdlib(file)] + list(self.originals.patches().values())

    @core.safe
    def skip_fixture(self, name: str) -> None:
        """A skip in setUpClass or setUpModule stands for tests that do not start. Its name is `setUpClass (a.B)`."""
        owner = name.partition("(")[2].rstrip(")")
        module = sys.modules.get(owner) if "Module" in name.partition("(")[0] else None
        prefix = "" if module else owner.rpartition(".")[2] + "."
        for path, test in self.waiting:
            if test.startswith(prefix) and (not module or module.__file__ == path):
                self.run.test(path, test, "skipped", runs.skippers())

    @core.safe
    def begin_test(self, case: "Any", result: "Any") -> "Any":
        if not self.run or get_ident() in self.busy:
            return None
        before = core.safe(counts)(result)
        if identify(case)[0]:
            runs.skips.clear()
        self.busy.add(get_ident())
        return before, runs.Call(getattr(type(case), case._testMethodName, None))

    @core.safe
    def end_test(self, case: "Any", result: "Any", before: "list[int] | None", call: "Any") -> None:
        self.busy.discard(get_ident())
        did = call.end()
        path, name = identify(case)
        self.waiting.discard((path, name))
        if before is None:
            self.run.test(path, name, "failed" if did else "passed")
            return
        grown = [now > then for now, then in zip(counts(result), before)]
        if any(grown[:3]):
            # A test that is tried again has a result of its own for each try.
            self.run.failed = self.run.failed or result is self.result
            self.run.test(path, name, "failed")
        elif any(grown[3:]):
            self.run.test(path, name, "skipped", runs.skippers())
        else:
            self.run.test(path, name, "passed")
            if did and path and not runs.runs_itself(type(case)) and case._testMethodName not in vars(case):
                self.run.find(f"the test {name} {did}, but was said to pass", runs.blame(self.meddlers(result)))


recorder = Recorder()


def begin_program() -> None:
    """Under `python -m unittest` the run starts before the tests are loaded, which can end the process."""
    recorder.begin()


def at_exit(error: "BaseException | None") -> None:
    if recorder.run and error:
        recorder.run.failed = True
        recorder.run.end()


def install() -> None:
    """Is called when unittest.main is about to be imported, by when the other modules are."""
    case = sys.modules["unittest.case"]
    suite = sys.modules["unittest.suite"].TestSuite
    run_case = case.TestCase.run
    run_suite = suite.run
    holder = sys.modules["unittest.suite"]._ErrorHolder
    hold = holder.__init__

    def run(self: "Any", result: "Any" = None, *args: object, **named: object) -> "Any":
        begun = recorder.begin_test(self, result)
        try:
            return run_case(self, result, *args, **named)
        finally:
            if begun:
                recorder.end_test(self, result, *begun)

    def run_all(self: "Any", result: "Any", *args: object, **named: object) -> "Any":
        if not recorder.begin_suite(self, result):
            return run_suite(self, result, *args, **named)
        try:
            outcome = run_suite(self, result, *args, **named)
        except BaseException as error:
            recorder.end_suite(result, error)
            raise
        recorder.end_suite(result, None)
        return outcome

    def init_holder(self: "Any", description: str) -> None:
        hold(self, description)
        if recorder.run and not recorder.busy and isinstance(sys.exc_info()[1], case.SkipTest):
            recorder.skip_fixture(description)

    case.TestCase.run = run
    suite.run = run_all
    holder.__init__ = init_holder
    runs.watch_skips(case.SkipTest)
    recorder.originals = runs.Originals(MODULES)
