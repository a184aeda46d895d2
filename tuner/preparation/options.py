"""Resolves a request once: the user's options, merged with what their baseline and flags imply."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner.engines.base import IN_BASELINE, Build, Engine, FixedFlags, LaunchFacts, Model
from tuner.errors import BadInput
from tuner.launches.flags import Options, split_flags, words_of_flags
from tuner.preparation.baselines import Baseline
from tuner.preparation.containers import (
    at_same_address,
    check_can_be_contained,
    flag_variables,
    without_folders,
)
from tuner.preparation.downloads import installs_server
from tuner.preparation.request import (
    DEFAULT_CTX,
    Request,
    WorkloadOptions,
)
from tuner.preparation.servers import expected_engine, program_for, runs_in_container
from tuner.preparation.sizing import JobSizer, for_its_requests
from tuner.preparation.yardsticks import yardsticks
from tuner.progress import Listener
from tuner.records import Gpu, JobSpec, Launch, Objective, Params, RunSettings, Sampler, Texts
from tuner.search import DEFAULT_MAX_KL
from tuner.space.entries import as_typed
from tuner.space.files import load_space
from tuner.space.knobs import Knob, Knobs
from tuner.space.search_space import set_values
from tuner.workloads.prompts import builtin_prompts, check_text, read_prompts


@dataclass(frozen=True)
class GpuChoice:
    """Which GPUs to use: those that --gpus names, or those of an earlier round."""

    wanted: str | Sequence[Gpu]
    rpc: Sequence[str] = ()
    server_order: bool = False
    """Whether `all` keeps the server's order of devices, and not the vendor tool's."""
    only: int | None = None
    """The position of the one GPU to keep, if not all of them are to be used."""


@dataclass(frozen=True)
class BaselineReading:
    """What a dry run says about a baseline, besides what the manifest holds."""

    origin: str
    ctx_source: str
    dropped: dict[str, str]
    """The flags that no trial has, each with the reason."""
    unknown: list[str]


@dataclass(frozen=True)
class ResolvedOptions:
    """A request that has been checked against the server and the models."""

    engine: Engine
    build: Build
    variables: dict[str, str]
    """What the servers' environment is to hold, before any GPU is chosen."""
    gpus: GpuChoice
    settings: RunSettings
    """The run's settings. `vram_limit_mib` is as given, since the GPUs are not yet known."""
    launch: Launch
    """How the server is launched. `env` is empty, since it depends on the GPUs too."""
    specs: list[JobSpec]
    texts: Texts
    space: Knobs | None
    """The user's own search space, if they gave one."""
    pins: Knobs
    baseline_knobs: Knobs
    facts: LaunchFacts
    reading: BaselineReading | None
    own_command: list[str] | None
    """The baseline's command without an address, if it is to be started to see what it serves."""


def resolve_options(request: Request, baseline: Baseline, listener: Listener) -> ResolvedOptions:
    """Read and check all that the request names. A mistake is found before any download starts."""
    engine = expected_engine(baseline.command, request.hardware)
    check_runs_on_ray(engine, request.running.ray)
    _check_is_utf8(request)
    named = [engine.named_model(str(given)) for given in request.models]
    models = [_read_model(engine, path) for path, _ in named]
    yardstick = request.goal.reference
    reference = _read_model(engine, engine.named_model(yardstick)[0]) if yardstick else None
    _check_space_before_download(request, engine)
    own_prompts = request.workload.prompts
    prompts = read_prompts(own_prompts.expanduser(), listener) if own_prompts else builtin_prompts()
    command = baseline.command
    engine, build, space, variables, unset = _set_up_server(engine, request, baseline, listener)
    options, container = build.options, build.launcher.container
    loaded = baseline.identity.model_path if baseline.identity else None
    facts = engine.read_baseline(command, options, loaded)
    if request.hardware.gpus.strip().lower() == "none":
        _drop_other_devices(engine, facts, options)
    ours = engine.sort_fixed_flags(request.fixed_flags, options, listener)
    theirs = engine.sort_fixed_flags(facts.flags, options, listener, IN_BASELINE)
    forced = engine.sort_fixed_flags(
        _tuned(engine, baseline.fixed_flags, options), options, Listener()
    )
    if models:
        facts.served_as = None
    else:
        models = [_read_model(engine, _baseline_model(facts))]
    knobs = _baseline_knobs(theirs, command.env, space or {}, options)
    values = set_values({name: knob.values[0] for name, knob in knobs.items()})
    params = engine.adapt_params(values, knobs, options, listener)
    # A name such as REPO:QUANT brings an alias and a projector, which are for its model alone.
    implied = (
        named[0][1] if len(named) == 1 else _name_flags(engine, build, baseline, facts, models[0])
    )
    flags = _merged_flags(implied, theirs.flags, {}, options)
    serving = at_same_address(theirs.serving_flags, engine.SERVING, command, container)
    is_same_job = not (request.models or request.hardware.server or ours.flags)
    launch = Launch(
        flags=_merged_flags(flags, ours.flags, space or {}, options),
        serving_flags=_merged_flags(serving, ours.serving_flags, {}, options),
        env={},
        unset_env=unset,
        rpc=request.hardware.rpc or facts.rpc,
        env_unit=baseline.unit,
        env_file=str(baseline.file.absolute()) if baseline.file else None,
        entry=baseline.name,
        service=command.service,
        dropped_key=engine.SERVING.key_among(facts.dropped | theirs.dropped | ours.dropped),
        compose_files=[str(path.absolute()) for path in command.compose_files],
        shares_env=baseline.shares_env,
        prefix=command.prefix,
        ram_limit_mib=command.ram_limit_mib,
        identity=baseline.identity if is_same_job else None,
    )
    check_ray_without_rpc(launch, request.running.ray)
    if identity := baseline.identity:
        facts.slots = identity.slots or facts.slots
    settings = _settings(request, facts, params)
    settings = for_its_requests(settings, engine, request, launch.flags, models)

    given = [engine.named_model(str(name))[0] for name in request.search.drafts]
    if not given and (in_flags := ours.draft or theirs.draft):
        given = [in_flags]
    drafts = [_read_model(engine, path) for path in given]
    contexts = _Contexts(engine, build, variables, baseline, facts, launch.flags)
    by_name = _by_name(models, baseline.name or _name_given(request, named))
    specs, ctx_source = _job_specs(request, settings, contexts, by_name, drafts, ours.pins)
    if settings.objective.generates and not request.ladder.is_asked_for:
        found = yardsticks(by_name, reference)
        specs = [spec.model_copy(update={"yardstick": found.get(spec.name)}) for spec in specs]
    # The largest context is that of the user's own settings, which are only placed anew.
    kept = engine.complete_knobs({}, theirs.pins, specs[0]) if settings.seeks_largest_ctx else {}
    dropped = facts.dropped | theirs.dropped | _lost_knobs(engine, values, params)
    if facts.devices and request.hardware.gpus not in ("all", facts.devices):
        dropped[engine.SERVING.devices] = "--gpus takes its place"
    return ResolvedOptions(
        engine=engine,
        build=build,
        variables=variables,
        gpus=_gpu_choice(engine, request, facts, settings, launch),
        settings=settings,
        launch=launch,
        specs=specs,
        texts=Texts(prompts=prompts, check=check_text()),
        space=space,
        pins=kept | forced.pins | ours.pins,
        baseline_knobs=theirs.pins,
        facts=facts,
        reading=BaselineReading(baseline.origin, ctx_source, dropped, facts.unknown)
        if baseline.origin
        else None,
        own_command=_own_command(engine, request, baseline, facts, build),
    )


class _ServerSetup(NamedTuple):
    """The server, and what can be read only once its engine is known."""

    engine: Engine
    build: Build
    space: Knobs | None
    variables: dict[str, str]
    unset: list[str]


def _set_up_server(
    expected: Engine, request: Request, baseline: Baseline, listener: Listener
) -> _ServerSetup:
    """Find or install the server, and decide its variables."""
    command, hardware = baseline.command, request.hardware
    is_contained, stated = runs_in_container(command, hardware), baseline.variables(expected)
    if is_contained != bool(command.container):
        stated = without_folders(stated, listener)
    is_whole = bool(baseline.server) or is_contained
    server = program_for(expected, command, hardware, listener)
    # The server may need its variables to print its help, and only that shows which knobs it has.
    for_help, _ = expected.inherit_environment([], stated, Listener(), is_whole=is_whole)
    engine, build = server.identify(expected, for_help)
    space = load_space(request.search.space, engine.KNOBS) if request.search.space else None
    tuned = [knob.env for knob in (space or {}).values() if knob.env]
    variables, unset = engine.inherit_environment(tuned, stated, listener, is_whole=is_whole)
    if server.container:
        check_can_be_contained(request, command)
        unset = flag_variables(server.container, build.options, engine.SERVING, tuned)
    return _ServerSetup(engine, build, space, variables, unset)


def _job_specs(
    request: Request,
    settings: RunSettings,
    contexts: "_Contexts",
    models: dict[str, Model],
    drafts: list[Model],
    pins: Knobs,
) -> tuple[list[JobSpec], str]:
    """Return a job for each model or rung, and a phrase that says where the context comes from."""
    engine, workload = contexts.engine, request.workload
    specs, ctx_source = [], ""
    for name, model in models.items():
        sizer = JobSizer(engine, workload, settings, contexts.flags, name, model, drafts, pins)
        ctx, ctx_source = contexts.of(name, model, workload)
        rungs = [model.context_length] if settings.seeks_largest_ctx else request.ladder.contexts
        specs += [sizer.rung(each) for each in rungs] or [sizer.job(ctx)]
    return specs, ctx_source


def _check_space_before_download(request: Request, engine: Engine) -> None:
    """Read the space early if a server is to be installed. Otherwise that may be a fork."""
    if request.search.space and installs_server(request.hardware):
        load_space(request.search.space, engine.KNOBS)


def _drop_other_devices(engine: Engine, facts: LaunchFacts, options: Options) -> None:
    """Take out the baseline's flags that would put a part of the server on a GPU."""
    for words in (facts.flags, facts.as_given):
        flags = split_flags(words, options)
        gone = [flag for flag in flags if flag.spellings & engine.SERVING.other_devices]
        words[:] = words_of_flags(flag for flag in flags if flag not in gone)
        facts.dropped |= {flag.name: "--gpus takes its place" for flag in gone}


def _baseline_model(facts: LaunchFacts) -> Path:
    if not facts.model:
        if facts.starts_a_router:
            raise BadInput(
                "The baseline names no model, so it starts a router of the cached models, "
                "which have no flags of their own to tune.",
                "Give --model one of them, as REPO:QUANT. To tune several, list them in a file of "
                "presets for the router, and give --baseline that.",
            )
        raise BadInput("The baseline names no model file.", "Give --model its path.")
    return facts.model


def _tuned(engine: Engine, words: Sequence[str], options: Options) -> list[str]:
    """Return those of the flags that are knobs."""
    flags = split_flags(words, options)
    built_in = {flag for spec in engine.KNOBS.specs.values() for flag in spec.flags}
    tuned = (flag for flag in flags if flag.name in built_in or engine.is_tuned(flag.name, options))
    return words_of_flags(tuned)


def _name_flags(
    engine: Engine, build: Build, baseline: Baseline, facts: LaunchFacts, model: Model
) -> list[str]:
    """Return the alias that keeps the model's name, if it would not have that name without one.

    Some builds name a model by its path as it was written, and tune writes the absolute path.
    """
    name = baseline.identity.name if baseline.identity and facts.model else facts.served_as
    is_named_by_file = name == model.path.name != facts.model_as_written
    if name in (None, str(build.launcher.server_path(model.path))) or is_named_by_file:
        return []
    return [min(engine.SERVING.alias), str(name)]


def _lost_knobs(engine: Engine, given: Params, kept: Params) -> dict[str, str]:
    """Return the flags of the baseline's knobs that this build has no way to set."""
    specs = engine.KNOBS.specs
    lost = [name for name in given if name in specs and name not in kept]
    return {specs[name].flags[0]: "it has no effect on this build" for name in lost}


def _own_command(
    engine: Engine, request: Request, baseline: Baseline, facts: LaunchFacts, build: Build
) -> list[str] | None:
    """Return the command that shows what the baseline serves, if that is needed and safe.

    It must be the launch that is being tuned, and must use no GPU but the chosen ones.
    """
    gpus = request.hardware.gpus.strip().lower()
    is_other_job = request.models or facts.rpc or request.hardware.rpc
    is_as_launched = facts.model and facts.as_given and not is_other_job
    if baseline.identity or facts.unknown or not is_as_launched or gpus not in ("all", "none"):
        return None
    devices = engine.SERVING.devices
    on_cpu = [devices, "none"] if gpus == "none" and devices in build.options else []
    return [*baseline.command.prefix, *build.server.command, *facts.as_given, *on_cpu]


def check_runs_on_ray(engine: Engine, ray: str | None) -> None:
    if ray and not engine.JOB.RUNS_ON_RAY:
        cause = f"Trials of {engine.SERVING.program} cannot be spread with --ray."
        raise BadInput(cause, "Leave out --ray.")


def check_ray_without_rpc(launch: Launch, ray: str | None) -> None:
    """Raise BadInput if --ray is combined with RPC servers."""
    if launch.rpc and ray:
        raise BadInput(
            "An RPC server takes one client at a time, so --ray could not spread the trials.",
            "Leave out --ray.",
        )


def _settings(request: Request, baseline: LaunchFacts, baseline_params: Params) -> RunSettings:
    """Return the settings of the run. The baseline supplies what no option has said."""
    workload, goal, search = request.workload, request.goal, request.search
    unknown = baseline.unknown
    usual_objective = Objective.TURN if workload.cached_tokens else Objective.DECODE
    return RunSettings(
        parallel=workload.parallel or baseline.slots or 1,
        shared_ctx=workload.shared_ctx or (baseline.shared_ctx and workload.parallel is None),
        trials=0 if request.ladder.seeks_largest_ctx else search.trials,
        sampler=Sampler(search.sampler),
        time_s=search.time_s,
        seed=random.randrange(2**31) if search.seed is None else search.seed,
        headroom_mib=request.hardware.headroom_mib,
        vram_limit_mib=request.hardware.vram_limit_mib,
        validate_ctx=search.validate_ctx,
        allow_slow_prefill=goal.allow_slow_prefill,
        objective=Objective(goal.objective or usual_objective),
        max_ttft_s=goal.max_ttft_s,
        max_kl=goal.stated_max_kl or DEFAULT_MAX_KL,
        max_kl_stated=goal.stated_max_kl is not None,
        min_tps=request.ladder.min_tps,
        seeks_largest_ctx=request.ladder.seeks_largest_ctx,
        baseline=baseline_params or None,
        baseline_margins_mib=baseline.fit_margins_mib,
        baseline_fault=f"has {', '.join(unknown)}, which this build lacks" if unknown else None,
    )


def _gpu_choice(
    engine: Engine, request: Request, baseline: LaunchFacts, settings: RunSettings, launch: Launch
) -> GpuChoice:
    """Return the GPUs to use. A baseline counts them in the server's order, so that is kept."""
    wanted = request.hardware.gpus
    if baseline.devices and wanted == "all":
        wanted = baseline.devices
    as_launched = bool(request.goal.baseline) and wanted in ("all", baseline.devices)
    # The baseline's other GPUs are then being kept for something else.
    only_main = as_launched and engine.uses_one_gpu(settings.baseline or {})
    return GpuChoice(wanted, launch.rpc, as_launched, baseline.main_gpu if only_main else None)


def _baseline_knobs(
    theirs: FixedFlags, env: Mapping[str, str], space: Knobs, options: Options
) -> Knobs:
    """Return the baseline's value of every knob: the built-in ones, and the space's own."""
    knobs, flags = dict(theirs.pins), split_flags(theirs.flags, options)
    for name, knob in space.items():
        given = [flag.values for flag in flags if knob.flag in flag.spellings]
        if given or knob.env in env:
            text = (" ".join(given[-1]) or "on") if given else env[str(knob.env)]
            knobs[name] = Knob(name, (as_typed(text),), "the baseline", knob.flag, knob.env)
    return knobs


def _merged_flags(theirs: list[str], ours: list[str], tuned: Knobs, options: Options) -> list[str]:
    """Return the baseline's flags that are neither tuned nor given after --, and then those."""
    taken = {flag.name for flag in split_flags(ours, options)} | {k.flag for k in tuned.values()}
    kept = (flag for flag in split_flags(theirs, options) if taken.isdisjoint(flag.spellings))
    return words_of_flags(kept) + ours


@dataclass(frozen=True)
class _Contexts:
    """Decides the context of each request, from --ctx or else from the baseline."""

    engine: Engine
    build: Build
    variables: dict[str, str]
    baseline: Baseline
    facts: LaunchFacts
    flags: list[str]

    def of(self, name: str, model: Model, workload: WorkloadOptions) -> tuple[int, str]:
        """Return a model's context, and a phrase that says where that comes from."""
        trained, identity, facts = model.context_length, self.baseline.identity, self.facts
        if (
            (stated := workload.ctx)
            and stated > trained
            and not self.engine.extends_context(self.flags)
        ):
            raise BadInput(
                f"--ctx {stated} is beyond the {trained} tokens that {name} was trained for.",
                f"Use --ctx {trained} or less.",
            )
        if stated:
            return stated, "from --ctx"
        if identity and identity.slot_ctx:
            return identity.slot_ctx, "as the server reports it"
        if not facts.is_whole and facts.total_ctx is None:
            users = (workload.parallel or 1) if workload.shared_ctx else 1
            return min(max(DEFAULT_CTX, users * workload.least_ctx), trained), "tune's default"
        ctx = self.engine.slot_context(facts, model, self.build, self.variables)
        return ctx, "from its flags" if facts.total_ctx else "as this build would choose"


def _name_given(request: Request, named: Sequence[tuple[Path, list[str]]]) -> str | None:
    """Return the name that --model gave its one model, if it gave a name and not a path."""
    return str(request.models[0]) if len(named) == 1 and named[0][1] else None


def _by_name(models: Sequence[Model], only_name: str | None) -> dict[str, Model]:
    """Return the models by unique names, since the names are used for files in the run folder."""
    if only_name:
        return {only_name: models[0]}
    named: dict[str, Model] = {}
    for model in models:
        if any(model.path.samefile(other.path) for other in named.values()):
            raise BadInput(f"{model.path} is given twice.", "Give each --model once.")
        namesakes = sum(other.name.lower() == model.name.lower() for other in models)
        name = model.name if namesakes == 1 else f"{model.path.parent.name}-{model.name}"
        while name in named:
            name += "-2"
        named[name] = model
    return named


def _read_model(engine: Engine, path: Path) -> Model:
    return engine.read_model(path.expanduser().absolute())


def _check_is_utf8(request: Request) -> None:
    paths = [
        str(Path(path).absolute())
        for path in (*request.models, request.hardware.server or "", request.goal.reference or "")
    ]
    if any(re.search("[\ud800-\udfff]", text) for text in (*paths, *request.fixed_flags)):
        raise BadInput(
            "A path or flag is not valid UTF-8, so it cannot be saved in the run's JSON files.",
            "Rename the file, or link to it.",
        )
