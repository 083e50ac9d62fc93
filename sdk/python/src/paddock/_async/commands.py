"""Commands that run to their end, and processes in the background."""

import base64
import dataclasses
from collections.abc import AsyncIterator, Mapping
from typing import Any

from .. import _errors
from .._call import Call, Command, Content, as_bytes, program
from .._errors import UnavailableError
from .._load import load, load_result
from .._models import Account, ExecResult, Output, ProcessExit, ProcessInfo
from .handle import AsyncHandle
from .http import events


class AsyncCommands(AsyncHandle):
    async def exec(
        self,
        command: Command,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        session: str | None = None,
        merge_stderr: bool = False,
        max_output_bytes: int | None = None,
        grading: bool = False,
        id: str | None = None,
    ) -> ExecResult:
        """Run a command to its end. One that fails or times out is a result, and raises nothing.

        Args:
            command: A script for the template's shell, or a list that is run with no shell.
            timeout: Seconds until the command and all that it started are killed; 600.
            session: Names a shell that keeps its directory and variables from one command to the next.
            max_output_bytes: For each stream; 1 MiB. Longer output loses its middle.
            grading: The command decides a reward. It gets the CPU before all other work on the node, and
                may first wait for other such commands, which `timeout` does not count. Unlike `grade`, it
                has no guard.
            id: Names the run. The command outlives an interrupted call, and `result` then finds it.
        """
        body = program(command) | {
            "id": id,
            "cwd": cwd,
            "env": env,
            "user": user,
            "stdin": base64.b64encode(as_bytes(stdin)).decode() if stdin else None,
            "timeout_seconds": timeout,
            "session": session,
            "merge_stderr": merge_stderr,
            "max_output_bytes": max_output_bytes,
            "grading": grading or None,
            "encoding": "base64",
        }
        call = Call("POST", self._path("exec"), body=body)
        return await self._http.parse(call, lambda reply: load_result(reply | {"encoding": "base64"}))

    async def result(self, id: str) -> ExecResult:
        """Wait for the result of an earlier command."""
        return await self._http.parse(Call("GET", self._path("execs", id)), load_result)

    async def end_session(self, session: str) -> None:
        """End the shell that commands with this `session` share."""
        await self._http.read(Call("DELETE", self._path("sessions", session)))

    async def account(self, user: str | None = None) -> Account:
        """Look up a user, by default the one that commands run as."""
        return await self._http.fetch(Account, Call("GET", self._path("account"), query={"user": user}))

    async def start(
        self,
        command: Command,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        merge_stderr: bool = False,
        open_stdin: bool = False,
        tty: tuple[int, int] | None = None,
        backpressure: bool = False,
        transient: bool = False,
        timeout: float | None = None,
        login: bool = False,
        note: str | None = None,
        id: str | None = None,
    ) -> "AsyncProcess":
        """Start a program in the background.

        Args:
            open_stdin: Keeps stdin open for `write`. Without it or a terminal, the process reads end of input.
            tty: Runs it on a terminal of (rows, columns). All its output is then stdout.
            backpressure: Makes it wait for a reader. Otherwise only the last 16 MiB of each stream are kept.
            transient: Has backpressure until its last reader leaves, and is forgotten once it has exited and was read.
            timeout: Seconds until it is killed, with all that it started. By default there is no limit.
            login: Sets LOGNAME, and starts in the user's home unless `cwd` or the template names a directory.
            note: Any text, which `ProcessInfo` shows.
        """
        body = program(command) | {
            "id": id,
            "cwd": cwd,
            "env": env,
            "user": user,
            "merge_stderr": merge_stderr,
            "open_stdin": open_stdin,
            "tty": tty and {"rows": tty[0], "cols": tty[1]},
            "backpressure": backpressure,
            "transient": transient,
            "timeout_seconds": timeout,
            "login": login,
            "note": note,
        }
        return AsyncProcess(self, await self._http.fetch(ProcessInfo, Call("POST", self._path("processes"), body=body)))

    async def process(self, id: str) -> "AsyncProcess":
        """Find a background process."""
        return AsyncProcess(self, await self._http.fetch(ProcessInfo, Call("GET", self._path("processes", id))))

    async def processes(self) -> list["AsyncProcess"]:
        """List the background processes, with those that have exited and were not killed."""
        found = await self._http.fetch(list[ProcessInfo], Call("GET", self._path("processes")), "processes")
        return [AsyncProcess(self, info) for info in found]

    async def kill_processes(self) -> None:
        """End every process that the lease's commands started, daemons too."""
        await self._http.read(Call("DELETE", self._path("processes")))


class AsyncProcess:
    """A program in the background of a sandbox.

    Attributes:
        info: The process as it was last seen. Its `exit` is set once `output` or `wait` has reached the end.
    """

    def __init__(self, lease: AsyncHandle, info: ProcessInfo) -> None:
        self._lease, self.info = lease, info

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} in lease {self._lease.id}>"

    @property
    def id(self) -> str:
        """The id that `Lease.process` takes."""
        return self.info.id

    async def refresh(self) -> ProcessInfo:
        """Read the process again."""
        self.info = await self._lease._http.fetch(ProcessInfo, Call("GET", self._path()))
        return self.info

    async def output(self, *, stdout: int = 0, stderr: int = 0) -> AsyncIterator[Output]:
        """Follow the output from these offsets to the exit. After a break it goes on at the same byte."""
        http, offsets = self._lease._http, {"stdout": stdout, "stderr": stderr}
        budget = http.retry_budget()
        while True:
            try:
                async with http.attempt(Call("GET", self._path("output"), query=offsets)) as response:
                    async for event in events(response):
                        if "error" in event:
                            raise _errors.from_json(event["error"])
                        if "exit" in event:
                            self.info = dataclasses.replace(self.info, exit=load(ProcessExit, event["exit"]))
                        if data := base64.b64decode(event.get("data", "")):
                            offsets[event["stream"]], budget = event["offset"] + len(data), http.retry_budget()
                            yield Output(stream=event["stream"], offset=event["offset"], data=data)
                        if "exit" in event:
                            return
                raise _errors.unavailable(f"the output from {http.config.addr} ended early")
            except UnavailableError as error:
                await http.wait_out(error, budget)

    async def wait(self) -> ProcessExit:
        """Wait for the exit. This counts as a reader of the output."""
        async for _ in self.output():
            pass
        assert self.info.exit is not None
        return self.info.exit

    async def write(self, data: Content, *, close: bool = False) -> None:
        """Write to stdin. After a break this raises, since nobody knows how much had arrived."""
        query = {"close": "true" if close else None}
        await self._lease._http.read(Call("POST", self._path("stdin"), query=query, content=data, once=True))

    async def close_stdin(self) -> None:
        """Give the process end of input. After a break this raises, since a terminal would get a second ^D."""
        await self._post("stdin", query={"close": "true"}, once=True)

    async def signal(self, name: str) -> None:
        """Send a signal, named like "SIGINT", to the process's group. After a break this raises."""
        await self._post("signal", body={"signal": name}, once=True)

    async def resize(self, rows: int, cols: int) -> None:
        """Change the size of the terminal."""
        await self._post("resize", body={"rows": rows, "cols": cols})

    async def kill(self) -> None:
        """Kill the process and all that it started, and forget it."""
        await self._lease._http.read(Call("DELETE", self._path()))

    async def _post(self, verb: str, **parts: Any) -> None:
        await self._lease._http.read(Call("POST", self._path(verb), **parts))

    def _path(self, *rest: str) -> str:
        return self._lease._path("processes", self.id, *rest)
