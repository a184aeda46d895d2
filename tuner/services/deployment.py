"""What deploying, rolling back and the nightly job share: their checks, diffs and records."""

from dataclasses import dataclass
from pathlib import Path

from tuner.accounts import acting_as, unprivileged_owner
from tuner.engines import engine_of, served
from tuner.engines.base import Engine
from tuner.errors import BadInput
from tuner.preparation.changes import model_has_changed, server_has_changed
from tuner.records import Deployment, Final, JobSpec
from tuner.records.secrets import without_variables
from tuner.services.edit_check import replaced_command
from tuner.services.install import File, Installation, differences
from tuner.services.overlay import without_secrets
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob
from tuner.store.config_run import ConfigRun
from tuner.store.files import write_record
from tuner.store.stored import StoredRun
from tuner.workloads.requests import Deadlines


@dataclass(frozen=True)
class Change:
    """The result of a deploy or a rollback, or what a dry run would change."""

    service: Service
    differences: list[str]
    """The diffs of the files, with any secret hidden."""
    files: list[Path]
    outcome: str


def check_deployable(run: StoredRun, job: JobSpec, final: Final) -> None:
    """Raise BadInput unless FINAL, its model and its server are as they were measured.

    On a GPU, FINAL must also have been validated at full context.
    """
    trials, retune = (
        run.trials_of_final(final),
        "Measure it as it is now, with tune retune --force.",
    )
    launch = served(final, run.manifest)
    if not trials or any(
        (trial.command, without_variables(trial.env, launch.withheld))
        != (final.command, launch.env)
        for trial in trials
    ):
        raise BadInput(
            f"FINAL's command in {run.path} is not the one that its trials measured.",
            "Undo the edit. To change a flag, tune again with it after --.",
        )
    engine = engine_of(run.manifest)
    if model_has_changed(engine, job):
        raise BadInput(f"{job.path} has changed since FINAL was measured.", retune)
    server, program = run.manifest.server, launch.measured[0]
    if (trials[0].build, program) != (server.fingerprint, server.command[0]):
        # FINAL is from a round in which another model failed, so the manifest is of an older build.
        own = {"command": [program], "fingerprint": trials[0].build, "stamp": None}
        server = server.model_copy(update=own)
    if server_has_changed(engine, server):
        raise BadInput(f"{server.title} has changed since FINAL was measured.", retune)
    if run.manifest.hardware.gpus and not final.validated_ctx:
        raise BadInput(
            "FINAL was not validated at full context, so a long prompt could bring it down.",
            "tune retune --force validates it.",
        )


def record_deployment(
    run: StoredRun | ConfigRun, installation: Installation, model: str, round_number: int
) -> None:
    service, folder = installation.service, str(installation.folder)
    record = Deployment(
        unit=service.name,
        user=service.user,
        unit_dir=folder,
        model=model,
        round=round_number,
        replaces=replaced_command(run, installation),
    )
    with acting_as(unprivileged_owner(run.path)):
        write_record(run.deployment, record)


def load_s(run: StoredRun | ConfigRun) -> float:
    """Return how long a server of any of the run's models may take to answer."""
    return max(_load_s(engine_of(e.manifest), job) for e in run.runs for job in e.manifest.jobs)


def _load_s(engine: Engine, job: JobSpec) -> float:
    """Return the time for one model. One that has gone will fail quickly."""
    try:
        size_bytes = engine.read_model(Path(job.path)).size_bytes
    except BadInput:
        return Deadlines().load_s
    return Deadlines(model_bytes=size_bytes, compile_s=engine.JOB.COMPILE_S).load_s


def redacted_diffs(installation: Installation, files: dict[Path, File | None]) -> list[str]:
    """Return the diffs of `files` with secrets hidden, led by ExecStart if there is no drop-in."""
    shown = list(differences(files))
    if not installation.service.state().exists:
        return shown
    unit = installation.in_effect()
    if not installation.drop_in.exists():
        shown.insert(
            0, f"{installation.service.name} has:\nExecStart={unit.settings['ExecStart'][-1]}"
        )
    for each in (unit, installation.without_our_drop_in()):
        shown = [without_secrets(text, each, installation.engine.SERVING) for text in shown]
    return shown


def check_free_to_change(installation: Installation) -> None:
    """Raise BadInput if the unit's folder is not writable, or the nightly job is running."""
    installation.check_writable()
    if (job := NightlyJob(installation).job).state().active == "activating":
        raise BadInput(f"{job.name} is at work on this service.", "Wait for it, or stop it.")
