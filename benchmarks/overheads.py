"""How long tune itself takes over the things that must feel instant.

python benchmarks/overheads.py
"""

import subprocess
import sys
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from simulation.lab import problem_for
from simulation.scenarios import RTX_3060, RTX_4070_LAPTOP, RTX_4090
from simulation.shapes import MOE_30B, write_shape
from support.models import write_tiny_model
from tuner.llamacpp.model import read_model
from tuner.search.openings import baseline_plan, openings
from tuner.space.files import load_preset


def report(what, action, target_s):
    seconds = median(timeit.repeat(action, number=1, repeat=9))
    print(f"{what}: {seconds:.3f} s (target {target_s} s)")


def plan_every_opening(model):
    cards = [RTX_4090, RTX_3060, RTX_4070_LAPTOP, RTX_3060] * 2
    problem, _ = problem_for(model, cards, 64 * 1024, load_preset("moe-offload"), ram_mib=2**20)
    return list(openings(problem, [], baseline_plan(problem)))


def main(folder):
    command = [Path(sys.executable).with_name("tune"), "--help"]
    report("tune --help", lambda: subprocess.run(command, capture_output=True, check=True), 0.3)

    wordy = write_tiny_model(folder / "wordy.gguf", extra_tokens=250_000)
    report("header with 250k tokens and 250k merges", lambda: read_model(wordy), 0.3)

    deep = read_model(write_shape(folder / "deep.gguf", replace(MOE_30B, layers=100, experts=512)))
    count = len(plan_every_opening(deep))
    report(f"{count} openings, 8 GPUs, 100 layers", lambda: plan_every_opening(deep), 5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
