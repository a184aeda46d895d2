"""Running tune's own planner and search against a simulated machine, on a simulated clock."""

import math
import random
from pathlib import Path

from tuner.llamacpp.adapt import adapt_space, build_defaults
from tuner.llamacpp.build import Build
from tuner.llamacpp.flags import Renderer
from tuner.llamacpp.help import parse_help
from tuner.llamacpp.memory import Memory
from tuner.placement.limits import Limits
from tuner.placement.planner import Planner
from tuner.progress import Listener
from tuner.records import (
    Candidate,
    Device,
    Gpu,
    Job,
    Launch,
    Phase,
    Progress,
    Sample,
    Server,
    Settings,
    Shortage,
    Stage,
    Status,
    Trial,
    VramPeak,
)
from tuner.search.confirm import conclude
from tuner.search.explore import explore
from tuner.search.lab import Problem
from tuner.space.files import load_preset
from tuner.space.grid import Grid, Setting

HELP = Path(__file__).with_name("help.txt").read_text()
BUILD = Build(Server(command=["/simulated"], version="0", fingerprint="0"), parse_help(HELP))
LOAD_S = 9
SETTINGS = Settings(
    parallel=1,
    shared_ctx=False,
    trials=20,
    time_s=None,
    seed=0,
    headroom_mib=256,
    vram_limit_mib=None,
    validate_ctx=True,
    allow_slow_prefill=False,
)


def problem_for(model, cards, ctx, space, *, cores=8, flags=(), ram_mib=64 * 1024, **settings):
    """The planner and grid that tune would build, for a server without llama-fit-params."""
    settings = SETTINGS.model_copy(update=settings)
    gpus = [
        Gpu(
            number=number,
            device=Device(
                name=f"CUDA{number}",
                description=card.name,
                total_mib=card.total_mib,
                free_mib=card.total_mib,
            ),
        )
        for number, card in enumerate(cards)
    ]
    job = Job(
        model=model.name,
        path=str(model.path),
        fingerprint=model.fingerprint,
        ctx=ctx,
        prompt_tokens=min(4096, ctx // 2),
        gen_tokens=128,
    )
    defaults = build_defaults(BUILD.options, cores)
    total_ctx = settings.total_ctx(ctx)
    setting = Setting(total_ctx, model.layers, model.has_experts, gpus, cores, 2 * cores, defaults)
    space = adapt_space(space, BUILD.options, flags, Listener())
    grid = Grid(space, setting)
    launch = Launch(flags=list(flags), serving_flags=[], env={}, unset_env=[])
    limits = Limits(
        free_mib=[card.total_mib for card in cards],
        metered=[True] * len(cards),
        headroom_mib=settings.headroom_mib,
        vram_limit_mib=settings.vram_limit_mib,
        available_ram_mib=lambda: ram_mib,
    )
    memory = Memory(model, Renderer(BUILD, job, settings, launch, space, grid))
    return Problem(job, settings, grid, Planner(grid, memory, limits)), limits


def simulate(model, machine, *, seed=0, noise=0.01, space=None, **settings):
    """A whole run. Returns its outcome, or None, and the lab that holds its trials."""

    def build(space):
        return problem_for(
            model, machine.cards, machine.ctx, space, cores=machine.cores, seed=seed, **settings
        )

    problem, limits = build(space or load_preset("multi-gpu"))
    if space is None and problem.planner.place(problem.grid.stock).estimate.offloaded:
        problem, limits = build(
            load_preset("moe-offload" if model.has_experts else "dense-offload")
        )
    lab = SimulatedLab(problem, limits, machine, random.Random(seed), noise)
    explore(problem, lab)
    return conclude(problem, lab), lab


class SimulatedLab:
    def __init__(self, problem, limits, machine, luck, noise):
        self.problem = problem
        self.trials = []
        self.listener = Listener()
        self.budget_s = problem.settings.time_s or math.inf
        self.clock_s = 0.0
        self._limits = limits
        self._machine = machine
        self._luck = luck
        self._noise = noise

    def seconds_left(self):
        return self.budget_s - self.clock_s

    def run(self, candidate, phase, label, watch=None):
        started_s = self.clock_s
        trial = Trial(
            **{name: getattr(candidate, name) for name in Candidate.model_fields},
            **self._boot(candidate.params, phase, watch),
            id=len(self.trials) + 1,
            model=self.problem.job.model,
            phase=phase,
            label=label,
            build="simulated",
            command=[],
            env={},
            duration_s=self.clock_s - started_s,
        )
        self.trials.append(trial)
        return trial

    def _boot(self, params, phase, watch):
        job = self.problem.job
        self.clock_s += LOAD_S
        if failure := self._overflow(params, 0):
            return failure
        luck = math.exp(self._luck.gauss(0, self._noise))
        fields = {"boot_s": LOAD_S, "samples": [], "status": Status.OK}
        depths = [job.prompt_tokens] + [job.ctx] * (phase is Phase.VALIDATE)
        for depth in depths:
            if failure := self._overflow(params, depth):
                return fields | failure
            fields["vram"] = self._peaks(params, depth)
            sample = self._sample(params, depth, luck)
            if stopped := self._watched(sample, watch):
                return fields | stopped
            fields |= {"full_context": sample} if fields["samples"] else {"samples": [sample]}
        for index, peak in enumerate(fields["vram"]):
            if cause := self._limits.breach(index, peak):
                shortage = Shortage(place="gpu", gpu=index)
                fields |= {"status": Status.OVER_LIMIT, "cause": cause, "shortage": shortage}
        return fields

    def _sample(self, params, depth, luck):
        tokens = self.problem.job.gen_tokens
        prefill_luck = luck * math.exp(self._luck.gauss(0, self._noise))
        prompt_s = depth / self._machine.prefill_tps(params) / prefill_luck
        decode_s = (tokens - 1) / self._machine.decode_tps(params, depth) / luck
        return Sample(
            prompt_tokens=depth,
            prompt_ms=1000 * prompt_s,
            generated_tokens=tokens,
            generated_ms=1000 * decode_s,
            ttft_s=prompt_s,
            wall_s=prompt_s + decode_s,
        )

    def _watched(self, sample, watch):
        """Let the sample's time pass, showing its progress as the real runner does."""
        stages = {
            Stage.WARM_UP: 32 / sample.decode_tps,
            Stage.PREFILL: sample.ttft_s,
            Stage.DECODE: max(3, sample.wall_s - sample.ttft_s),
        }
        for stage, duration_s in stages.items():
            started_s = self.clock_s
            for tick in range(1, int(duration_s * 2) + 1 if watch else 0):
                self.clock_s = started_s + tick / 2
                decoded = int(tick / 2 * sample.decode_tps)
                tokens = sample.prompt_tokens if stage is Stage.PREFILL else decoded
                progress = Progress(stage=stage, tokens=tokens, elapsed_s=tick / 2)
                if cause := watch(progress):
                    return {"status": Status.PRUNED, "cause": cause, "stopped_at": progress}
            self.clock_s = started_s + duration_s
        return None

    def _overflow(self, params, depth):
        for peak in self._peaks(params, depth):
            if peak.free < 0:
                return {"status": Status.OOM, "shortage": Shortage(place="gpu", gpu=peak.gpu)}
        return None

    def _peaks(self, params, depth):
        used = {card: round(mib) for card, mib in self._machine.vram_mib(params, depth).items()}
        return [
            VramPeak(
                gpu=number,
                used=used.get(number, 0),
                own=used.get(number, 0),
                total=card.total_mib,
                free=card.total_mib - used.get(number, 0),
                source="driver",
            )
            for number, card in enumerate(self._machine.cards)
        ]
