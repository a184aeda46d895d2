"""How long tune itself takes over the things that must feel instant.

python benchmarks/overheads.py
"""

import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from simulation.lab import lab_for, problem_for
from simulation.scenarios import RTX_3060, RTX_4070_LAPTOP, RTX_4090, SCENARIOS
from simulation.shapes import HYBRID_MOE_35B, MOE_30B, write_shape
from support.models import write_tiny_model
from tuner.llamacpp.model import read_model
from tuner.search.explore import explore
from tuner.search.openings import Openings, baseline_plan
from tuner.search.standings import Standings
from tuner.space.files import load_preset
from tuner.space.knobs import Knob
from tuner.store.files import append_trial, replace_file
from tuner.store.results import ResultsLog


def report(what, action, target_s):
    seconds = median(timeit.repeat(action, number=1, repeat=9))
    print(f"{what}: {seconds:.3f} s (target {target_s} s)")


def plan_every_opening(model):
    cards = [RTX_4090, RTX_3060, RTX_4070_LAPTOP, RTX_3060] * 2
    problem, _ = problem_for(model, cards, 64 * 1024, load_preset("moe-offload"), ram_mib=2**20)
    return list(Openings(problem, Standings(problem, []), baseline_plan(problem)).likely())


def seconds_per_trial(model, folder):
    """Choosing a trial and saving it, in a simulated search that explores for 500 boots."""
    wide = {"poll": Knob("poll", tuple(range(101)), "", flag="--poll")}
    machine = SCENARIOS["two 12 GB cards"].machine(model)
    lab = lab_for(model, machine, space=load_preset("multi-gpu") | wide, trials=1100)
    boot, log, times = lab.run, ResultsLog([lab.problem.job]), []

    def run_and_save(*arguments):
        trial = boot(*arguments)
        append_trial(folder / "trials.jsonl", trial)
        replace_file(folder / "results.json", log.text(lab.trials, []))
        times.append(time.monotonic())
        if len(times) > 510:
            lab.budget_s = 0
        return trial

    lab.run = run_and_save
    explore(lab.problem, lab)
    return {count: (times[count + 10] - times[count - 10]) / 20 for count in (50, 500)}


def main(folder):
    command = [Path(sys.executable).with_name("tune"), "--help"]
    report("tune --help", lambda: subprocess.run(command, capture_output=True, check=True), 0.3)

    wordy = write_tiny_model(folder / "wordy.gguf", extra_tokens=250_000)
    report("header with 250k tokens and 250k merges", lambda: read_model(wordy), 0.3)

    deep = read_model(write_shape(folder / "deep.gguf", replace(MOE_30B, layers=100, experts=512)))
    count = len(plan_every_opening(deep))
    report(f"{count} openings, 8 GPUs, 100 layers", lambda: plan_every_opening(deep), 5)

    hybrid = read_model(write_shape(folder / "hybrid.gguf", HYBRID_MOE_35B))
    for count, seconds in seconds_per_trial(hybrid, folder).items():
        print(f"between boots, at trial {count}: {seconds:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
