"""The f16 output that candidates are compared with."""

from collections.abc import Sequence

from tuner.records import Phase, Probe, Status, Trial
from tuner.runners import Orders
from tuner.search.lab import Errand, Lab, Problem
from tuner.search.labels import REFERENCE
from tuner.space.knobs import AUTO, BUILTINS

_MARGIN = 256
_KEPT = ("t", "tb", "loadMode")


def reference_for(problem: Problem, lab: Lab, tokens: int, like: Trial) -> Probe | None:
    """From the plainest configuration there is, with no more context than the text needs.

    In a retune it must itself agree with the last good build's, or it would fail sound candidates.
    """
    last_build = problem.last_build
    taken = [trial for trial in lab.trials if trial.phase is Phase.REFERENCE]
    ctx = min(tokens + _MARGIN, problem.job.ctx)
    if not (same := [trial for trial in taken if int(trial.params["ctx"]) >= ctx]):
        grid = problem.grid
        # The user's own flags stay, since one such as RoPE scaling changes the answers on purpose.
        kept = {k: v for k, v in grid.stock.items() if k not in BUILTINS or k in _KEPT}
        thinning = {"nCpuMoe": AUTO} if "nCpuMoe" in grid.stock else {}
        plain = grid.settle({**kept, **thinning, "devices": like.params.get("devices"), "ctx": ctx})
        assert plain
        problem.planner.learn(lab.trials)
        plan = problem.planner.place(plain)
        orders = Orders(
            timed=False, probe_tokens=tokens, last_build=last_build, max_kl=problem.settings.max_kl
        )
        errand = Errand(plan, Phase.REFERENCE, REFERENCE, orders)
        same = [lab.run(errand)] if plan.worth_a_boot else []
    if sound := sound_reference(same[:1]):
        return sound.probe
    fallback = "against the last good build's" if last_build else "for garbage only"
    lab.listener.warn(f"No sound f16 reference could be taken: output is checked {fallback}.")
    return None


def sound_reference(trials: Sequence[Trial]) -> Trial | None:
    sound = (trial for trial in reversed(trials) if trial.status is not Status.BAD_OUTPUT)
    return next((trial for trial in sound if trial.probe), None)
