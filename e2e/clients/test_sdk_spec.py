"""Holds the SDK to api/openapi.yaml: a new route, parameter, field or error code fails here until it is covered."""

import contextlib
import dataclasses
import inspect
import io
import json
import pickle
import re
from collections import defaultdict
from datetime import datetime, timezone
from pathlib import Path

import httpx
import pytest
import yaml

import paddock
from paddock import _errors

SPEC = yaml.safe_load((Path(__file__).parents[2] / "api/openapi.yaml").read_text())
SCHEMAS = SPEC["components"]["schemas"]
METHODS = ["get", "head", "post", "put", "patch", "delete", "options"]

# A value for each argument whose type matters on the way to the wire. Any other is "x".
ARGUMENTS = {
    **{name: {"k": "v"} for name in ["labels", "env", "attributes", "build_args"]},
    **dict.fromkeys(["egress", "allow", "states", "shell", "setup", "templates", "images", "volumes"], ("x",)),
    **dict.fromkeys(["port", "mode", "max_bytes", "timeout", "ttl", "reward"], 1000),
    **dict.fromkeys(["since", "until"], datetime(2030, 1, 1, tzinfo=timezone.utc)),
    **dict.fromkeys(["verify_egress", "may_change"], ("x",)),
    **dict.fromkeys(["cases", "verify_archives"], ({},)),
    "reward_range": (0, 1),
    "by": ("pool",),
    "scopes": ("read",),
    "tty": (1, 1),
    "tar": io.BytesIO(),
    "into": io.BytesIO(),
    "method": "GET",
    "headers": None,
    "params": None,
}
SOURCES = ["image", "from_template", "dockerfile", "dockerfile_text", "layers", "context", "build_args", "target"]


def resolve(node):
    while "$ref" in node:
        *_, section, name = node["$ref"].split("/")
        node = SPEC["components"][section][name]
    return node


def offered():
    """Maps each operation to the query parameters, headers and fields that it takes."""
    operations = {}
    for path, item in SPEC["paths"].items():
        for method in item.keys() & METHODS:
            parameters = [resolve(each) for each in item.get("parameters", []) + item[method].get("parameters", [])]
            body = resolve(item[method].get("requestBody", {})).get("content", {}).get("application/json")
            fields = resolve(body["schema"])["properties"] if body else {}
            operations[method.upper(), path] = {p["name"] for p in parameters if p["in"] != "path"} | set(fields)
    return operations


def call_with_everything(method, /, **chosen):
    """Calls a method with every argument that it has."""
    names = [name for name in inspect.signature(method).parameters if name != "options"]
    if "options" in inspect.signature(method).parameters:
        names += paddock.LeaseOptions.__annotations__
    try:
        outcome = method(**{name: ARGUMENTS.get(name, "x") for name in names} | chosen)
        if inspect.isgenerator(outcome):
            list(outcome)
        elif hasattr(outcome, "__enter__"):
            outcome.__enter__()
    except paddock.NotFoundError:
        pass


def call_every_method(call):
    """Passes each method that makes a request to `call`, with the arguments that choose among its forms."""
    client = paddock.Client("http://127.0.0.1:1", "token")
    lease = paddock.Lease(client._http, paddock.LeaseInfo(**dict.fromkeys(paddock.LeaseInfo.__annotations__, "x")))
    process = paddock.Process(lease, paddock.ProcessInfo(id="x", pid=1, argv=[]))
    # These are made of other methods, and need local files.
    local = {"upload_file", "upload_dir", "download_file", "download_dir", "build_template"}
    for handle in client, lease, process, paddock.Watch(lease, "x"):
        for name, method in inspect.getmembers(handle, inspect.ismethod):
            if not name.startswith("_") and name not in local:
                call(method)
    for method in lease.exec, lease.start:
        call(method, command=["x"])
    for verb in METHODS:
        call(lease.request, method=verb.upper())
    none = dict.fromkeys([*SOURCES, "config"])
    for source in {"image": "x"}, {"from_template": "x"}, {"dockerfile_text": "x"}, {"layers": []}:
        call(client.build_template, **none | source)


def operation_of(request):
    [path] = [path for path in SPEC["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), request.url.path)]
    return request.method, path


def test_a_request_is_sent_again_unless_its_operation_forbids_that(monkeypatch):
    arrived, repeated = [], defaultdict(set)

    def drop_the_first(_, request):
        arrived.append(operation_of(request))
        if arrived.count(arrived[-1]) == 1:
            raise httpx.ReadError("dropped")
        return httpx.Response(404, stream=httpx.ByteStream(b'{"error": {"code": "not_found", "message": "no"}}'))

    def call(method, /, **chosen):
        arrived.clear()
        with contextlib.suppress(paddock.UnavailableError):
            call_with_everything(method, **chosen)
        for operation in arrived:
            repeated[operation].add(arrived.count(operation) > 1)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", drop_the_first)
    call_every_method(call)

    facts = {(method, path): SPEC["paths"][path][method.lower()].get("x-paddock", {}) for method, path in offered()}
    assert repeated == {operation: {not fact.get("once")} for operation, fact in facts.items()}


def test_every_operation_is_covered_with_all_that_it_takes(monkeypatch):
    used = defaultdict(set)

    def record(_, request):
        _, path = operation_of(request)
        is_json = request.headers.get("Content-Type") == "application/json" and "/ports/" not in path
        used[request.method, path] |= {*request.url.params, *(json.loads(request.read()) if is_json else ())}
        if "Idempotency-Key" in request.headers:
            used[request.method, path] |= {"Idempotency-Key"} & wanted[request.method, path]
        status, reply = 404, {"error": {"code": "not_found", "message": "only recorded"}}
        if "limit" in request.url.params and "next" not in request.url.params:
            status, reply = 200, {path.split("/")[-1]: [], "next": "page-2"}
        return httpx.Response(status, stream=httpx.ByteStream(json.dumps(reply).encode()))

    wanted = offered()
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", record)
    call_every_method(call_with_everything)

    assert used == wanted


def reply_schemas():
    """Names the objects that replies are made of."""
    found = set()

    def visit(node):
        if isinstance(node, dict):
            if "/schemas/" in node.get("$ref", ""):
                found.add(node["$ref"].split("/")[-1])
            node = list(resolve(node).values())
        if isinstance(node, list):
            for child in node:
                visit(child)

    visit([item[method]["responses"] for item in SPEC["paths"].values() for method in item.keys() & METHODS])
    return sorted(name for name in found if "properties" in SCHEMAS[name])


RENAMED = {"Lease": "LeaseInfo", "Process": "ProcessInfo", "VolumeMount": "Mount"}
# These become lists, handles, streams and exceptions.
UNWRAPPED = {
    **{f"{kind}List": {f"{kind.lower()}s", "next"} for kind in ["Lease", "Snapshot", "Template"]},
    "PoolList": {"pools"},
    "NodeList": {"nodes"},
    "VolumeList": {"volumes"},
    "TenantList": {"tenants"},
    "TokenList": {"tokens"},
    "ProcessList": {"processes"},
    "FileList": {"entries"},
    "FileEventList": {"events", "next"},
    "Group": {"id", "leases"},
    "Watch": {"id"},
    "OutputEvent": {"stream", "offset", "data", "exit", "error"},
    "BuildEvent": {"log", "template", "error"},
    "ErrorBody": {"error"},
    "Error": {"code", "message", "retryable", "fault", "step"},
}


@pytest.mark.parametrize("name", reply_schemas())
def test_every_field_of_a_reply_is_kept(name):
    properties = set(SCHEMAS[name]["properties"])
    if name in UNWRAPPED:
        assert properties == UNWRAPPED[name]
        return
    fields = dataclasses.fields(getattr(paddock, RENAMED.get(name, name)))
    names = {field.name for field in fields}
    needed = {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}
    if name == "ExecResult":
        names = names - {"stdout_bytes", "stderr_bytes"} | {"stdout", "stderr", "encoding"}
        needed -= {"stdout_bytes", "stderr_bytes"}
    assert names == properties
    assert needed <= set(SCHEMAS[name].get("required", []))


@pytest.mark.parametrize("code", [*SCHEMAS["Error"]["properties"]["code"]["enum"], "of_a_newer_cluster"])
def test_every_code_has_an_error_that_survives_pickling(code):
    body = {"code": code, "message": "why", "retryable": True, "fault": "guest", "step": 3}
    error = pickle.loads(pickle.dumps(_errors.from_json(body)))
    kind = "PaddockError" if code == "of_a_newer_cluster" else code.title().replace("_", "") + "Error"
    assert type(error) is getattr(paddock, kind)
    assert {name: getattr(error, name) for name in body} == body
    assert str(error) == "why"
