"""Proving that a configuration survives a full context, and stepping back if it does not."""

from itertools import chain

from tuner.records import Phase, Status, Trial
from tuner.search import schedule
from tuner.search.lab import Lab, Problem
from tuner.search.labels import label_of
from tuner.search.openings import trades
from tuner.search.screening import objection
from tuner.search.standings import Standings

_MOST_PROOFS_WHILE_STEPPING_BACK = 8


def prove(problem: Problem, lab: Lab, trial: Trial) -> bool:
    """False if the configuration fails at full context. A proof that is skipped has not failed."""
    if not schedule.wants_proof(problem) or proof_of(problem, lab, trial):
        return True
    # Once one has failed, the next is too likely to fail as well to be emitted unproven.
    if lab.seconds_left() < schedule.proof_s(problem, trial) and not _failed_proofs(lab):
        return True
    return lab.run(trial, Phase.VALIDATE, trial.label).status is Status.OK


def proof_of(problem: Problem, lab: Lab, trial: Trial) -> Trial | None:
    identity = problem.grid.identity
    proofs = (t for t in lab.trials if t.phase is Phase.VALIDATE and t.status is Status.OK)
    return next((t for t in proofs if identity(t.params) == identity(trial.params)), None)


def standings_at_depth(problem: Problem, lab: Lab) -> Standings:
    """Without the configurations that a failed proof has shown to be too large as well."""
    if not _failed_proofs(lab):
        return Standings(problem, lab.trials)
    problem.planner.learn(lab.trials)

    def may_fit(trial: Trial) -> bool:
        proven = proof_of(problem, lab, trial) is not None
        return proven or problem.planner.assess(trial.params, trial.choices).worth_a_boot

    return Standings(problem, lab.trials, may_fit)


def step_back(problem: Problem, lab: Lab) -> bool:
    """Place what last ran out of memory at depth again, with what that taught. False if done."""
    failed = _failed_proofs(lab)
    proofs = sum(trial.phase is Phase.VALIDATE for trial in lab.trials)
    if not failed or proofs >= _MOST_PROOFS_WHILE_STEPPING_BACK:
        return False
    grid, leader = problem.grid, standings_at_depth(problem, lab).leader
    if (
        leader
        and proof_of(problem, lab, leader)
        and lab.seconds_left() < schedule.proof_s(problem, leader)
    ):
        return False
    centre = grid.around(failed[-1].choices)
    leaner = (grid.settle({**centre, **move}) for move in trades(problem, centre)[:1])
    for choices in chain([failed[-1].choices], filter(None, leaner)):
        plan = problem.planner.place(choices)
        if not objection(plan, grid, lab.trials, leader):
            lab.run(plan, Phase.VALIDATE, label_of(plan, grid))
            return True
    return False


def _failed_proofs(lab: Lab) -> list[Trial]:
    return [t for t in lab.trials if t.phase is Phase.VALIDATE and t.status.lacked_memory]
