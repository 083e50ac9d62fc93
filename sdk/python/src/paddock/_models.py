"""What the API replies. The fields are those of api/openapi.yaml, and ones that a newer cluster adds are dropped."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from ._errors import Fault

State = Literal["running", "failed", "paused", "ended"]
Verdict = Literal["sound", "guest", "platform"]
Scope = Literal["read", "leases", "templates", "admin"]
FileType = Literal["file", "directory", "symlink", "other"]
GradeStatus = Literal[
    "ok",
    "verify_timeout",
    "sandbox_broken",
    "invalid_reward",
    "reward_out_of_range",
    "tests_not_run",
    "tampered",
    "invalid_task",
    "platform_fault",
]


@dataclass(frozen=True)
class Mount:
    """A volume at a path in the sandbox. A volume has one writer, or any number of readers."""

    name: str
    path: str
    read_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Egress:
    """What a sandbox may reach. An empty list is no network."""

    allow: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Rollback:
    """The last step that a lease still has after the loss of its node."""

    step: int


@dataclass(frozen=True, kw_only=True)
class LeaseInfo:
    """A lease at one moment.

    `verdict` judges all that happened since it began or was last reset: grade a "sound" episode, score
    "guest" 0, and play "platform" again. `fault` and `disturbed` are the evidence for it.
    """

    id: str
    pool: str
    template: str
    template_digest: str
    node: str
    state: State
    verdict: Verdict
    step: int
    created_at: datetime
    expires_at: datetime | None = None
    labels: dict[str, str] = field(default_factory=dict)
    disturbed: list[str] = field(default_factory=list)
    reason: str | None = None
    detail: str | None = None
    fault: Fault | None = None
    egress: Egress | None = None
    snapshot: str | None = None
    volumes: list[Mount] = field(default_factory=list)
    standby: bool = False
    rolled_back: Rollback | None = None


@dataclass(frozen=True, kw_only=True)
class ExecResult:
    """How a command ended.

    `exit_code` is None after a timeout, and 128 plus the signal after a signal.

    Attributes:
        verdict: "platform" if a fault of Paddock's may have changed the outcome, with the causes in
            `disturbed`. It covers only the time in which the command ran, and the lease's covers all.
        oom_victims: The processes outside this command that were killed for memory since the last result.
        session_ended: The session's shell did not outlive the command, so the next one starts a new shell.
    """

    id: str
    exit_code: int | None = None
    signal: int | None = None
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool
    oom_killed: bool
    truncated: bool
    duration_ms: int
    cpu_ms: int
    cpu_wait_ms: int
    step: int
    verdict: Verdict
    disturbed: list[str] = field(default_factory=list)
    oom_victims: list[str] = field(default_factory=list)
    session_ended: bool = False

    @property
    def ok(self) -> bool:
        """Whether the command exited with 0."""
        return self.exit_code == 0

    @property
    def stdout(self) -> str:
        """`stdout_bytes` as text, with U+FFFD for what is not UTF-8."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """`stderr_bytes` as text, with U+FFFD for what is not UTF-8."""
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """How a program did on one case. `exit_code` is None after a timeout, and each stream has its first KiB."""

    passed: bool
    exit_code: int | None = None
    timed_out: bool
    stdout: str
    stderr: str
    duration_ms: int


@dataclass(frozen=True, kw_only=True)
class Grade:
    """The judgment of a sandbox at one moment. It already accounts for the lease's verdict.

    Attributes:
        reward: The verifier's with the status "ok". It is None with "invalid_task" and "platform_fault", where
            the episode must be left out, and 0 with any other.
        rewards: Every number in reward.json.
        error: Explains any status but "ok".
        verify: How the verifier ended. It is None if the verifier did not run to an end, and with `cases`.
        logs: The small files of /logs/verifier as text, by their paths from there.
        set_aside: The paths at which the verifier was not shown the episode's changes.
    """

    status: GradeStatus
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    verify: ExecResult | None = None
    cases: list[CaseResult] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)
    set_aside: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ProcessExit:
    """How a background process ended. `exit_code` is 128 plus the signal after a signal."""

    exit_code: int
    signal: int | None = None
    oom_killed: bool
    timed_out: bool = False
    verdict: Verdict
    disturbed: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A background process at one moment. `exit` is None while it runs, and the counts are offsets for `output`."""

    id: str
    pid: int
    argv: list[str]
    exit: ProcessExit | None = None
    note: str | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of a process's output. A gap between offsets in one stream means that output was dropped."""

    stream: Literal["stdout", "stderr"]
    offset: int
    data: bytes


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """A path in a sandbox. `mode` has the permission bits, and `target` is where a link leads in the end."""

    path: str
    type: FileType
    size: int
    mode: int
    user: str
    group: str
    modified_at: datetime
    target: str | None = None
    target_type: FileType | None = None
    target_mode: int | None = None
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    """A change at a path, relative to the watched directory. "overflow" stands for changes that were lost."""

    change: Literal["create", "write", "remove", "rename", "chmod", "overflow"]
    path: str


@dataclass(frozen=True, kw_only=True)
class Account:
    """A user of a sandbox. `workdir` is the template's, or else `home`."""

    name: str
    uid: int
    gid: int
    home: str
    workdir: str


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a sandbox has used of its shape. The host counts the CPU time, and the guest its memory and disk."""

    vcpus: int
    cpu_ms: int
    memory_bytes: int
    memory_limit_bytes: int
    disk_bytes: int
    disk_limit_bytes: int


@dataclass(frozen=True, kw_only=True)
class Connection:
    """A connection or a lookup that a sandbox made, or was refused."""

    lease: str
    host: str
    port: int
    verdict: Literal["allowed", "refused", "failed", "cut"]
    bytes_sent: int
    bytes_received: int
    started_at: datetime
    ended_at: datetime
    address: str | None = None
    reason: str | None = None
    secrets: list[str] = field(default_factory=list)
    omitted: int = 0


@dataclass(frozen=True, kw_only=True)
class ConnectionList:
    """A sandbox's latest connections, oldest first. `truncated` says that older ones were dropped."""

    connections: list[Connection] = field(default_factory=list)
    truncated: bool


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The size and the runtime of a sandbox."""

    runtime: str
    vcpus: int
    memory_mb: int
    disk_mb: int
    max_processes: int


@dataclass(frozen=True, kw_only=True)
class PoolScaling:
    """The bounds of a pool that grows and shrinks, and what keeps it from the size that it should have."""

    min: int
    max: int
    desired: int
    blocked: str | None = None


@dataclass(frozen=True, kw_only=True)
class Pool:
    """A pool, and how many of its slots are in which state."""

    name: str
    runtime: str
    template: str
    slots: int
    warm: int
    leased: int
    waiting: int
    shape: Shape | None = None
    tenant: str = "default"
    node_class: str | None = None
    gpus: int = 0
    scaling: PoolScaling | None = None


@dataclass(frozen=True, kw_only=True)
class Consumption:
    """What leases have used, as their hosts measured it, and the time for which slots stood unleased."""

    leases: int
    resets: int
    slot_seconds: float
    standby_seconds: float
    unleased_seconds: float
    cpu_seconds: float
    memory_gib_seconds: float
    standby_gib_seconds: float


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """One sum. `group` has a value for each thing that it was summed by, but none for a label that its leases lack."""

    group: dict[str, str]
    used: Consumption
    unleased: bool = False


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    """The sums over a period of whole hours."""

    since: datetime
    until: datetime
    rows: list[UsageRow]


@dataclass(frozen=True, kw_only=True)
class NodePool:
    """One pool's slots on one node."""

    name: str
    slots: int
    warm: int
    leased: int


@dataclass(frozen=True, kw_only=True)
class Node:
    """A machine, with the tenant's slots on it. It is `up` while the allocator hears from it."""

    name: str
    up: bool
    pools: list[NodePool]
    node_class: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The calls that ended in a time that began `at`. The latencies are of those that succeeded."""

    at: datetime
    calls: int
    errors: int
    p50_ms: float
    p95_ms: float


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One kind of call over a window, in total and in each step that had one."""

    name: str
    total: Tally
    steps: list[Tally]


@dataclass(frozen=True, kw_only=True)
class Activity:
    """The calls of one tenant that one allocator has answered lately."""

    tenant: str
    since: datetime
    until: datetime
    step_seconds: int
    operations: list[Operation]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a slot must have to restore a snapshot."""

    shape: Shape
    build: str


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A sandbox's saved memory, processes and files. Until it is `durable`, it is lost with its node."""

    id: str
    lease: str
    pool: str
    template: str
    template_digest: str
    created_at: datetime
    durable: bool
    bytes: int
    egress: Egress
    needs: Needs
    name: str | None = None
    parent: str | None = None
    expires_at: datetime | None = None
    volumes: list[Mount] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Volume:
    """A named directory that outlives leases."""

    name: str
    created_at: datetime
    dir: str


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A tar in the store, with the digest and the size of its uncompressed bytes."""

    digest: str
    size: int


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    """What an image says about its commands, as in a Dockerfile. Each of `env` is NAME=value."""

    env: list[str] = field(default_factory=list)
    user: str | None = None
    workdir: str | None = None
    shell: list[str] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Template:
    """What a name points at. In a list, `layers`, `config`, `start` and `ready` are empty."""

    name: str
    digest: str
    size: int
    source: str
    built_at: datetime
    request_digest: str | None = None
    layers: list[Layer] = field(default_factory=list)
    config: ImageConfig = field(default_factory=ImageConfig)
    start: str | None = None
    ready: str | None = None
    ready_timeout_seconds: int | None = None

    @property
    def ref(self) -> str:
        """NAME@DIGEST, which leases this very build even after the name has moved."""
        return f"{self.name}@{self.digest}"


@dataclass(frozen=True, kw_only=True)
class Prefetched:
    """The entries of a prefetch, sorted by what became of them."""

    fetching: list[str] = field(default_factory=list)
    building: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Collected:
    """What a collection removed from the store, and how many blobs are still `referenced`."""

    blobs: int
    bytes: int
    temporaries: int
    referenced: int


@dataclass(frozen=True, kw_only=True)
class Quota:
    """What a tenant may have at once. None is no limit."""

    leases: int | None = None
    storage_bytes: int | None = None
    volumes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Used:
    """What counts against a quota."""

    leases: int
    storage_bytes: int
    volumes: int


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """An owner of leases, snapshots, templates, volumes and pools. A list leaves `used` out."""

    name: str
    quota: Quota
    used: Used | None = None


@dataclass(frozen=True, kw_only=True)
class Token:
    """A tenant's token. It has its `secret` only when it is made."""

    id: str
    tenant: str
    scopes: list[Scope]
    created_at: datetime
    name: str | None = None
    expires_at: datetime | None = None
    secret: str | None = field(default=None, repr=False)
