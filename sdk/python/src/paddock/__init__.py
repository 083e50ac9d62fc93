"""Sandboxes for reinforcement learning, leased from a Paddock cluster.

with paddock.Client().lease() as lease:
    print(lease.exec("uname -a").stdout)
"""

from ._async.client import AsyncClient
from ._async.commands import AsyncProcess
from ._async.files import AsyncWatch
from ._async.lease import AsyncGroup, AsyncLease
from ._async.network import AsyncTunnel
from ._call import LeaseOptions, PoolNeeds
from ._errors import (
    ConflictError,
    Fault,
    ForbiddenError,
    InvalidError,
    LeaseEndedError,
    NoCapacityError,
    NotFoundError,
    PaddockError,
    RolledBackError,
    SandboxFailedError,
    TemplateBuildingError,
    TemplateFailedError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnsatisfiableError,
)
from ._models import (
    Account,
    Collected,
    Connection,
    ConnectionList,
    Egress,
    ExecResult,
    FileEvent,
    FileInfo,
    FileType,
    ImageConfig,
    Layer,
    LeaseInfo,
    Mount,
    Needs,
    Output,
    Pool,
    PoolScaling,
    Prefetched,
    ProcessExit,
    ProcessInfo,
    Rollback,
    Shape,
    Snapshot,
    State,
    Template,
    Usage,
    Volume,
)
from ._sync.client import Client
from ._sync.commands import Process
from ._sync.files import Watch
from ._sync.lease import Group, Lease
from ._sync.network import Tunnel
from ._version import __version__

__all__ = [
    "Account",
    "AsyncClient",
    "AsyncGroup",
    "AsyncLease",
    "AsyncProcess",
    "AsyncTunnel",
    "AsyncWatch",
    "Client",
    "Collected",
    "ConflictError",
    "Connection",
    "ConnectionList",
    "Egress",
    "ExecResult",
    "Fault",
    "FileEvent",
    "FileInfo",
    "FileType",
    "ForbiddenError",
    "Group",
    "ImageConfig",
    "InvalidError",
    "Layer",
    "Lease",
    "LeaseEndedError",
    "LeaseInfo",
    "LeaseOptions",
    "Mount",
    "Needs",
    "NoCapacityError",
    "NotFoundError",
    "Output",
    "PaddockError",
    "Pool",
    "PoolNeeds",
    "PoolScaling",
    "Prefetched",
    "Process",
    "ProcessExit",
    "ProcessInfo",
    "Rollback",
    "RolledBackError",
    "SandboxFailedError",
    "Shape",
    "Snapshot",
    "State",
    "Template",
    "TemplateBuildingError",
    "TemplateFailedError",
    "TooLargeError",
    "Tunnel",
    "UnauthorizedError",
    "UnavailableError",
    "UnsatisfiableError",
    "Usage",
    "Volume",
    "Watch",
    "__version__",
]
