"""What the clients do when the network breaks, or leads to the wrong place."""

import asyncio
import http.server
import io
import os
import random
import socket
import ssl
import subprocess
import threading
import uuid

import pytest
from sdk_support import FLAVOURS, Wire, eventually, open_client

import paddock

DATA = random.Random(0).randbytes(1 << 20)


@pytest.fixture(scope="module", params=FLAVOURS)
def flavour(request):
    return request.param


@pytest.fixture(scope="module")
def wire(cluster):
    with Wire(cluster.addr) as wire:
        yield wire


@pytest.fixture(scope="module")
def client(flavour, wire):
    with open_client(flavour, wire.addr, retry_for=600) as client:
        yield client


@pytest.fixture(scope="module")
def lease(client):
    # The long TTL keeps renewals off the wire.
    with client.lease(ttl=86400) as lease:
        yield lease


@pytest.fixture
def cut(wire):
    """Breaks the next reply, and checks after the test that each break took place."""
    expected = wire.cuts

    def cut(after=0):
        nonlocal expected
        expected += 1
        wire.cut(after)

    yield cut
    assert wire.cuts == expected


@pytest.mark.parametrize("after", [0, 20, 200], ids=["no reply", "in the headers", "in the body"])
def test_a_command_runs_once(lease, cut, after):
    file = uuid.uuid4().hex
    cut(after)
    assert lease.exec(f"echo ran >> /tmp/{file}; cat /tmp/{file}").stdout == "ran\n"


def test_leases_resets_and_processes_are_made_once(client, cut):
    labels = {"run": uuid.uuid4().hex}
    cut()
    with client.lease(labels=labels, ttl=86400) as lease:
        assert [found.id for found in client.leases(labels)] == [lease.id]
        cut()
        assert lease.reset().step == 1
        cut()
        process = lease.start(["sleep", "900"])
        assert [found.id for found in lease.processes()] == [process.id]
        cut()


def test_transfers_start_again(lease, cut):
    source = io.BytesIO(b"skipped" + DATA)
    source.seek(7)
    cut()
    lease.write_file("/tmp/data", source)
    cut(len(DATA) // 2)
    assert lease.read_file("/tmp/data") == DATA


def test_what_cannot_be_repeated_fails(lease, cut):
    class Pipe(io.BytesIO):
        def seek(self, *where):
            raise io.UnsupportedOperation("seek")

    cut()
    with pytest.raises(paddock.UnavailableError):
        lease.write_file("/tmp/piped", Pipe(DATA))
    cut(len(DATA) // 2)
    with pytest.raises(paddock.UnavailableError):
        lease.read_archive("/tmp/piped", Pipe())

    cat = lease.start(["cat"], open_stdin=True)
    cut()
    with pytest.raises(paddock.UnavailableError) as raised:
        cat.write("once", close=True)
    assert raised.value.fault == "platform"
    assert [piece.data for piece in cat.output()] == [b"once"]


def test_output_goes_on_at_the_same_byte(lease, cut):
    process = lease.start("seq 60000; seq 60000 >&2")
    process.wait()
    cut(500_000)
    streams = {"stdout": b"", "stderr": b""}
    for piece in process.output():
        streams[piece.stream] += piece.data
    assert set(streams.values()) == {b"".join(b"%d\n" % n for n in range(1, 60001))}


def test_a_build_is_joined_again(client, cut):
    name = uuid.uuid4().hex
    cut(150)
    assert client.build_template(name, from_template="base", env={"A": name}).name == name
    client.delete_template(name)


def test_an_outage_is_waited_out(lease, wire):
    def recover(before):
        eventually(lambda: wire.accepted > before + 2)
        wire.down = False

    wire.down = True
    threading.Thread(target=recover, args=(wire.accepted,)).start()
    assert lease.exec("echo back").stdout == "back\n"


def test_a_failed_release_keeps_the_outcome_and_is_tried_again(flavour, cluster, caplog):
    with Wire(cluster.addr) as wire, open_client(flavour, wire.addr, retry_for=0.05) as client:
        with client.lease(ttl=86400) as lease:
            wire.down = True
            with pytest.raises(paddock.UnavailableError) as raised:
                lease.exec("true")
            assert (raised.value.fault, raised.value.retryable) == ("platform", True)
        assert f"cannot release lease {lease.id}" in caplog.text
        wire.down = False
        eventually(lambda: lease.refresh().reason == "released")


def test_a_wrong_address_or_token_fails_at_once(flavour, cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            open_client(flavour, f"127.0.0.1:{closed.getsockname()[1]}", retry_for=float("inf")) as client,
            pytest.raises(paddock.UnavailableError, match="is the address right"),
        ):
            client.pools()
    with open_client(flavour, token="pdk_" + "0" * 40) as client, pytest.raises(paddock.UnauthorizedError):
        client.pools()


async def test_a_loop_that_stalls_while_connecting_fails_no_call(cluster, monkeypatch):
    monkeypatch.setattr("paddock._async.http._CONNECT_SECONDS", 0)
    async with paddock.AsyncClient(retry_for=600) as client:
        call = asyncio.create_task(client.pools())
        await asyncio.wait([call], timeout=0.1)
        client._http.extensions["timeout"]["connect"] = None
        assert await call


@pytest.mark.parametrize("addr", ["", "ftp://h", "http://", "http://h:port", "h:70000", "http://u@h", "http://h?q"])
def test_a_malformed_address_is_refused(addr):
    with pytest.raises(paddock.InvalidError, match="address"):
        paddock.Client(addr, "token")


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (200, b"<html>", paddock.InvalidError),
        (200, b'{"pools": [{}]}', paddock.InvalidError),
        (302, b"", paddock.InvalidError),
        (404, b'{"error": "no"}', paddock.InvalidError),
        (502, b"Bad Gateway", paddock.UnavailableError),
    ],
)
def test_another_servers_reply_is_the_platforms_fault(status, body, error):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(error, match="not one of Paddock's") as raised:
            paddock.Client(f"127.0.0.1:{server.server_port}", "token", retry_for=0).pools()
    assert raised.value.fault == "platform"


def test_https(flavour, cluster, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True, env={"PATH": os.environ["PATH"]})
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with Wire(cluster.addr, tls) as wire:
        with open_client(flavour, wire.addr, ca_file=cert) as client:
            assert client.pools()
        with open_client(flavour, wire.addr) as client, pytest.raises(paddock.UnavailableError, match="CERTIFICATE"):
            client.pools()
        monkeypatch.setenv("PADDOCK_CA_FILE", str(cert))
        with open_client(flavour, wire.addr) as client:
            assert client.own_tenant().name == "default"
