import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/grpo"


def test_the_policy_learns(cluster, tmp_path):
    serve = [sys.executable, EXAMPLE / "policy.py", "--port=0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as policy:
        try:
            train = [sys.executable, EXAMPLE / "train.py", "--steps=3", "--policy", policy.stdout.readline().strip()]
            printed = subprocess.check_output(train, cwd=tmp_path, text=True, timeout=600)
        finally:
            policy.terminate()
    curve = [float(reward) for reward in re.findall(r"reward ([\d.]+) over 32 episodes", printed)]
    assert len(curve) == 3, printed
    # The seeds are fixed, and chance scores 1 in 12.
    assert curve[0] < 0.1 and curve[-1] > 0.25, printed
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
