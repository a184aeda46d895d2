"""Checking a request against the models, the server and the hardware, before any boot."""

import hashlib
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from tuner import system
from tuner.errors import BadInput
from tuner.gpu import nvidia
from tuner.gpu.card import Card
from tuner.gpu.selection import find_cards, select_gpus
from tuner.llamacpp.build import Build, find_server, probe_build
from tuner.llamacpp.devices import ServerView
from tuner.llamacpp.environment import inherit_environment
from tuner.llamacpp.fixed import sort_fixed_flags
from tuner.llamacpp.model import Model, read_model
from tuner.progress import Listener
from tuner.records import Gpu, Hardware, Job, Launch, Manifest, Settings
from tuner.space.files import load_space
from tuner.space.knobs import Space
from tuner.units import MIB, plural
from tuner.workflows.downloads import provide_server
from tuner.workflows.request import DEFAULT_CTX, DEFAULT_GEN_TOKENS, DEFAULT_PROMPT_TOKENS, Request

_STRETCHES_CONTEXT = {"--rope-scale", "--rope-freq-scale", "--rope-scaling", "--override-kv"}


@dataclass(frozen=True)
class Site:
    """A run's manifest, with the live things that it describes."""

    manifest: Manifest
    build: Build
    models: dict[str, Model]
    cards: dict[str, Card]


def inspect(request: Request, listener: Listener) -> tuple[Site, Space | None, Space]:
    """The site, the space that the user chose if any, and the knobs that they pinned.

    The quick checks come first, so that a slip costs no download.
    """
    _check_text(request)
    models = _named([read_model(path.expanduser().absolute()) for path in request.models])
    jobs = [_job(name, model, request) for name, model in models.items()]
    space = load_space(request.space) if request.space else None
    knob_variables = [knob.env for knob in (space or {}).values() if knob.env]
    inherited, unset = inherit_environment(knob_variables, listener)
    build = probe_build(find_server(provide_server(request, listener)), inherited)
    fixed = sort_fixed_flags(request.fixed_flags, build.options, listener)
    cards = find_cards()
    gpus, env = select_gpus(request.gpus, ServerView(build), inherited, cards, listener)
    launch = Launch(
        flags=fixed.flags,
        serving_flags=fixed.serving_flags,
        env=env,
        unset_env=unset + [name for name in inherited if name not in env],
    )
    manifest = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        request=_settings(request, gpus),
        jobs=jobs,
        launch=launch,
        server=build.server,
        hardware=describe_hardware(gpus),
    )
    return Site(manifest, build, models, {card.id: card for card in cards}), space, fixed.pins


def describe_hardware(gpus: list[Gpu]) -> Hardware:
    cpu, threads, driver = system.cpu_name(), system.usable_threads(), nvidia.driver_version()
    cards = [(gpu.card, gpu.device.name, gpu.device.description) for gpu in gpus]
    identity = repr((cpu, threads, driver if gpus else None, cards))
    return Hardware(
        cpu=cpu,
        cores=system.physical_cores(),
        threads=threads,
        ram_mib=psutil.virtual_memory().total // MIB,
        driver=driver,
        gpus=gpus,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
    )


def _check_text(request: Request) -> None:
    paths = [str(path.absolute()) for path in (*request.models, Path(request.server or ""))]
    if any(re.search("[\ud800-\udfff]", text) for text in (*paths, *request.fixed_flags)):
        raise BadInput(
            "A path or flag is not valid UTF-8, so it cannot be saved in the run's JSON files.",
            "Rename the file, or link to it.",
        )


def _named(models: Sequence[Model]) -> dict[str, Model]:
    """By names that differ, since they name files in the run folder."""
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


def _job(name: str, model: Model, request: Request) -> Job:
    ctx = request.ctx or min(DEFAULT_CTX, model.context_length)
    if ctx > model.context_length and not _STRETCHES_CONTEXT.intersection(request.fixed_flags):
        raise BadInput(
            f"--ctx {ctx} is beyond the {model.context_length} tokens that {name} was trained for.",
            f"Use --ctx {model.context_length} or less.",
        )
    gen_tokens = request.gen_tokens or min(DEFAULT_GEN_TOKENS, ctx // 4)
    prompt_tokens = request.prompt_tokens or min(DEFAULT_PROMPT_TOKENS, ctx // 2)
    if prompt_tokens + gen_tokens >= ctx:
        raise BadInput(
            f"{prompt_tokens} prompt and {gen_tokens} generated tokens do not fit "
            f"in a context of {ctx}.",
            "Lower --prompt-tokens or --gen-tokens, or raise --ctx.",
        )
    return Job(
        model=name,
        path=str(model.path),
        fingerprint=model.fingerprint,
        ctx=ctx,
        prompt_tokens=prompt_tokens,
        gen_tokens=gen_tokens,
    )


def _settings(request: Request, gpus: Sequence[Gpu]) -> Settings:
    limits = request.vram_limit_mib
    if limits and (not gpus or len(limits) not in (1, len(gpus))):
        raise BadInput(
            f"--vram-limit has {plural(len(limits), 'figure')} for {plural(len(gpus), 'GPU')}.",
            "Give one figure for all, or one for each GPU in the order of --gpus."
            if gpus
            else "Leave it out when tuning on the CPU.",
        )
    return Settings(
        parallel=request.parallel,
        shared_ctx=request.shared_ctx,
        trials=request.trials,
        time_s=request.time_s,
        seed=random.randrange(2**31) if request.seed is None else request.seed,
        headroom_mib=request.headroom_mib,
        vram_limit_mib=limits * (len(gpus) // len(limits)) if limits else None,
        validate_ctx=request.validate_ctx,
        allow_slow_prefill=request.allow_slow_prefill,
    )
