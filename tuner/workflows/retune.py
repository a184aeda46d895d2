"""After an upgrade: the settings that are best now, or word that nothing has changed."""

from tuner.errors import BadInput
from tuner.llamacpp.build import find_server
from tuner.progress import Listener
from tuner.records import Retuned, RetuneVerdict
from tuner.store.stored import StoredRun, read_run
from tuner.workflows.changes import changes_in
from tuner.workflows.request import RetuneRequest


def retune(request: RetuneRequest, listener: Listener) -> Retuned:
    run = read_run(request.run)
    check_retunable(run)
    if not (finals := run.finals()):
        raise BadInput(f"{run.path} has no FINAL to retune.", "Finish it with tune resume.")
    server = find_server(request.server or run.manifest.server.command[0])
    changes = reasons_to_retune(run)
    if server != run.manifest.server.command:
        changes.insert(0, f"--server {server[0]}")
    if not (changes or request.force or request.new_reference):
        verdicts = {final.model: RetuneVerdict.UNCHANGED for final in finals}
        return Retuned(changes=changes, verdicts=verdicts, previous=finals, finals=finals)
    from tuner.workflows.rounds import next_round  # Optuna and SciPy take a second to import.

    verdicts, failures = next_round(request, server, listener)
    return Retuned(
        changes=changes,
        verdicts=verdicts,
        previous=finals,
        finals=run.finals(),
        failures={model: (error.cause, error.remedy) for model, error in failures.items()},
    )


def check_retunable(run: StoredRun) -> None:
    if run.manifest.is_ladder:
        raise BadInput(
            f"{run.path} is a ladder, which is not retuned.", "Tune the context that you serve."
        )


def reasons_to_retune(run: StoredRun) -> list[str]:
    return changes_in(run) + ["the last retune, which did not succeed"] * run.retuning.exists()
