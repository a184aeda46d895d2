"""llama.cpp's built-in knobs, one row each, and what their values mean."""

import re
from collections.abc import Callable, Iterable, Mapping

from tuner.engines.llamacpp import effects
from tuner.records import Objective, Params, Value
from tuner.space.entries import as_typed
from tuner.space.knobs import (
    AUTO,
    KnobSpec,
    KnobTable,
    KvCache,
    Prior,
    SpaceContext,
    Traits,
    parse_switch,
)
from tuner.space.search_space import Point
from tuner.units import parse_count

PACKED = "packed"
"""A tensorSplit that fills the GPUs in order, where `auto` evens out their headroom."""
ALL_LAYERS = 999
FITTED_LABEL = "llama.cpp --fit"
DRAFT_MODEL, MTP, NGRAM = "draft-simple", "draft-mtp", "ngram-mod"
EAGLE, DFLASH = "draft-eagle3", "draft-dflash"
KV_BITS = {
    "f32": 32.0,
    "f16": 16.0,
    "bf16": 16.0,
    "q8_0": 8.5,
    "f8_e4m3": 8.0,
    "q5_1": 6.0,
    "q5_0": 5.5,
    "q4_1": 5.0,
    "q4_0": 4.5,
    "iq4_nl": 4.5,
}
_LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
_SPEC_TYPES = (
    *("none", DRAFT_MODEL, MTP, EAGLE, DFLASH),
    *(NGRAM, "ngram-simple", "ngram-cache", "ngram-map-k", "ngram-map-k4v"),
)
_SPLIT_MODES = ("none", "layer", "row", "tensor")
_NUMA_MODES = ("distribute", "isolate", "numactl")
_DRAFT_LENGTHS = (1, 2, 4, 6, 8, 16)
_VULKAN = Prior(gpu=(-0.005, 0.03), prefill=(0, 0.03))
"""Each Vulkan variable undoes a default that suits most drivers and costs a few several percent."""
_MANY_CORES = 16
"""From this many cores up, even a quarter of them may saturate the memory."""


def count(least: int) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if (number := parse_count(text)) < least:
            raise ValueError(f"{number} is below the least allowed, {least}")
        return number

    return parse


def or_auto(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    return lambda text: AUTO if text.lower() == AUTO else parse(text)


def _layers(text: str) -> Value:
    return ALL_LAYERS if text.lower() in ("all", "-1", "-2") else count(0)(text)


def _fraction(text: str) -> Value:
    if not re.fullmatch(r"-?(\d{1,12}(\.\d*)?|\.\d+)", text):
        raise ValueError(f"{text!r} is not a number such as 0.1")
    return float(text)


def _share(text: str) -> Value:
    """Return a number from 0 to 1, with no decimal point if it is whole."""
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text.lower()) or float(text) > 1:
        raise ValueError(f"{text!r} is not a number from 0 to 1")
    return int(float(text)) if float(text).is_integer() else float(text)


def _one_or_zero(text: str) -> Value:
    return int(parse_switch(text))


def _presence(text: str) -> Value:
    """Return the value of a variable that is on whenever it is set, even to 0."""
    if not parse_switch(text):
        raise ValueError("the server takes any value for on, so write null for off")
    return 1


def _queue_scale(text: str) -> Value:
    if text.lower() not in ("0.25x", "0.5x", "2x", "4x"):
        raise ValueError(f"{text!r} is not one of 0.25x, 0.5x, 2x and 4x")
    return text.lower()


def _flash_attention(text: str) -> Value:
    if text.lower() in (AUTO, "-1"):
        return AUTO
    try:
        return "on" if parse_switch(text) else "off"
    except ValueError:
        raise ValueError(f"{text!r} is not one of on, off and auto") from None


def _shares(text: str) -> Value:
    if text.lower() == PACKED:
        return PACKED
    shares = re.split(r"\s*[,/]\s*", text)
    numeric = all(re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", share) for share in shares)
    if not numeric or len(shares) < 2 or not any(map(float, shares)):
        raise ValueError(f'{text!r} is not a split: give a share for each GPU in quotes, as "3,1"')
    return ",".join(shares)


def _gpu_numbers(text: str) -> Value:
    numbers = re.split(r"\s*,\s*", text)
    if not all(re.fullmatch(r"\d{1,9}", n) for n in numbers) or len(set(numbers)) < len(numbers):
        raise ValueError(f'{text!r} is not a list of GPU numbers in quotes, as "1,0"')
    return ",".join(str(int(number)) for number in numbers)


def _besides_default(
    name: str, values: Iterable[Value], context: SpaceContext
) -> list[Value | None]:
    """Return None, which stands for the knob's default, and then the other values."""
    return [None, *(value for value in values if value != context.build_defaults.get(name))]


def _decode_threads(context: SpaceContext) -> list[Value | None]:
    hardware, (fast, cores, threads) = context.hardware, effects.cpu_counts(context)
    one_socket = min((hardware.usable_cores or hardware.cores) // hardware.sockets, cores)
    counts = {fast // 2, fast * 3 // 4, fast - 1, fast, one_socket, cores, threads}
    if fast >= _MANY_CORES:
        counts.add(fast // 4)
    return _besides_default("t", sorted(counts - {0}), context)


def _batch_threads(context: SpaceContext) -> list[Value | None]:
    return [None, *sorted(set(effects.cpu_counts(context)))]


def _draft_lengths(context: SpaceContext) -> list[Value | None]:
    lengths = set(_DRAFT_LENGTHS)
    if longest := context.block_draft_tokens:
        if sum(kind.startswith("draft-") for kind in context.drafters) == 1:  # Others go further.
            lengths = {length for length in lengths if length < longest}
        lengths.add(longest)
    return _besides_default("draftMax", sorted(lengths), context)


def _expert_caches(context: SpaceContext) -> list[Value | None]:
    """Return cache sizes up to three quarters of the GPUs' room. Attention needs the rest."""
    room_gib = sum(map(context.room_gib, context.gpus))
    sizes_gib = {0, 1, room_gib // 4, room_gib // 2, room_gib * 3 // 4}
    return [1024 * gib for gib in sorted(sizes_gib)]


def _gpu_subsets(context: SpaceContext) -> list[Value | None]:
    """Return the GPU lists to try: fewer GPUs, and cards that differ in reverse order."""
    gpus = context.gpus
    largest_first = sorted(gpus, key=lambda gpu: -context.room_gib(gpu))
    subsets = [largest_first[:size] for size in (1, 2, 4, len(gpus) - 1) if size < len(gpus)]
    kinds = dict.fromkeys(gpu.device.description for gpu in gpus)
    if len(kinds) > 1:
        subsets += [[gpu for gpu in gpus if gpu.device.description == kind] for kind in kinds]
        subsets.append(list(reversed(gpus)))
    if 0 < len(local := [gpu for gpu in gpus if not gpu.device.rpc]) < len(gpus):
        subsets.insert(0, local)
    return [None, *(",".join(str(gpu.number) for gpu in subset) for subset in subsets)]


def _splits(context: SpaceContext) -> list[Value | None]:
    unlike = len({gpu.device.description for gpu in context.gpus}) > 1
    return [AUTO, PACKED] if unlike else [AUTO]


def _several_gpus(context: SpaceContext) -> bool:
    return len(context.gpus) > 1


def _experts_and_a_gpu(context: SpaceContext) -> bool:
    return bool(context.gpus) and context.has_experts


def _has_kv_cache(context: SpaceContext) -> bool:
    return context.has_kv_cache


def _generates(context: SpaceContext) -> bool:
    return context.settings.objective.generates


def _drafts_with_a_model(context: SpaceContext) -> bool:
    return any(kind.startswith("draft-") for kind in context.drafters)


def _has_numa_to_choose(context: SpaceContext) -> bool:
    """Return True on several NUMA nodes, unless the user chooses among them with numactl."""
    theirs = (context.settings.baseline or {}).get("numa")
    return context.hardware.numa_nodes > 1 and theirs != "numactl"


def _samples_many_on_a_gpu(context: SpaceContext) -> bool:
    """Return True if a step of a timed request samples several tokens, of streams or of a draft."""
    settings = context.settings
    has_streams = settings.objective is Objective.THROUGHPUT and settings.parallel > 1
    samples_many = has_streams or _drafts_with_a_model(context)
    return _has_local_gpu(context) and _generates(context) and samples_many


def _has_local_gpu(context: SpaceContext) -> bool:
    return any(not gpu.device.rpc for gpu in context.gpus)


def _on(*backends: str, gpus: int = 1) -> Callable[[SpaceContext], bool]:
    """Return a test for having at least this many GPUs of these backends."""
    return lambda context: sum(gpu.device.backend in backends for gpu in context.gpus) >= gpus


def _has_vulkan_card(context: SpaceContext) -> bool:
    return any(gpu.device.backend == "Vulkan" and not gpu.unified for gpu in context.gpus)


def trying(name: str, *values: Value) -> Callable[[SpaceContext], list[Value | None]]:
    return lambda context: _besides_default(name, values, context)


def shorthand(name: str, flags: tuple[str, ...], on: Value, off: Value) -> KnobSpec:
    """Return an on/off option that stands for two values of the knob `name`."""
    return KnobSpec(name, flags, lambda text: on if parse_switch(text) else off)


# The order of the rows is the order of the flags in a command.
# fmt: off
_ROWS = (
    KnobSpec("t", ("-t", "--threads"), or_auto(count(-1)), automatic=_decode_threads,
             prior=effects.decode_threads),
    KnobSpec("tb", ("-tb", "--threads-batch"), or_auto(count(-1)), synonyms=("batchThreads",),
             automatic=_batch_threads, prior=effects.batch_threads),
    KnobSpec("numa", ("--numa",), str.lower, _NUMA_MODES, offered=_has_numa_to_choose,
             prior=Prior(cpu=(0, 0.2), cpu_prefill=(0, 0.2), depends_on={"t": 0.05})),
    KnobSpec("ub", ("-ub", "--ubatch-size"), count(1), synonyms=("ubatch",), default=512,
             affects={"memory"}, prior=Prior(decode=(0, 0.003), prefill=(0, 0.12))),
    KnobSpec("b", ("-b", "--batch-size"), count(1), synonyms=("batch",), default=2048,
             affects={"memory"}),
    KnobSpec("flashAttn", ("-fa", "--flash-attn"), _flash_attention, synonyms=("flashAttention",),
             affects={"memory"}, prior=effects.flash_attention),
    KnobSpec("ctk", ("-ctk", "--cache-type-k"), str.lower, tuple(KV_BITS), default="f16",
             applies=_has_kv_cache, affects={"memory"}, prior=effects.cache_type),
    KnobSpec("ctv", ("-ctv", "--cache-type-v"), str.lower, tuple(KV_BITS), default="f16",
             applies=_has_kv_cache, affects={"memory"}, prior=effects.cache_type),
    KnobSpec("devices", (), or_auto(_gpu_numbers), is_list=True, applies=_several_gpus,
             automatic=_gpu_subsets, affects={"memory"}, part_of="--gpus",
             prior=Prior(gpu=(0, 0.015), prefill=(0, 0.15))),
    KnobSpec("splitMode", ("-sm", "--split-mode"), str.lower, _SPLIT_MODES, default="layer",
             applies=_several_gpus, affects={"memory"}, prior=effects.split_mode),
    KnobSpec("tensorSplit", ("-ts", "--tensor-split"), or_auto(_shares), is_list=True,
             applies=_several_gpus, automatic=_splits, affects={"placement"}),
    KnobSpec("ngl", ("-ngl", "--gpu-layers", "--n-gpu-layers"), or_auto(_layers),
             applies=lambda context: bool(context.gpus), affects={"placement"}),
    KnobSpec("overrideTensor", ("-ot", "--override-tensor"), str, affects={"memory"},
             prior=Prior(decode=(0, 0.005), prefill=(0, 0.15))),
    KnobSpec("nCpuMoe", ("--n-cpu-moe", "-ncmoe"), or_auto(count(0)), default=0,
             applies=_experts_and_a_gpu, affects={"placement"}),
    KnobSpec("nCpuFfn", ("--n-cpu-ffn", "-ncffn"), or_auto(count(0)), default=0,
             applies=lambda context: bool(context.gpus) and not context.has_experts,
             affects={"placement"}),
    KnobSpec("moeCacheMib", ("--moe-cache-mib",), or_auto(count(0)), default=0,
             applies=_experts_and_a_gpu, automatic=_expert_caches, affects={"memory", "text"},
             prior=Prior(cpu=(0, 0.15), prefill=(0, 0.1))),
    KnobSpec("moeCacheCpuShare", ("--moe-cache-cpu-share",), _share, default=0,
             offered=_experts_and_a_gpu, prior=Prior(cpu=(0, 0.05))),
    KnobSpec("noOpOffload", ("--no-op-offload",), parse_switch, default=False,
             offered=_has_local_gpu, affects={"memory"},
             prior=Prior(decode=(0, 0.003), cpu_prefill=(0, 0.3))),
    KnobSpec("backendSampling", ("--backend-sampling", "-bs"), parse_switch, default=False,
             offered=_samples_many_on_a_gpu, prior=Prior(gpu=(0.02, 0.04))),
    KnobSpec("specType", ("--spec-type",), str.lower, _SPEC_TYPES, applies=_generates,
             automatic=lambda context: [None, *context.drafters], affects={"memory", "text"},
             prior=effects.drafter),
    KnobSpec("draftMax", ("--spec-draft-n-max", "--draft-max", "--draft-n"), or_auto(count(1)),
             applies=_generates, offered=_drafts_with_a_model, automatic=_draft_lengths,
             affects={"memory"}, prior=effects.draft_length),
    KnobSpec("draftPMin", ("--spec-draft-p-min", "--draft-p-min"), or_auto(_share),
             applies=_generates, offered=_drafts_with_a_model,
             automatic=trying("draftPMin", 0, 0.5, 0.75), prior=Prior(decode=(0, 0.04))),
    # Weights that are not mapped reach the GPU faster, when a prompt needs those on the CPU.
    KnobSpec("loadMode", ("--load-mode", "-lm"), str.lower, _LOAD_MODES, default=AUTO,
             affects={"memory"}, prior=Prior(cpu=(0, 0.01), copies=(0.2, 0.2), prefill=(0, 0.02))),
    KnobSpec("cacheRam", ("--cache-ram", "-cram"), or_auto(count(-1)),
             offered=lambda context: context.has_prefix, automatic=trying("cacheRam", 0, 8192),
             affects={"memory"}, is_users=True, prior=effects.prompt_cache),
    KnobSpec("ctxCheckpoints", ("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints"),
             or_auto(count(0)), automatic=trying("ctxCheckpoints", 4, 32), affects={"memory"},
             offered=lambda context: context.has_prefix and context.needs_checkpoints,
             is_users=True, prior=Prior(prefill=(0, 0.05))),
    KnobSpec("swaFull", ("--swa-full",), parse_switch, default=False, affects={"memory"},
             offered=lambda context: context.has_prefix and context.has_window,
             is_users=True, prior=Prior(decode=(-0.03, 0.05), prefill=(0.05, 0.2))),
    KnobSpec("defragThold", ("--defrag-thold", "-dt"), _fraction),
    KnobSpec("opOffloadMinBatch", (), or_auto(count(1)), variable="GGML_OP_OFFLOAD_MIN_BATCH",
             default=32, offered=_has_local_gpu, affects={"memory"},
             automatic=trying("opOffloadMinBatch", 32, 128, 512),
             prior=Prior(copies=(0, 0.02))),
    # rocBLAS chooses by the GPU's architecture, so the default can be either value.
    KnobSpec("hipblaslt", (), or_auto(_one_or_zero), variable="ROCBLAS_USE_HIPBLASLT",
             offered=_on("ROCm"), automatic=trying("hipblaslt", 1, 0),
             prior=Prior(gpu=(0, 0.01), prefill=(0.1, 0.4))),
    KnobSpec("cudaGraphOpt", (), or_auto(_one_or_zero), variable="GGML_CUDA_GRAPH_OPT",
             default=0, offered=_on("CUDA"), automatic=trying("cudaGraphOpt", 1, 0),
             prior=Prior(gpu=(0.005, 0.02))),
    KnobSpec("cudaLaunchQueues", (), or_auto(_queue_scale), variable="CUDA_SCALE_LAUNCH_QUEUES",
             offered=_on("CUDA", gpus=2), automatic=trying("cudaLaunchQueues", "4x"),
             prior=Prior(gpu=(0, 0.003), prefill=(0.05, 0.1))),
    KnobSpec("vkGraphicsQueue", (), or_auto(_presence), variable="GGML_VK_ALLOW_GRAPHICS_QUEUE",
             offered=_on("Vulkan"), automatic=trying("vkGraphicsQueue", 1), prior=_VULKAN),
    KnobSpec("vkDisableMmvq", (), or_auto(_presence), variable="GGML_VK_DISABLE_MMVQ",
             offered=_on("Vulkan"), automatic=trying("vkDisableMmvq", 1), prior=_VULKAN),
    KnobSpec("vkForceMmvq", (), or_auto(_presence), variable="GGML_VK_FORCE_MMVQ",
             offered=_on("Vulkan"), automatic=trying("vkForceMmvq", 1), prior=_VULKAN),
    KnobSpec("vkNoHostVisible", (), or_auto(_presence),
             variable="GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM",
             offered=_has_vulkan_card, automatic=trying("vkNoHostVisible", 1), prior=_VULKAN),
)
# fmt: on
KNOBS = KnobTable(
    specs={row.name: row for row in _ROWS},
    shorthands={
        "noMmap": shorthand("loadMode", ("--no-mmap",), "none", AUTO),
        "mmap": shorthand("loadMode", ("--mmap",), AUTO, "none"),
        "mlock": shorthand("loadMode", ("--mlock",), "mmap+mlock", AUTO),
        "directIo": shorthand("loadMode", ("--direct-io", "-dio"), "dio", AUTO),
        "cpuMoe": shorthand("nCpuMoe", ("--cpu-moe", "-cmoe"), ALL_LAYERS, 0),
        "opOffload": shorthand("noOpOffload", ("--op-offload",), False, True),
    },
)
PLACEMENT_KNOBS = KNOBS.affecting("placement")
"""The knobs whose `auto` the planner solves for each candidate."""
VARIABLES = {row.name: row.variable for row in _ROWS if row.variable}
"""The variable of each knob that sets one."""
_TEXT_KNOBS = KNOBS.affecting("text")


def defaults_of(table: KnobTable) -> Params:
    return {name: row.default for name, row in table.specs.items() if row.default is not None}


DEFAULTS = defaults_of(KNOBS)


def variable_values(env: Mapping[str, str]) -> Params:
    """Return the values that an environment gives to the knobs that are variables."""
    return {name: as_typed(env[each]) for name, each in VARIABLES.items() if each in env}


def kv_bits(cache_type: Value) -> float:
    """Return a type's bits for each value. Every qN_0 adds a 16-bit scale to 32 values."""
    plain = re.fullmatch(r"q(\d)_0", str(cache_type))
    return int(plain[1]) + 0.5 if plain else KV_BITS.get(str(cache_type), 8.0)


def kv_cache(point: Point) -> KvCache:
    types = {name: point.get(name) or DEFAULTS[name] for name in ("ctk", "ctv")}
    return KvCache(types, tuple(map(kv_bits, types.values())))


def spec_types(params: Mapping[str, Value | None]) -> list[str]:
    """Return the kinds of speculative decoding that the params turn on."""
    return str(params["specType"]).split(",") if params.get("specType") else []


def traits(params: Params) -> Traits:
    """Return what the params mean. A knob that they leave out has llama.cpp's usual default."""
    cache, drafter = kv_cache(params), str(params.get("specType", ""))
    offload = {name: params[name] for name in ("nCpuMoe", "nCpuFfn") if params.get(name)}
    if params.get("ngl", ALL_LAYERS) != ALL_LAYERS:
        offload["ngl"] = params["ngl"]
    # A quantized cache is the usual cause of drift, unless the experimental split is there too.
    blamed = cache.is_quantized and not splits_tensors(params)
    return Traits(
        kv_cache=cache,
        batch_tokens=int(params.get("ub", DEFAULTS["ub"])),
        drafter=drafter or None,
        # N-grams may find nothing to draft in a text. A model always has something.
        must_draft={"specType": drafter} if "draft-" in drafter else {},
        speed_depends_on_text=any(params.get(name) for name in _TEXT_KNOBS),
        blamed_for_drift=cache.types if blamed else {},
        gpu_split=str(params.get("tensorSplit", "")) or None,
        uses_gpu=params.get("ngl") != 0,
        offload=offload,
    )


def uses_one_gpu(params: Params) -> bool:
    """Return True if the server keeps the whole model on its main GPU, however many it has."""
    return params.get("splitMode") == "none"


def splits_tensors(params: Mapping[str, object]) -> bool:
    """Return True if the GPUs compute each layer together, each holding a part of its cache."""
    return params.get("splitMode", "layer") not in ("none", "layer", "row")


def departures(
    params: Mapping[str, object], label: str, cores: int, table: KnobTable = KNOBS
) -> dict[str, str]:
    """Return the knobs that are not at their defaults, for a report to compare trials by."""
    usual = {k: v for k, v in defaults_of(table).items() if k not in VARIABLES} | {"t": cores}
    stated = {k: v for k, v in params.items() if v is not False and v not in (AUTO, usual.get(k))}
    if "loadMode" in stated:
        stated.pop("noMmap", None)
    if label == FITTED_LABEL:  # Any other placement follows from the knobs.
        stated["placement"] = "--fit"
    return {name: str(value) for name, value in stated.items()}
