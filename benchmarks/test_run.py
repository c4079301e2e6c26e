"""What `pystate run` adds to the time of a script."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("scripts.py")
# Each script has a name in the table, a number of turns, and a target.
SCRIPTS = {
    "llama": ("launch-bound Llama with clipping", 1000, 1.07),
    "ppo": ("stable-baselines3's PPO on CartPole", 12, 1.4),
    "actions": ("a loop that mostly samples actions", 100, 1.4),
}


def timed_pairs(script, turns, flags, folder):
    """Two processes take turns in random order. The first, which opens the watch, is left out."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = partial(subprocess.Popen, text=True, cwd=folder, **pipes)
    ours = start([sys.executable, "-m", "pystate", "run", *flags, SCRIPT, script])
    with ours, start([sys.executable, SCRIPT, script]) as bare:
        pairs, order = [], random.Random(0)
        for _ in range(turns):
            seconds = {}
            for side in order.sample([ours, bare], 2):
                print(file=side.stdin, flush=True)
                seconds[side] = float(side.stdout.readline())
            pairs.append((1, seconds[ours], seconds[bare]))
        (our_weights, said), (bare_weights, _) = ours.communicate(), bare.communicate()
    assert (our_weights, "pystate: watching" in said) == (bare_weights, True)
    return pairs[1:]


@pytest.mark.parametrize(
    ("script", "has_tape"),
    [("llama", True), ("ppo", True), ("ppo", False), ("actions", True), ("actions", False)],
)
def test_a_script(race_in_pairs, benchmark, script, has_tape, tmp_path):
    name, turns, target = SCRIPTS[script]
    flags = [] if has_tape else ["--no-tape"]
    pairs = partial(timed_pairs, script, 2 if benchmark.disabled else turns, flags, tmp_path)
    work = " ".join(["pystate run", *flags]) + f", {name}"
    race_in_pairs(work, "no monitor", pairs, at_most=target if has_tape else None)
