"""Template builds, through E2B's Python SDK."""

import hashlib
import http.server
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file
from e2b_support import another_allocator, out, raw, until

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def name():
    name = f"e2b-{uuid.uuid4().hex}"
    yield name
    Template.delete(name)


def tar_of(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


@pytest.fixture(scope="module")
def image():
    """An image in a registry on loopback, with a few of this host's programs and no account but root."""
    files = {
        "etc/passwd": b"root:x:0:0::/root:/bin/bash\n",
        "etc/group": b"root:x:0:\n",
        "work/hello": b"from the image",
    }
    for program in "bash", "sh", "cat", "chmod", "chown", "cut", "find", "grep", "id", "mkdir":
        path = shutil.which(program)
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", path], text=True))
        for source, target in (path, f"bin/{program}"), *((library, library[1:]) for library in libraries):
            with open(source, "rb") as file:
                files[target] = file.read()
    blobs = {}

    def blob(kind, content):
        digest = "sha256:" + hashlib.sha256(content).hexdigest()
        blobs[digest] = content
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(content)}

    layer = blob("layer.v1.tar", tar_of(files))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"WorkingDir": "/work", "Env": ["PATH=/bin", "FLAVOUR=small"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", json.dumps(config).encode()), "layers": [layer]}
    blobs.update({"": b"{}", "v1": json.dumps(manifest).encode()})

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = blobs.get(self.path.rpartition("/")[2])
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            self.wfile.write(content or b"")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}/small:v1"
        server.shutdown()


def test_the_page(run_snippets, capsys):
    run_snippets("docs/guides/e2b.md")
    assert "hello\nworld" in capsys.readouterr().out
    assert Template.delete("greeter")


def test_every_kind_of_step(tmp_path, name):
    for path in "src/a.txt", "src/sub/.b", "one $x.conf", "docs/c.md", "docs/deep/d.md", "docs/e.txt":
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{path} of {name}")
    (tmp_path / "src/link").symlink_to("a.txt")
    odd = "two\nlines, \"quotes\", 'more', \\ and `no` $(command)"
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .set_envs({"ODD": odd, "PATH": "$HOME/tools:$PATH", "APP": "/app"})
        .set_workdir("$APP")
        .copy("src", ".")
        .copy("one $x.conf", "etc/renamed", user="root", mode=0o600)
        .copy("docs/**/*.md", "notes")
        .run_cmd('cat > built <<END\n$(whoami) $PWD ${PATH%%:*}\nEND\nshopt -q login_shell && echo "in the log"')
        .set_user("builder")
        .set_start_cmd("whoami > ~/started; sleep 9999", wait_for_file("/home/builder/started"))
    )
    log = []
    Template.build(template, name, memory_mb=1 << 20, on_build_logs=log.append)
    messages = [entry.message for entry in log]
    assert "in the log" in messages
    assert "[3/7] COPY src ." in messages
    assert ["paddock.pool" in entry.message for entry in log if entry.level == "warn"] == [True]

    with Sandbox.create(name) as sandbox:
        assert out(sandbox, 'echo "$(whoami) $PWD $ODD"') == f"builder /app {odd}"
        assert out(sandbox, "cat built ~/started; pgrep -cx sleep") == "user /app /home/user/tools\nbuilder\n1"
        assert sorted(out(sandbox, "find . ! -type d -printf '%P %u %y\\n'").splitlines()) == [
            "a.txt user f",
            "built user f",
            "etc/renamed root f",
            "link user l",
            "notes/c.md user f",
            "notes/deep/d.md user f",
            "sub/.b user f",
        ]
        assert out(sandbox, "stat -c %a etc/renamed; cat etc/renamed", user="root") == f"600\none $x.conf of {name}"

    log.clear()
    Template.build(template, name, on_build_logs=log.append)
    assert not [entry for entry in log if entry.message == "in the log" or entry.message.startswith("Uploaded")]


def test_an_image_gets_a_user_and_tags_follow_builds(cluster, image, name):
    def build(text, ref, **options):
        return Template.build(Template().from_dockerfile(f"FROM {image}\nENV TEXT={text}"), ref, **options)

    def text_in(ref):
        with Sandbox.create(ref) as sandbox:
            return out(sandbox, "echo $TEXT $FLAVOUR $(id -un) $PWD; : > /code/a > /usr/local/a > ~/a")

    def tags():
        return {tag.tag: str(tag.build_id) for tag in Template.get_tags(name)}

    assert not Template.exists(name)
    with pytest.raises(SandboxException, match="404"):
        tags()
    with ThreadPoolExecutor() as threads:  # as the parallel trials of one task do
        first, _, _ = threads.map(lambda _: build("first", f"{name}:v1", tags=["stable"]), range(3))
    assert Template.exists(name)
    assert not Template.exists(f"{name}:v2")
    before = tags()
    assert before.keys() == {"v1", "stable"}

    second = build("second", f"{name}:v1")
    Template.assign_tags(f"{name}:{second.build_id}", "default")
    Template.remove_tags(name, "stable")
    assert tags().keys() == {"v1", "default"}
    assert text_in(name) == "second small user /home/user"
    assert text_in(f"{name}:{first.build_id}") == text_in(f"{name}:{before['v1']}") == "first small user /home/user"
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(f"{name}:{uuid.uuid4()}")

    Template.build(Template().from_image(image), name)
    assert text_in(name) == "small user /work"
    assert Template.delete(name)
    assert not Template.exists(name)


def test_an_image_from_metadata(cluster, image):
    with another_allocator(cluster, "--e2b-image-key=trainer/image") as (_, there):
        for key, options in ("paddock.image", {}), ("trainer/image", there):
            with Sandbox.create(metadata={key: image}, **options) as sandbox:
                assert out(sandbox, "id -un; cat hello") == "root\nfrom the image"
    with pytest.raises(SandboxException, match=r"400.*small:absent"):
        Sandbox.create(metadata={"paddock.image": image.replace(":v1", ":absent")})


def test_a_failure_names_its_step_and_keeps_the_end_of_a_long_log(name):
    # This is under the 2 MiB that an allocator buffers, past which a slow reader skips part of the log.
    noise = "seq 200000; head -c 700000 /dev/zero | tr '\\0' '\\1'; printf '\\n\\377last words'; exit 3"
    build = Template.build_in_background(Template().from_template("base").set_envs({"A": "b"}).run_cmd(noise), name)
    messages = []

    def ended():
        status = Template.get_build_status(build, logs_offset=len(messages))
        messages.extend(entry.message for entry in status.log_entries)
        return status if status.status != "building" else None

    status = until(ended)
    assert (status.status, status.reason.step) == ("error", "2")
    assert re.search(r"step 2: .*exit code 3", status.reason.message)
    numbers = [int(message) for message in messages if message.isdigit()]
    assert numbers == sorted(set(numbers))
    assert (numbers[0], numbers[-1], messages[-1]) == (1, 200000, "\ufffdlast words")
    assert len(messages) < 2000
    assert not Template.exists(name)


def test_any_allocator_tells_of_a_build_and_of_its_allocators_end(cluster, name):
    template = Template().from_template("base").run_cmd(f"echo {name}; sleep 9999")
    with another_allocator(cluster) as (_, there):
        build = Template.build_in_background(template, name, api_url=there["api_url"])
        until(lambda: name in [entry.message for entry in Template.get_build_status(build).log_entries])
        assert Template.get_build_status(build).status == "building"
    status = until(lambda: (status := Template.get_build_status(build)).status == "error" and status)
    assert "build again" in status.reason.message


def test_refusals(name):
    with pytest.raises(BuildException, match="login in a build is not supported"):
        Template.build(Template().from_image("127.0.0.1:1/private", username="a", password="b"), name)
    with pytest.raises(BuildException, match='no template "absent"'):
        Template.build(Template().from_template("absent"), name)
    with pytest.raises(BuildException, match="name"):
        Template.build(Template().from_template("base"), "not a name")

    with raw() as client:
        build = client.post("/v3/templates", json={"name": name}).json()["buildID"]
        files = hashlib.sha256(name.encode()).hexdigest()
        url = client.get(f"/templates/{name}/files/{files}").json()["url"]
        good = tar_of({"a": b"a"})
        assert httpx.put(url.replace(files, "0" * 64, 1), content=good).status_code == 401
        assert httpx.put(url.partition("?")[0], content=good).status_code == 401
        for bad in b"not a tar" * 100, tar_of({"../outside": b"a"}):
            assert httpx.put(url, content=bad, timeout=300).status_code == 400

        copy = {"type": "COPY", "args": ["a", "/a"], "filesHash": files}
        for step, status in (copy, 404), ({"type": "EXPOSE", "args": ["80"]}, 400), ({"type": "RUN"}, 400):
            reply = client.post(f"/v2/templates/{name}/builds/{build}", json={"fromTemplate": "base", "steps": [step]})
            assert (reply.status_code, "step 1" in reply.json()["message"]) == (status, True)
        assert client.get(f"/templates/{name}/builds/{build}/status").json()["status"] == "waiting"
        assert client.get(f"/templates/other/builds/{build}/status").status_code == 404
