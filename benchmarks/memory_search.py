"""How often the search runs out of memory on simulated machines, and what it ends with.

python benchmarks/memory_search.py [SEEDS]
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from simulation.lab import simulate
from simulation.scenarios import SCENARIOS
from simulation.shapes import write_shape
from tuner.llamacpp.model import read_model
from tuner.records import Status


def one_run(scenario, model, seed):
    machine = scenario.machine(model, seed)
    outcome, lab = simulate(model, machine, seed=seed)
    statuses = [trial.status for trial in lab.trials]
    deep = machine.vram_mib(outcome.boots[0].params, machine.ctx) if outcome else {}
    return {
        "boots": len(statuses),
        "oom": statuses.count(Status.OOM),
        "over_limit": statuses.count(Status.OVER_LIMIT),
        "no FINAL": outcome is None,
        "FINAL dies at depth": any(mib > machine.cards[c].total_mib for c, mib in deep.items()),
    }


def main(seeds):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, scenario in SCENARIOS.items():
            model = read_model(write_shape(Path(folder, "model.gguf"), scenario.shape))
            rows += [{"machine": name, **one_run(scenario, model, seed)} for seed in range(seeds)]
    totals = pd.DataFrame(rows).groupby("machine", sort=False).sum()
    totals["oom share"] = (totals["oom"] / totals["boots"]).map("{:.1%}".format)
    print(f"Simulated, {seeds} seeds for each machine\n{totals.to_string()}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
