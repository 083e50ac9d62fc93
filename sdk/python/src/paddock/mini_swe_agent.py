"""An environment for mini-swe-agent. Run as a program, it is `mini-extra swebench` with Paddock in Docker's place."""

import logging
import os
import sys
import threading
import weakref
from typing import Any

from minisweagent import environments
from minisweagent.exceptions import InterruptAgentFlow, Submitted
from pydantic import BaseModel, ConfigDict

from paddock import Client, ExecResult, InvalidError, LeaseInfo, PaddockError, TooLargeError

# A command submits by printing this as its first line, and exiting with 0.
_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME = ("system", "node", "release", "version", "machine")


class DisturbedError(PaddockError):
    """A fault of the platform may have changed what a command did, so the episode must not be graded."""

    code = "disturbed"


class PaddockEnvironmentConfig(BaseModel):
    """The `environment` section of an agent's configuration. docs/guides/integrations.md describes each key."""

    # A key of another environment, such as Docker's run_args with --network=none, must not pass unheeded.
    model_config = ConfigDict(extra="forbid")

    template: str | None = None
    image: str | None = None
    snapshot: str | None = None
    pool: str | None = None
    cwd: str = ""
    user: str | None = None
    env: dict[str, str] = {}
    forward_env: list[str] = []
    interpreter: list[str] = ["bash", "-lc"]
    timeout: float = 30
    max_output_bytes: int = 16 << 20
    egress: list[str] | None = None
    labels: dict[str, str] = {}
    wait: float = 1800
    ttl: float | None = None


class PaddockEnvironment:
    """Runs an agent's commands in a sandbox, which it holds until `cleanup` or until it is collected.

    Attributes:
        lease: The sandbox, to set it up before the episode or to grade it afterwards.
    """

    def __init__(
        self,
        *,
        config_class: type[PaddockEnvironmentConfig] = PaddockEnvironmentConfig,
        logger: logging.Logger | None = None,
        **kwargs: Any,
    ) -> None:
        self.config = config = config_class(**kwargs)
        # The pool's default would not do: `mini-extra swebench` gives an instance's image only to its own classes.
        if not (config.template or config.image or config.snapshot):
            raise InvalidError(
                "set one of environment.template, environment.image and environment.snapshot; "
                "for SWE-bench, run 'python -m paddock.mini_swe_agent', which sets the image"
            )
        self._client = Client()
        self.lease = self._client.lease(
            template=config.template,
            image=config.image,
            snapshot=config.snapshot,
            pool=config.pool,
            env={name: os.environ[name] for name in config.forward_env if name in os.environ} | config.env,
            egress=config.egress,
            labels=config.labels,
            wait=config.wait,
            ttl=config.ttl,
        )
        # mini-swe-agent's runners never call cleanup, and leave it to the garbage collector.
        self._finalizer = weakref.finalize(self, _close_soon, self._client)
        self._finalizer.atexit = False
        try:
            self._uname = self._prepare()
        except BaseException:
            self.cleanup()
            raise
        (logger or logging.getLogger("minisweagent.environment")).info("Leased sandbox %s", self.lease.id)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """Run an action's command, and describe what happened to the agent.

        A command that breaks the sandbox ends the episode as `SandboxBroken`. A fault of the platform
        is raised, since the agent would otherwise take it for its own.
        """
        timeout = timeout or self.config.timeout
        try:
            result = self._run(action.get("command", ""), cwd or self.config.cwd, timeout)
            # The lease's verdict also covers the time since the command before.
            info = self.lease.refresh()
        except PaddockError as error:
            if isinstance(error, InvalidError | TooLargeError) and error.fault != "platform":
                return _failure("", type(error).__name__, error.message)  # Such as a NUL in the command.
            self._confirm(self.lease.refresh())
            if error.fault == "guest":
                raise _broken(error.message) from error
            raise
        self._confirm(info)
        if result.timed_out:
            return _failure(result.stdout, "TimeoutExpired", f"it timed out after {timeout:g} seconds")
        first, _, rest = result.stdout.lstrip().partition("\n")
        if result.ok and first.strip() == _SUBMIT:
            if result.truncated:
                return _failure("", "TooLargeError", f"the submission is over {self.config.max_output_bytes} bytes")
            raise Submitted(_exit("Submitted", rest, submission=rest))
        note = "The command was killed for lack of memory." if result.oom_killed else ""
        if result.oom_victims:
            note = f"{note} Other processes were killed for lack of memory: {', '.join(result.oom_victims)}.".strip()
        return {"output": result.stdout, "returncode": result.exit_code, "exception_info": note}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Give the prompts the configuration, and the sandbox's `uname` in place of this machine's."""
        return self.config.model_dump() | self._uname | kwargs

    def serialize(self) -> dict[str, Any]:
        """Describe the environment for a trajectory."""
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        lease = {"lease": self.lease.id, "template_digest": self.lease.info.template_digest}
        return {"info": {"config": config, "paddock": lease}}

    def cleanup(self) -> None:
        """Release the sandbox, unless `lease` was detached."""
        self._finalizer.detach()
        self._client.close()

    def _confirm(self, info: LeaseInfo) -> None:
        """End the episode unless the node's verdict on it is sound."""
        why = ", ".join(info.disturbed) or ": ".join(filter(None, [info.reason, info.detail]))
        if info.verdict == "guest":
            raise _broken(f"the sandbox of lease {info.id} failed ({why})")
        if info.verdict != "sound":
            raise DisturbedError(f"the platform disturbed the episode in lease {info.id} ({why})", fault="platform")

    def _run(self, command: str, cwd: str, timeout: float) -> ExecResult:
        return self.lease.exec(
            [*self.config.interpreter, command],
            cwd=cwd or None,
            user=self.config.user,
            timeout=timeout,
            merge_stderr=True,
            max_output_bytes=self.config.max_output_bytes,
        )

    def _prepare(self) -> dict[str, str]:
        """Try the configuration before the agent acts, so that a mistake in it is not taken for the agent's."""
        config = self.config
        if config.cwd:
            self.lease.make_dir(config.cwd, user=config.user)
        tried = self._run("", config.cwd, config.timeout)
        if not (tried.ok or tried.timed_out):
            raise InvalidError(f"the interpreter {config.interpreter} fails in the sandbox: {tried.stdout.strip()}")
        lines = self.lease.exec("for flag in s n r v m; do uname -$flag; done").stdout.splitlines()
        return dict.fromkeys((*_UNAME, "processor"), "") | {"system": "Linux"} | dict(zip(_UNAME, lines, strict=False))


def replace_docker() -> None:
    """Make `environment_class: docker` mean Paddock in this process, for runners that pass an image only to that.

    The SWE-bench runner then also records no prediction for an instance that met a `PaddockError`.
    """
    from paddock import _swebench  # It imports the runner, which only this needs.

    _swebench.guard()
    environments._ENVIRONMENT_MAPPING["docker"] = "paddock.mini_swe_agent.PaddockEnvironment"


def _failure(output: str, kind: str, why: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"The command failed: {why}",
        "extra": {"exception_type": kind, "exception": why},
    }


def _broken(why: str) -> InterruptAgentFlow:
    return InterruptAgentFlow(_exit("SandboxBroken", why, submission=""))


def _exit(status: str, content: str, *, submission: str) -> dict[str, Any]:
    return {"role": "exit", "content": content, "extra": {"exit_status": status, "submission": submission}}


def _close_soon(client: Client) -> None:
    # The collector may have interrupted any code, so the call cannot be made here.
    threading.Thread(target=client.close, name="paddock-release", daemon=True).start()


def _main() -> None:
    from minisweagent.run.benchmarks.swebench import app

    from paddock import _swebench

    replace_docker()
    try:
        app()
    except SystemExit:
        if not _swebench.left_out:
            raise
    causes = "".join(f"\n  {instance}: {why}" for instance, why in _swebench.left_out.items())
    sys.exit(f"These instances have no prediction, and the same command runs them again:{causes}")


if __name__ == "__main__":
    _main()
