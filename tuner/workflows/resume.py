"""Carrying on with a run that was stopped."""

import time
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.gpu.selection import find_cards
from tuner.llamacpp.build import find_server, probe_build
from tuner.llamacpp.devices import list_devices
from tuner.llamacpp.model import read_model
from tuner.progress import Listener
from tuner.records import Job, Manifest, Phase, Status, Trial
from tuner.store.folder import RunFolder, open_run
from tuner.workflows.inspection import Site, describe_hardware
from tuner.workflows.preparation import prepare
from tuner.workflows.tune import Run, carry_out, exclusive_hardware


def resume(path: Path, listener: Listener, *, allow_busy: bool) -> Run:
    with open_run(path) as folder:
        if folder.was_torn:
            listener.warn("The last line of trials.jsonl was cut short. That trial is run again.")
        pending = [job for job in folder.manifest.jobs if not folder.final(job)]
        if not pending:
            listener.say(f"{path} is already finished.")
            folder.write_results()
            return Run.of(folder, {})
        site = _same_site(folder.manifest, pending)
        with exclusive_hardware(site, listener, allow_busy=allow_busy):
            _settle_lost_trial(folder, listener)
            spaces = {job.model: folder.space(job) for job in pending}
            # What was dropped from the spaces was told when the run began.
            prepared = [prepare(site, job, spaces[job.model], Listener()) for job in pending]
            started = time.monotonic() - sum(trial.duration_s for trial in folder.trials)
            return carry_out(site, prepared, spaces, folder, started, listener)


def _same_site(manifest: Manifest, jobs: list[Job]) -> Site:
    """New trials can only be compared with the old ones if nothing has changed."""
    env, gpus = manifest.launch.env, manifest.hardware.gpus
    build = probe_build(find_server(manifest.server.command[0]), env)
    models = {job.model: read_model(Path(job.path)) for job in jobs}
    cards = {card.id: card for card in find_cards()}
    devices = {device.name: device for device in list_devices(build, env)}
    present = [
        gpu.model_copy(update={"device": devices[gpu.device.name]})
        for gpu in gpus
        if gpu.device.name in devices and gpu.card in (None, *cards)
    ]
    hardware = describe_hardware(present)
    changed = [job.path for job in jobs if models[job.model].fingerprint != job.fingerprint]
    if build.server.fingerprint != manifest.server.fingerprint:
        changed.append(manifest.server.command[0])
    if hardware.fingerprint != manifest.hardware.fingerprint:
        changed.append("The hardware or its driver")
    if changed:
        raise BadInput(
            f"{changed[0]} has changed since the run began, so its trials cannot be compared.",
            "Start a new run, or undo the change.",
        )
    return Site(manifest.model_copy(update={"hardware": hardware}), build, models, cards)


def _settle_lost_trial(folder: RunFolder, listener: Listener) -> None:
    """A trial that was running when all went dark may have been the reason."""
    if not (lost := folder.left_in_flight()):
        return
    boot, host_died = lost.boot, lost.host_boot_id != system.boot_id()
    event = "the host went down" if host_died else "tune was killed"
    described = f"Trial {boot.id} ({boot.label}) was running when {event}."
    if host_died or boot.phase in (Phase.SEARCH, Phase.RECHECK):
        listener.warn(f"{described} It counts as crashed, and is not tried again.")
        folder.add(Trial(**dict(boot), status=Status.CRASHED, cause=f"{event} while it ran"))
    else:
        listener.warn(f"{described} The host stayed up and the result needs it, so it runs again.")
    folder.clear_in_flight()
