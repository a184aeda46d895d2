"""Random search and stock TPE, given the same knobs and left to find the placement themselves."""

import optuna

from tuner.records import Candidate, Estimate, Phase, Status
from tuner.search.lab import Errand
from tuner.space.layers import format_shares

SAMPLERS = {"random": optuna.samplers.RandomSampler, "TPE": optuna.samplers.TPESampler}
_NO_ESTIMATE = Estimate(gpus=[], host=0, offloaded=0)


def boots_of(name, lab, seed):
    """Yields each trial. An invalid point costs no boot, and a failure scores zero."""
    study = optuna.create_study(direction="maximize", sampler=SAMPLERS[name](seed=seed))
    while True:
        handle = study.ask()
        if (params := _suggest(handle, lab.problem.grid)) is None:
            study.tell(handle, 0)
            continue
        candidate = Candidate(
            params=params, choices={}, estimate=_NO_ESTIMATE, predicted_vram_mib=[]
        )
        trial = lab.run(Errand(candidate, Phase.SEARCH, name))
        study.tell(handle, trial.decode_tps if trial.status is Status.OK else 0)
        yield trial


def _suggest(handle, grid):
    """They have no output check, so they are spared the one KV type that would fail it."""
    setting = grid.setting
    point = {
        name: handle.suggest_categorical(name, [value for value in values if value != "q4_0"])
        for name, values in grid.choices.items()
        if name not in ("tensorSplit", "nCpuFfn", "moeCacheMib")
    }
    point["ngl"] = 999 if setting.gpus else 0
    if "nCpuFfn" in grid.choices:
        point["nCpuFfn"] = handle.suggest_int("nCpuFfn", 0, setting.layers)
    if "q4_0" in grid.choices["ctk"] and setting.has_experts:
        point["nCpuMoe"] = handle.suggest_int("nCpuMoe", 0, setting.layers)
    if len(setting.gpus) == 2:
        first = handle.suggest_int("first", 1, setting.layers)
        point["tensorSplit"] = format_shares([first, setting.layers + 1 - first])
    return grid.settle(point)
