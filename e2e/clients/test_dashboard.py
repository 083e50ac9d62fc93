"""The dashboard, in headless Chromium."""

import importlib
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox
from sdk_support import PATIENCE, eventually

import paddock

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'


@pytest.fixture(scope="module")
def playwright():
    root = Path(__file__).parents[2]
    sys.path.append(subprocess.check_output(["tools/run.sh", "where", "browser"], cwd=root, text=True).strip())
    module = importlib.import_module("playwright.sync_api")
    module.expect.set_options(timeout=PATIENCE * 1000)
    return module


@pytest.fixture(scope="module")
def expect(playwright):
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def client(cluster):
    with paddock.Client() as client:
        yield client


@pytest.fixture
def token(client):
    token = client.create_token("default", scopes=["read"])
    yield token
    client.revoke_token(token.id)


@pytest.fixture
def page(browser, cluster):
    """A tab at the allocator's address. It must report no error, and ask nothing of anyone else."""
    with browser.new_context(base_url=f"{cluster.addr}/dashboard/") as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, urls, errors = context.new_page(), [], []
        context.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: errors.append(f"{message.text} at {message.location['url']}"))
        page.goto("/")
        yield page
    # Chromium logs each reply that is no success, also those of the API that the page explains.
    assert [error for error in errors if not re.search(r"status of 40[014] .* at \S+/v1/", error)] == []
    assert [url for url in urls if not url.removeprefix("blob:").startswith(cluster.addr + "/") or "pdk_" in url] == []


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")


@pytest.fixture
def tab(page, token, expect):
    """The page, signed in with a token that can only read."""
    sign_in(page, token.secret)
    expect(page.get_by_role("region", name="Pools")).to_be_visible()
    return page


def test_only_a_good_token_shows_anything(page, client, token, expect):
    sign_in(page, "pdk_" + "0" * 40)
    expect(page.get_by_role("alert")).to_contain_text("refused")
    expect(page.get_by_role("main")).to_be_empty()

    sign_in(page, token.secret)
    expect(page.get_by_role("region", name="Nodes")).to_contain_text(client.nodes()[0].name)
    page.reload()
    expect(page.get_by_role("region", name="Pools")).to_contain_text("default")
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

    page.get_by_role("button", name="Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0
    revoked = client.create_token("default", scopes=["read"])
    sign_in(page, revoked.secret)
    expect(page.get_by_role("region", name="Pools")).to_be_visible()
    client.revoke_token(revoked.id)
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.get_by_role("main")).to_be_empty()


def test_pools_charts_and_leases_are_live(tab, client, expect):
    run = uuid.uuid4().hex
    leased = tab.get_by_role("region", name="Pools").locator('[data-key="default"] td:nth-child(3)')
    with client.lease(labels={"run": run, "n": "1"}) as first:
        first.exec("true")
        eventually(lambda: [leased.inner_text()] == [str(p.leased) for p in client.pools() if p.name == "default"], 0.2)
        expect(tab.get_by_role("img", name="exec latency")).to_be_visible()
        assert tab.locator('[data-key="exec"] path.calls').get_attribute("d")
        assert "exec" in [operation.name for operation in client.activity().operations]

        tab.get_by_role("link", name="Leases").click()
        tab.get_by_label("Filter by label").fill(f"run={run}")
        tab.keyboard.press("Enter")
        expect(tab.get_by_label(f"Remove run={run}")).to_be_visible()
        ids = tab.locator("tbody td:first-child")
        expect(ids).to_have_text([first.id])
        tab.get_by_role("link", name=first.id).focus()
        with client.lease(labels={"run": run, "n": "2"}) as second:
            expect(ids).to_have_text([second.id, first.id])
            expect(tab.get_by_role("link", name=first.id)).to_be_focused()
            tab.get_by_role("link", name="n=2", exact=True).click()
            expect(ids).to_have_text([second.id])
    tab.get_by_role("link", name="paused").click()
    expect(tab.get_by_text("No lease matches")).to_be_visible()

    tab.goto("#/leases/nosuchlease")
    expect(tab.get_by_text("there is no trajectory")).to_be_visible()


def test_a_timeline_and_its_forks_stay_text(tab, client, expect):
    with client.lease(labels={"note": MARKUP}) as root:
        root.write_file("/tmp/<b>", MARKUP + "\x1b[31m\x1b]0;title\a\u202egnp.exe")
        root.exec("cat '/tmp/<b>'; echo oops >&2; exit 3")
        root.exec("getent hosts refused.test")
        with root.fork(2) as children, children[0].fork(1) as [grandchild]:
            grandchild.grade(verify="cat '/tmp/<b>'; echo 0.75 >/logs/verifier/reward.txt")
    root.annotate(reward=0.25, labels={"judge": MARKUP})
    for lease in root, children[0]:
        eventually(lambda lease=lease: "children" in [record["kind"] for record in lease.trajectory()])

    # This is how a lease looks whose record Consul has dropped.
    tab.route(f"**/v1/leases/{root.id}", lambda route: route.fulfill(status=404, json={}))
    tab.get_by_label("Open a lease").fill(root.id)
    tab.keyboard.press("Enter")
    rows = tab.get_by_role("region", name="Timeline").get_by_role("listitem")
    failed = rows.filter(has_text="echo oops")
    expect(failed.get_by_label("stdout")).to_have_text(MARKUP + r"\x1b]0;title\x07\u202egnp.exe")
    expect(failed.get_by_label("stderr")).to_have_text("oops")
    expect(failed.locator(".status")).to_contain_text("exit 3")
    expect(rows.filter(has_text="connection").first).to_contain_text(re.compile("refused.test.*refused"))
    expect(tab.locator(".title")).to_contain_text(re.compile("ended · released.*reward 0.25"))
    expect(tab.get_by_role("region", name="Lease")).to_contain_text(f"note={MARKUP}")
    assert tab.evaluate("[window.ran, document.querySelector('main :is(img, script)')]") == [None, None]

    tab.get_by_role("button", name="Only failures").click()
    expect(rows.first).to_contain_text("exit 3")

    leaf = f'.tree > [data-key="{root.id}"] > ul > [data-key="{children[0].id}"] > ul > [data-key="{grandchild.id}"]'
    expect(tab.locator(leaf)).to_contain_text("0.75")
    tab.locator(leaf).get_by_role("link").click()
    expect(tab.locator(f"{leaf} > [aria-current]")).to_be_visible()
    expect(tab.locator(".tree a")).to_have_text([root.id, children[0].id, grandchild.id, children[1].id])
    graded = rows.filter(has_text="reward.txt")
    expect(graded.locator(".status")).to_contain_text("reward 0.75")
    expect(graded.get_by_label("stdout")).to_contain_text(MARKUP)


def test_a_long_trajectory_is_shown_a_page_at_a_time(tab, client, expect):
    with client.lease() as lease:
        for _ in range(3):
            lease.exec("yes $(printf %099d 0) | head -c 1000000; echo the end")
        for _ in range(196):
            lease.write_file("/tmp/x", "x")
    tab.goto(f"#/leases/{lease.id}")
    rows = tab.locator(".timeline li")
    expect(rows).to_have_count(200)
    expect(rows.nth(1)).to_contain_text(re.compile("only in the download.*the end", re.DOTALL))
    tab.get_by_role("button", name="Last").click()
    expect(rows).to_have_text([re.compile("ended · released")])
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download").click()
    assert download.value.path().stat().st_size > 3_000_000


SERVER = """
import http.server

class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 103 Early Hints\\r\\n\\r\\n")
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Security-Policy", "sandbox allow-scripts allow-same-origin")
        self.send_header("Cache-Control", "public, max-age=600")
        self.end_headers()
        self.wfile.write(b"<p>served</p><script>document.body.append(' and ran')</script>")

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Page).serve_forever()
"""


def test_a_sandboxs_page_runs_no_script_on_the_dashboards_origin(browser, cluster, client):
    sandbox = Sandbox.create()
    try:
        lease = client.attach(sandbox.sandbox_id)
        lease.start(["python3", "-c", SERVER])
        by_header = {"E2b-Sandbox-Id": lease.id, "E2b-Sandbox-Port": "8000"}
        by_header["X-Access-Token"] = sandbox._envd_access_token
        eventually(lambda: httpx.get(cluster.addr, headers=by_header, timeout=PATIENCE).is_success)
        # A browser sends no such headers, but a proxy in front of the allocator may add them.
        for url, headers in (lease.url(8000), dict(client.headers)), (f"{cluster.addr}/dashboard/", by_header):
            with browser.new_context(extra_http_headers=headers) as context:
                page = context.new_page()
                reply = page.goto(url, timeout=PATIENCE * 1000)
                assert page.evaluate("[document.body.innerText.trim(), origin]") == ["served", "null"]
        assert reply.headers["cache-control"] == "no-store"
    finally:
        sandbox.kill()
