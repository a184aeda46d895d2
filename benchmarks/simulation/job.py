"""The job that tune would set up for a simulated machine."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tuner.engines import default_engine
from tuner.engines.base import Build
from tuner.engines.llamacpp.build import parse_help
from tuner.engines.llamacpp.job import LlamaJob
from tuner.engines.llamacpp.memory import NO_PIPELINE, Memory
from tuner.engines.llamacpp.rules import format_shares
from tuner.engines.llamacpp.solver import Constraints, solve
from tuner.gpu.memory import Limits
from tuner.launchers.process import ProcessLauncher
from tuner.preparation.jobs import suitable_preset
from tuner.progress import Listener
from tuner.records import (
    Device,
    Gpu,
    Hardware,
    JobSpec,
    Launch,
    Manifest,
    Objective,
    RunSettings,
    Server,
)
from tuner.search import DEFAULT_MAX_KL, DEFAULT_TRIALS
from tuner.search.job import TuningJob

HELP = Path(__file__).with_name("help.txt").read_text()
BUILD = Build(
    Server(command=["/simulated"], version="0", fingerprint="0"),
    parse_help(HELP),
    ProcessLauncher(),
)
CUDA_CONTEXT_MIB = 250
SETTINGS = RunSettings(
    parallel=1,
    shared_ctx=False,
    trials=DEFAULT_TRIALS,
    time_s=None,
    seed=0,
    headroom_mib=256,
    vram_limit_mib=None,
    validate_ctx=True,
    allow_slow_prefill=False,
    objective=Objective.DECODE,
    max_ttft_s=None,
    max_kl=DEFAULT_MAX_KL,
    baseline=None,
    baseline_fault=None,
)


class MemoryWithFit(Memory):
    """Stands in for llama.cpp's --fit: the most that fits by buffer sizes, less a margin."""

    def fit(self, params, room_mib, *, as_baseline):
        gpus = self._renderer.space.gpus_of(params)
        margins = [gpu.device.free_mib - CUDA_CONTEXT_MIB - 1024 * as_baseline for gpu in gpus]
        budgets = list(map(min, margins, room_mib))
        constraints = Constraints(n_cpu_ffn=None if self._model.has_experts else 0)
        if not (layout := solve(self.footprint(params), constraints, budgets)):
            return None
        placement = {}
        if layout.n_cpu_ffn and gpus[1:]:
            # It divides a layer between two GPUs, with an override that ends the pipeline.
            whole = solve(self.footprint(params | NO_PIPELINE), Constraints(999, 0), budgets)
            layout, placement = (whole, dict(NO_PIPELINE)) if whole else (layout, {})
        placement["ngl"] = layout.ngl if layout.ngl <= self._model.layers else 999
        placement |= {"nCpuMoe": layout.n_cpu_ffn} if layout.n_cpu_ffn else {}
        return placement | ({"tensorSplit": format_shares(layout.counts)} if gpus[1:] else {})


class SimulatedJob(LlamaJob):
    @cached_property
    def memory(self):
        return MemoryWithFit(self.model, self.draft, self.renderer, self.listener)


class SilentLauncher(ProcessLauncher):
    """Starts nothing. With no log to read, tune takes the performance cores as the default -t."""

    def run(self, *_):
        return 1, ""


def hardware_with(cards, cores=8, *, performance_cores=None, sockets=1, threads=None):
    gpus = [
        Gpu(
            number=number,
            device=Device(
                name=f"{card.backend}{number}",
                description=card.name,
                total_mib=card.total_mib,
                free_mib=card.total_mib,
            ),
        )
        for number, card in enumerate(cards)
    ]
    return Hardware(
        cpu="simulated",
        cores=cores,
        threads=threads or 2 * cores,
        performance_cores=performance_cores,
        sockets=sockets,
        numa_nodes=sockets,
        ram_mib=0,
        driver=None,
        gpus=gpus,
        fingerprint="0",
    )


def job_on(model, machine, space=None, **settings):
    """Return the job for a machine. Without a space, it has the preset that tune would choose."""
    topology = {
        name: getattr(machine, name) for name in ("performance_cores", "sockets", "threads")
    }

    def build(knobs):
        cpu = {"cores": machine.cores, "topology": topology}
        return job_for(model, machine.cards, machine.ctx, knobs, **cpu, **settings)

    return build(space or suitable_preset(default_engine(), hardware_with(machine.cards), build))


def job_for(
    model,
    cards,
    ctx,
    knobs,
    *,
    cores=8,
    topology=(),
    flags=(),
    ram_mib=64 * 1024,
    draft=None,
    **settings,
):
    """The job that tune would set up, with estimates from the header alone."""
    settings = SETTINGS.model_copy(update=settings)
    spec = JobSpec(
        name=model.name,
        path=str(model.path),
        fingerprint=model.fingerprint,
        ctx=ctx,
        prompt_tokens=min(4096, ctx // 2),
        gen_tokens=128,
        draft_path=draft and str(draft),
    )
    manifest = Manifest(
        created="",
        request=settings,
        jobs=[spec],
        launch=Launch(flags=list(flags), serving_flags=[], env={}, unset_env=[]),
        server=BUILD.server,
        hardware=hardware_with(cards, cores, **dict(topology)),
    )
    limits = Limits(
        free_mib=[card.total_mib for card in cards],
        metered=[True] * len(cards),
        headroom_mib=settings.headroom_mib,
        vram_limit_mib=settings.vram_limit_mib,
        available_ram_mib=lambda: ram_mib,
    )
    build = replace(BUILD, launcher=SilentLauncher())
    return TuningJob(SimulatedJob(build, manifest, spec, model, knobs, limits, Listener()))
