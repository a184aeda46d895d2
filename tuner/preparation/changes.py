"""Finds what has changed since a manifest was written, without running a server.

Files are compared by their content, since different builds can report the same version.
"""

import hashlib
import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import psutil

from tuner import system
from tuner.engines import engine_of
from tuner.engines.base import Engine, Model
from tuner.errors import BadInput, Halted
from tuner.gpu import find_cards, nvidia
from tuner.launchers import launcher_for
from tuner.launchers.base import short_hash
from tuner.records import Gpu, Hardware, JobSpec, Manifest, Server
from tuner.units import MIB

HARDWARE = "the hardware or its driver"
_GRACE_S = 5
_POLL_S = 0.5
_CODE = "the code that the server loads from elsewhere"
_VULKAN_FOLDERS = ("/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d")
_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", f"/usr/lib/{platform.machine()}-linux-gnu")
_ROCM_VERSION = "/opt/rocm/.info/version"


def find_changes(
    manifest: Manifest, jobs: Sequence[JobSpec] | None = None, *, hardware: bool = True
) -> list[str]:
    """Return the name of each thing that is no longer as the manifest describes it.

    That is the server, the models of `jobs` or of every job, the hardware, and the surroundings.
    """
    engine, stored = engine_of(manifest), manifest.hardware
    changed = [manifest.server.title] if server_has_changed(engine, manifest.server) else []
    by_path = {job.path: job for job in (manifest.jobs if jobs is None else jobs)}
    changed += [path for path, job in by_path.items() if model_has_changed(engine, job)]
    if hardware:
        cards = [None, *(card.id for card in find_cards())]
        present = [gpu for gpu in stored.gpus if gpu.card in cards]
        if describe_hardware(present).fingerprint != stored.fingerprint:
            changed.append(HARDWARE)
    before, now = (
        {name: text.partition(" ")[0] for name, text in each.surroundings.items()}
        for each in (manifest, with_surroundings(manifest))
    )
    return changed + [name for name in before | now if before.get(name) != now.get(name)]


def require_unchanged(manifest: Manifest, job: JobSpec) -> None:
    """Halt the run unless the server, the job's model and all else that it reads are as before.

    A file that is being copied, or is on a share that has dropped out, gets a moment to return.
    """
    deadline = time.monotonic() + _GRACE_S
    while True:
        try:
            if not (changed := find_changes(manifest, [job], hardware=False)):
                return
            cause = (
                f"Trials before and after cannot be compared: {changed[0]} changed during the run."
            )
        except BadInput as error:
            cause = error.cause
        if time.monotonic() > deadline:
            raise Halted(cause, "Put it back as it was, or else start a new run.")
        time.sleep(_POLL_S)


def server_has_changed(engine: Engine, server: Server) -> bool:
    """Return True if the content of the build's files has changed.

    The files are read only if their stamp differs, since a CUDA build is a gigabyte.
    """
    launcher = launcher_for(server.container)
    files = engine.build_files(server.command, launcher)
    return (
        launcher.stamp(files) != server.stamp and launcher.fingerprint(files) != server.fingerprint
    )


def model_has_changed(engine: Engine, job: JobSpec) -> bool:
    return stored_model(engine, job).fingerprint != job.fingerprint


def stored_model(engine: Engine, job: JobSpec) -> Model:
    """Read the model of a stored job. Raise BadInput if the model or its draft has gone."""
    for path in (job.path, *job.draft_paths):
        if not Path(path).exists():
            raise BadInput(
                f"The run's model {path} is no longer there.",
                "Put it back, or make that path a link to where it is now.",
            )
    return engine.read_model(Path(job.path))


def describe_hardware(gpus: list[Gpu]) -> Hardware:
    cpu, threads, driver = system.cpu_name(), system.usable_threads(), nvidia.driver_version()
    cards = [(gpu.card, gpu.device.name, gpu.device.description) for gpu in gpus]
    identity = repr((cpu, threads, driver if gpus else None, cards))
    topology = system.usable_topology()
    return Hardware(
        cpu=cpu,
        cores=system.physical_cores(),
        threads=threads,
        usable_cores=topology.cores,
        performance_cores=topology.performance_cores,
        sockets=topology.sockets,
        numa_nodes=topology.numa_nodes,
        cpu_quota=system.cpu_quota(),
        ram_mib=psutil.virtual_memory().total // MIB,
        driver=driver,
        gpus=gpus,
        fingerprint=short_hash([identity]),
    )


def with_surroundings(manifest: Manifest) -> Manifest:
    """Return the manifest with a fingerprint of each other file that the server reads."""
    engine, launcher = engine_of(manifest), launcher_for(manifest.server.container)
    found = {}
    if code := engine.code_loaded_elsewhere(manifest):
        # The fingerprint is stored with a stamp, and is reused while the stamp is the same.
        content, _, stamp = manifest.surroundings.get(_CODE, "").partition(" ")
        if stamp != launcher.stamp(code):
            content = launcher.fingerprint(code)
        found[_CODE] = f"{content} {launcher.stamp(code)}"
    # Caches are left out, since they are the only files that a server writes itself.
    named = [word for flag, word in pairwise(manifest.launch.flags) if "cache" not in flag]
    named += [path for job in manifest.jobs for path in job.draft_paths]
    files = {word: Path(word) for word in named if word.startswith("/")}
    files |= {} if manifest.server.container else engine.config_files()
    found |= {
        name: _hash_of_ends(path) for name, path in files.items() if system.is_readable_file(path)
    }
    drivers = _driver_versions(manifest.hardware.gpus, manifest.launch.env)
    found |= {name: short_hash([version]) for name, version in drivers.items()}
    return manifest.model_copy(update={"surroundings": found})


def _hash_of_ends(path: Path) -> str:
    """Return a hash of a file's size and both ends. A projector or a draft can be gigabytes."""
    with path.open("rb") as file:
        head, size = file.read(MIB), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - MIB))
        return hashlib.sha256(head + file.read() + str(size).encode()).hexdigest()[:16]


def _driver_versions(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Return, for each driver that these GPUs use, text that changes when the driver does."""
    backends = {gpu.device.backend for gpu in gpus} - {"CUDA", "RPC"}
    versions = {"the kernel": platform.release()} if backends else {}
    if "ROCm" in backends:
        versions["ROCm"] = system.read_or_empty(_ROCM_VERSION)
    if "Vulkan" in backends:
        named = [Path(path) for path in env.get("VK_DRIVER_FILES", "").split(":") if path]
        found = [path for each in _VULKAN_FOLDERS for path in sorted(Path(each).glob("*.json"))]
        versions["the Vulkan driver"] = "".join(map(_vulkan_driver_version, named or found))
    return versions


def _vulkan_driver_version(manifest: Path) -> str:
    """Return a Vulkan driver's manifest, with the size and date of the library that it names."""
    text = system.read_or_empty(manifest)
    names = re.findall(r'"library_path"\s*:\s*"([^"]+)"', text)
    places = [Path(each, name) for name in names for each in (manifest.parent, *_LIBRARY_FOLDERS)]
    return text + repr([(p.stat().st_size, p.stat().st_mtime) for p in places if p.exists()])
