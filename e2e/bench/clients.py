"""Times commands for clients.go: one for each line of input, which names the client to use."""

import asyncio
import sys
import time

import e2b

import paddock

NOOP = ["sh", "-c", "true"]


async def main(lease_id: str) -> None:
    blocking = paddock.Client(retry_for=0).attach(lease_id)
    concurrent = await paddock.AsyncClient(retry_for=0).attach(lease_id)
    sandbox = e2b.Sandbox.connect(lease_id, timeout=3600)
    for line in sys.stdin:
        began = time.perf_counter()
        match line.strip():
            case "blocking":
                code = blocking.exec(NOOP).exit_code
            case "asyncio":
                code = (await concurrent.exec(NOOP)).exit_code
            case "e2b":
                code = sandbox.commands.run("true", user="root").exit_code
            case other:
                sys.exit(f"there is no client {other!r}")
        elapsed = time.perf_counter() - began
        if code != 0:
            sys.exit(f"the command exited with {code}")
        print(elapsed * 1000, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
