"""Every part of the API, through both clients, on a real cluster."""

import hashlib
import io
import os
import random
import tarfile
import uuid
from datetime import datetime, timezone

import httpx
import pytest
from sdk_support import FLAVOURS, PATIENCE, open_client

import paddock

SERVER = """
import http.server, sys
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(503)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Authorization']} ".encode() + body)
    def do_PUT(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + self.rfile.read().upper())
server = http.server.HTTPServer(("127.0.0.1", 8000), Echo)
print("up", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module", params=FLAVOURS)
def client(request, cluster):
    with open_client(request.param) as client:
        yield client


@pytest.fixture(scope="module")
def lease(client):
    """A sandbox for the tests that leave it fit for the next."""
    with client.lease() as lease:
        yield lease


@pytest.fixture
def name():
    return "sdk-" + uuid.uuid4().hex


def names_in(tar):
    with tarfile.open(fileobj=io.BytesIO(tar.getvalue())) as archive:
        return {name.removeprefix("./") for name in archive.getnames()}


def test_a_lease_from_start_to_end(client, name):
    labels = {"run": name, "odd": "a=b&c d/é"}
    with client.lease(env={"A": "1"}, labels=labels, ttl=300) as lease:
        assert (lease.info.state, lease.info.labels, lease.owned) == ("running", labels, True)
        assert lease.info.expires_at > lease.info.created_at < datetime.now(timezone.utc)
        assert lease.exec("echo $A > /x; cat /x").stdout == "1\n"
        assert lease.reset().step == 2
        assert not lease.exec("cat /x").ok
        assert [(found.id, found.owned) for found in client.leases(labels)] == [(lease.id, False)]
    assert not lease.owned
    assert lease.refresh().reason == "released"
    assert client.leases(labels) == []
    assert [found.id for found in client.leases(labels, states=["ended"])] == [lease.id]
    with pytest.raises(paddock.LeaseEndedError):
        lease.exec("true")
    lease.release()


def test_groups(client, name):
    with client.group(2, labels={"run": name}, idempotency_key=name) as group:
        assert client.group(2, labels={"run": name}, idempotency_key=name).id == group.id
        assert len({lease.id for lease in group}) == 2
        group[0].detach()
    assert [lease.id for lease in client.leases({"run": name})] == [group[0].id]
    client.release_leases({"run": name})
    assert client.leases({"run": name}) == []


def test_a_command_that_fails_is_a_result(lease):
    failed = lease.exec("echo out; echo err >&2; exit 3")
    assert (failed.exit_code, failed.ok, failed.stdout, failed.stderr) == (3, False, "out\n", "err\n")
    late = lease.exec("sleep 900", timeout=0.05)
    assert (late.exit_code, late.timed_out, late.ok) == (None, True, False)
    assert lease.exec(["nosuchcmd"]).exit_code == 127
    assert lease.exec("seq 9000; echo END", max_output_bytes=100).truncated


def test_commands_keep_bytes_and_words(lease):
    data = bytes(range(256))
    echoed = lease.exec(["cat"], stdin=data)
    assert (echoed.stdout_bytes, echoed.stdout) == (data, data.decode(errors="replace"))
    assert lease.exec(("printf", "%s", "$(x) 'é' \u2028")).stdout == "$(x) 'é' \u2028"
    said = lease.exec("echo $B $PWD $(id -un) >&2", env={"B": "2"}, cwd="/tmp", user="nobody", merge_stderr=True)
    assert said.stdout == "2 /tmp nobody\n"
    assert lease.account("nobody").uid == 65534
    assert lease.usage().memory_limit_bytes > 0


def test_sessions_and_earlier_results(client, lease, name):
    first = lease.exec("cd /etc; echo YWJj", session="shell", id=name)
    assert lease.exec("pwd", session="shell").stdout == "/etc\n"
    lease.end_session("shell")
    assert lease.exec("pwd", session="shell").stdout != "/etc\n"
    assert lease.result(name) == first

    url = f"{client.addr}/v1/leases/{lease.id}/exec"
    as_text = httpx.post(url, headers=client.headers, json={"command": "printf YWJj"}, timeout=PATIENCE)
    assert lease.result(as_text.json()["id"]).stdout == "YWJj"


def test_processes(lease):
    cat = lease.start(["cat"], open_stdin=True, note="echo")
    cat.write("one ")
    cat.write(io.BytesIO(b"two"))
    cat.close_stdin()
    assert b"".join(piece.data for piece in cat.output()) == b"one two"
    assert [(piece.stream, piece.offset, piece.data) for piece in cat.output(stdout=4)] == [("stdout", 4, b"two")]
    assert (cat.info.exit.exit_code, lease.process(cat.id).info.note) == (0, "echo")

    terminal = lease.start("read; stty size", tty=(10, 20))
    terminal.resize(30, 40)
    terminal.write("\n")
    assert b"30 40" in b"".join(piece.data for piece in terminal.output())

    signalled, killed, swept = (lease.start(["sleep", "900"]) for _ in range(3))
    signalled.signal("SIGTERM")
    assert signalled.wait().signal == 15
    assert lease.start(["sleep", "900"], timeout=0.05).wait().timed_out
    killed.kill()
    assert {process.id for process in lease.processes()} & {killed.id, swept.id} == {swept.id}
    assert swept.refresh().exit is None
    lease.kill_processes()
    assert not lease.exec(f"kill -0 {swept.info.pid}").ok


def test_files(lease, name):
    path, data = f"/tmp/{name}/a b&c=?#%2F+é", random.Random(0).randbytes(3 << 20)
    for content, wanted in [("é", "é".encode()), (b"", b""), (io.BytesIO(data), data)]:
        lease.write_file(path, content, mode=0o750, user="nobody")
        assert lease.read_file(path) == wanted
    info = lease.stat(path)
    assert (info.type, info.size, info.mode, info.user) == ("file", len(data), 0o750, "nobody")
    with pytest.raises(paddock.TooLargeError, match="max_bytes"):
        lease.read_file(path, max_bytes=len(data) - 1)

    assert lease.make_dir(f"/tmp/{name}/d").type == "directory"
    with lease.watch(f"/tmp/{name}/d") as watch:
        moved = lease.move(path, f"/tmp/{name}/d/f").path
        assert watch.events(wait=PATIENCE) == [paddock.FileEvent(change="create", path="f")]
        assert watch.events() == []
    assert lease.set_attributes(moved, {"user.k": "v"}).attributes == {"user.k": "v"}
    assert [entry.path for entry in lease.list_dir(f"/tmp/{name}", depth=2)] == [f"/tmp/{name}/d", moved]

    lease.write_file(f"/{name}", "new")
    lease.diff(changes := io.BytesIO())
    assert name in names_in(changes)
    lease.remove(f"/tmp/{name}")
    with pytest.raises(paddock.NotFoundError):
        lease.read_file(moved)


def test_directories_go_there_and_back(lease, name, tmp_path):
    source, back = tmp_path / "source", tmp_path / "back"
    (source / "deep/empty").mkdir(parents=True)
    (source / os.fsdecode(b"\xff" + b"n" * 200)).write_text("odd")
    (source / "run").write_text("#!/bin/sh\necho ran")
    (source / "run").chmod(0o755)
    (source / "deep/link").symlink_to("../run")
    lease.upload_dir(source, f"/{name}")
    assert lease.exec(f"/{name}/deep/link; ln -s /etc/passwd /{name}/out").stdout == "ran\n"

    lease.download_dir(f"/{name}", back)
    assert {path.relative_to(back) for path in back.rglob("*")} == {p.relative_to(source) for p in source.rglob("*")}
    assert os.readlink(back / "deep/link") == "../run"
    assert os.access(back / "run", os.X_OK)

    lease.upload_file(source / "run", f"/{name}/again")
    assert lease.exec([f"/{name}/again"]).stdout == "ran\n"
    lease.download_file(f"/{name}/again", back / "copy")
    with pytest.raises(paddock.NotFoundError):
        lease.download_file("/missing", back / "copy")
    assert (back / "copy").read_text() == "#!/bin/sh\necho ran"
    assert not list(back.glob(".paddock-*"))


def test_ports(client, lease):
    with pytest.raises(paddock.NotFoundError), lease.connect(8000):
        pass
    server = lease.start(["python3", "-c", SERVER])
    assert next(iter(server.output())).data.startswith(b"up")

    reply = lease.request(8000, "POST", "/a?b=1", params={"c": 2}, headers={"authorization": "mine"}, content="hi")
    assert (reply.status_code, reply.text) == (503, "/a?b=1&c=2 mine hi")
    assert httpx.post(lease.url(8000) + "/", headers=client.headers, content="x", timeout=PATIENCE).text == "/ None x"
    with pytest.raises(paddock.TooLargeError):
        lease.request(8000, "POST", content="long", max_bytes=3)
    with pytest.raises(paddock.InvalidError, match="climbs"):
        lease.request(8000, "POST", "/../../reset")

    with lease.connect(8000) as tunnel:
        tunnel.write(b"PUT / HTTP/1.0\r\n\r\nuntil the end")
        with pytest.raises(TimeoutError):
            tunnel.read(timeout=0.01)
        tunnel.close_write()
        assert b"".join(iter(tunnel.read, b"")).endswith(b"UNTIL THE END")
    server.kill()


def test_egress(lease):
    assert lease.set_egress([]).egress.allow == []
    with pytest.raises(paddock.ForbiddenError):
        lease.set_egress(["not-listed.invalid"])
    assert lease.reset_egress().id == lease.id
    assert lease.connections() == paddock.ConnectionList(truncated=False)


def test_snapshots_forks_and_pauses(client, name):
    with client.lease() as lease:
        lease.write_file("/state", "saved")
        snapshot = lease.snapshot(name)
        assert snapshot.durable
        assert client.snapshots(lease.id) == [client.snapshot(name)] == [snapshot]

        lease.write_file("/state", "later")
        with lease.fork(2, labels={"run": name}) as children:
            assert [child.read_file("/state") for child in children] == [b"later"] * 2
        assert client.leases({"run": name}) == []

        lease.reset(snapshot)
        assert lease.pause().state == "paused"
        with pytest.raises(paddock.ConflictError):
            lease.exec("true")
        assert lease.resume().state == "running"
        assert lease.read_file("/state") == b"saved"
    with client.lease(snapshot=snapshot) as restored:
        assert restored.read_file("/state") == b"saved"
    client.delete_snapshot(snapshot)
    with pytest.raises(paddock.NotFoundError):
        client.snapshot(name)


def test_volumes(client, name):
    volume = client.create_volume(name)
    assert client.volume(name).name == volume.name
    assert name in [each.name for each in client.volumes()]
    mount = paddock.Mount(name, "/data", read_only=False)
    with client.lease(volumes=[mount]) as lease:
        assert lease.info.volumes == [mount]
        with pytest.raises(paddock.ConflictError):
            client.delete_volume(name)
    client.delete_volume(name)
    with pytest.raises(paddock.NotFoundError):
        client.volume(name)


def test_templates(client, name, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nARG WHO\nENV WHO=$WHO\nCOPY . /app\n")
    (tmp_path / ".dockerignore").write_text("secret\n")
    (tmp_path / "secret").write_text("no")
    (tmp_path / "up").symlink_to("../etc/passwd")
    log = []
    built = client.build_template(f"{name}/app", dockerfile=tmp_path, build_args={"WHO": "me"}, log=log.append)
    assert "COPY" in "".join(log)
    assert "WHO=me" in client.template(built.ref).config.env
    with client.lease(template=built) as lease:
        assert lease.exec("ls /app; readlink /app/up").stdout.split() == ["Dockerfile", "up", "../etc/passwd"]

    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    layer = client.upload_layer(io.BytesIO(tar.getvalue()))
    assert layer.digest == "sha256:" + hashlib.sha256(tar.getvalue()).hexdigest()
    assert client.upload_layer(io.BytesIO(b"not read"), digest=layer.digest) == layer
    bare = client.build_template(f"{name}/bare", layers=[layer], config=paddock.ImageConfig(workdir="/w"))
    assert (bare.layers, bare.config.workdir) == ([layer], "/w")

    with pytest.raises(paddock.TemplateFailedError):
        client.build_template(f"{name}/bad", from_template="base", setup=["false"])
    assert [each.name for each in client.templates(name)] == [built.name, bare.name]
    assert client.prefetch(templates=[f"{name}/bad"]).unknown == [f"{name}/bad"]
    for each in built, bare:
        client.delete_template(each.name)
    assert client.templates(name) == []


def test_the_cluster(client):
    client.ping()
    [pool] = [pool for pool in client.pools() if pool.name == "default"]
    assert pool.shape.runtime == pool.runtime
    assert "paddock_requests_total" in client.metrics()
    report = client.usage(["pool"], pool="none")
    assert (report.rows, (report.until - report.since).days) == ([], 1)
    assert client.openapi().startswith("openapi:")
    assert client.collect().referenced > 0


def test_a_guest_that_breaks_its_sandbox_is_blamed(client):
    with client.lease() as lease:
        with pytest.raises(paddock.SandboxFailedError) as raised:
            lease.exec("kill -9 1; sleep 900")
        assert (raised.value.fault, raised.value.retryable) == ("guest", False)
        lease.reset()
        assert lease.exec("true").ok


@pytest.mark.parametrize(
    ("misuse", "error", "says"),
    [
        (lambda client, lease: client.lease(tll=5), TypeError, "tll"),
        (lambda client, lease: client.lease(ttl=0), paddock.InvalidError, "ttl"),
        (lambda client, lease: client.lease(ttl=float("inf")), paddock.InvalidError, "finite"),
        (lambda client, lease: client.lease(egress="pypi.org"), TypeError, "list"),
        (lambda client, lease: client.lease(env={"A": 1}), paddock.InvalidError, "env"),
        (lambda client, lease: client.lease(pool="nowhere", wait=0), paddock.NotFoundError, "nowhere"),
        (lambda client, lease: client.lease(idempotency_key="a\r\nb: c"), paddock.InvalidError, "key"),
        (lambda client, lease: client.group(1000), paddock.UnsatisfiableError, "1000"),
        (lambda client, lease: client.release_leases({}), paddock.InvalidError, "at least one"),
        (lambda client, lease: client.release_leases({"a=b": "c"}), paddock.InvalidError, "a=b"),
        (lambda client, lease: client.build_template("x"), paddock.InvalidError, "exactly one"),
        (lambda client, lease: lease.end_session(".."), paddock.InvalidError, "not an id"),
        (lambda client, lease: lease.result("../../../pools"), paddock.NotFoundError, "no command"),
        (lambda client, lease: lease.exec(b"true"), TypeError, "list"),
        (lambda client, lease: lease.exec("\ud800"), paddock.InvalidError, "Unicode"),
        (lambda client, lease: lease.exec("cat", stdin=bytes(13 << 20)), paddock.TooLargeError, "16"),
        (lambda client, lease: lease.read_file("\ud800"), paddock.InvalidError, "Unicode"),
        (lambda client, lease: lease.read_file("x" * 70_000), paddock.InvalidError, "too long"),
        (lambda client, lease: lease.write_file("/x", None), TypeError, "NoneType"),
        (lambda client, lease: lease.write_file("/x", io.StringIO()), TypeError, "binary"),
        (lambda client, lease: lease.write_file("/etc", io.BytesIO(bytes(8 << 20))), paddock.InvalidError, "/etc"),
    ],
)
def test_misuse_is_named(client, lease, misuse, error, says):
    with pytest.raises(error, match=says):
        misuse(client, lease)
