"""Trains the policy of policy.py by GRPO, with rewards from sandboxes, and plots the reward."""

import argparse
import asyncio
import statistics
import sys
from collections.abc import Callable
from typing import Any

import httpx
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import paddock

# Each prompt, and the right output for a list of numbers. The policy never sees the latter.
TASKS: dict[str, Callable[[list[int]], list[int]]] = {
    "smallest one": lambda numbers: [min(numbers)],
    "smallest three": lambda numbers: sorted(numbers)[:3],
    "largest three": lambda numbers: sorted(numbers, reverse=True)[:3],
    "largest first, distinct": lambda numbers: sorted(set(numbers), reverse=True),
}
# Repeats and mixed lengths, so that only the right pipeline gives the right outputs.
INPUTS = [[42, 7, 350, 42, 7, 350, 100], [9, 61, 9, 500, 61]]
GROUP = 8


def lines(numbers: list[int]) -> str:
    return "".join(f"{n}\n" for n in numbers)


async def score(lease: paddock.AsyncLease, prompt: str, commands: list[str]) -> float | None:
    """Returns the reward of one episode, or None if Paddock was at fault."""
    try:
        await lease.write_file("/work/answer.sh", " | ".join(commands))
    except paddock.PaddockError as error:
        if error.fault == "platform":
            return None
        # Any other error is the policy's failed step, and the episode is graded all the same.

    cases = [paddock.Case(stdin=lines(numbers), stdout=lines(TASKS[prompt](numbers))) for numbers in INPUTS]
    # The episode is over, so the grade needs no copy of its sandbox.
    grade = await lease.grade(run="sh /work/answer.sh", cases=cases, in_place=True)
    if grade.status == "invalid_task":
        raise ValueError(f"the task {prompt!r} cannot be graded: {grade.error}")
    return grade.reward


async def call(policy: httpx.AsyncClient, route: str, **body: Any) -> Any:
    return (await policy.post(route, json=body)).raise_for_status().json()


async def run_group(client: paddock.AsyncClient, policy: httpx.AsyncClient, prompt: str) -> list[dict[str, Any]]:
    """Tries one prompt GROUP times, each in a sandbox of its own, and compares the tries with each other."""
    completions = (await call(policy, "/sample", prompt=prompt, count=GROUP))["completions"]
    async with await client.group(GROUP, egress=[]) as leases:
        tries = zip(leases, completions, strict=True)
        rewards = await asyncio.gather(*(score(lease, prompt, c["commands"]) for lease, c in tries))
    scored = [(c, reward) for c, reward in zip(completions, rewards, strict=True) if reward is not None]
    if not scored:
        return []
    mean, spread = statistics.fmean(r for _, r in scored), statistics.pstdev(r for _, r in scored)
    return [{**c, "prompt": prompt, "reward": r, "advantage": (r - mean) / (spread or 1)} for c, r in scored]


async def train(policy_addr: str, steps: int) -> dict[int, float]:
    """Returns the mean reward of each step."""
    curve = {}
    async with paddock.AsyncClient() as client, httpx.AsyncClient(base_url=policy_addr, timeout=60) as policy:
        for step in range(1, steps + 1):
            episodes = []
            for prompt in TASKS:
                episodes += await run_group(client, policy, prompt)
            if episodes:
                await call(policy, "/update", episodes=episodes)
                curve[step] = statistics.fmean(episode["reward"] for episode in episodes)
                print(f"step {step}: reward {curve[step]:.2f} over {len(episodes)} episodes", flush=True)
    return curve


def plot(curve: dict[int, float], path: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), marker="o")
    axes.set(xlabel=f"Step, of {GROUP * len(TASKS)} episodes", ylabel="Mean reward", ylim=(0, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="http://127.0.0.1:8471", help="the address that policy.py printed")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--plot", default="reward.png", help="where to write the curve")
    arguments = parser.parse_args()
    try:
        plot(asyncio.run(train(arguments.policy, arguments.steps)), arguments.plot)
    except httpx.TransportError as error:
        sys.exit(f"No policy answers at {arguments.policy} ({error}); start policy.py first.")
    except paddock.PaddockError as error:
        sys.exit(f"Paddock: {error}")
    print(f"Wrote {arguments.plot}")
