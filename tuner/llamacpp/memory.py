"""Estimating a configuration's memory from the headers of the files that it loads."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from tuner.llamacpp import buffers
from tuner.llamacpp.fit import FitTool
from tuner.llamacpp.fixed import split_flags
from tuner.llamacpp.flags import Renderer
from tuner.llamacpp.header import read_header
from tuner.llamacpp.logs import HOST, device_of
from tuner.llamacpp.model import Model, read_model
from tuner.placement.footprint import Footprint, Layer
from tuner.records import Estimate, Params
from tuner.space.knobs import OWN_MTP, kv_bits
from tuner.units import MIB

_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
_FEED_FORWARD = re.compile(r"\.ffn_(up|down|gate)\.")
_BLOCK = re.compile(r"blk\.(\d+)\.")
_SIZING_KNOBS: tuple[str, ...] = (
    "ub",
    "b",
    "ctk",
    "ctv",
    "flashAttn",
    "devices",
    "overrideTensor",
    "moeCacheMib",
)
_SIZING_KNOBS += ("specType", "ctx")
_PROJECTOR_SCRATCH = 0.35
"""As a share of the projector's weights. It depends on the image size, so a boot corrects it."""


@dataclass(frozen=True)
class _Weights:
    layers: list[Layer]
    embeddings_mib: float
    overridden_mib: dict[str, float]
    largest_mib: float


class Memory:
    """The planner's estimator for one job."""

    def __init__(self, model: Model, job: Renderer, *, refining: bool = True) -> None:
        """Refining opens the GPUs, so it must be off if a trial may be running on them."""
        self._model = model
        self._job = job
        self._refining = refining
        self._footprints: dict[object, Footprint] = {}
        options = job.build.options
        self._fixed = {
            spelling: values[0] if values else flag
            for flag, values in split_flags(job.launch.flags, options)
            for spelling in options[flag].flags
        }
        self._draft = read_model(Path(job.job.draft_path)) if job.job.draft_path else None
        self._projector_mib = _files_mib(self._fixed.get("--mmproj")) * (1 + _PROJECTOR_SCRATCH)
        self._adapters_mib = _files_mib(self._fixed.get("--lora"))

    @cached_property
    def _tool(self) -> FitTool | None:
        return FitTool.beside(self._job)

    def footprint(self, params: Params) -> Footprint:
        key = tuple(params.get(name) for name in _SIZING_KNOBS)
        if key not in self._footprints:
            self._footprints[key] = self._footprint(params)
        return self._footprints[key]

    def _footprint(self, params: Params) -> Footprint:
        main = self._model_footprint(self._model, params)
        first, each, spread, host = self._companions_mib(params)
        own = main.companions_mib
        return replace(
            main,
            companions_mib=[mib + each + first * (i == 0) for i, mib in enumerate(own)],
            spread_mib=spread + int(params.get("moeCacheMib", 0)),
            host_mib=main.host_mib + host,
        )

    def refine(self, params: Params, rough: Estimate) -> Estimate | None:
        """llama-fit-params knows nothing of a projector or a draft, so those are added to it."""
        # It does not load the blocks for multi-token prediction, so ours is the better estimate.
        usable = self._refining and OWN_MTP not in str(params.get("specType"))
        printed = self._tool.estimate(params) if usable and self._tool else None
        if printed is None:
            return None
        first, each, spread, host = self._companions_mib(params)
        used = self._job.grid.gpus_of(params)
        in_all = sum(mib for name, mib in printed.items() if name != HOST) or 1
        gpus = []
        for gpu, rough_mib in zip(self._job.grid.setting.gpus, rough.gpus, strict=True):
            if (own := printed.get(gpu.device.name)) is None:
                gpus.append(0.0)
                continue
            mib = own + each + first * (gpu == used[0]) + spread * own / in_all
            # It prints three figures, each rounded down. Within that, ours is the finer one.
            gpus.append(round(min(max(rough_mib, mib), mib + 3), 2))
        return Estimate(gpus=gpus, host=printed[HOST] + host, offloaded=rough.offloaded)

    def fit(self, params: Params, room_mib: Sequence[float], *, stock: bool) -> Params | None:
        return self._tool.fit(params, room_mib, stock=stock) if self._tool else None

    def _companions_mib(self, params: Params) -> tuple[float, float, float, float]:
        """What other files need: on the first GPU, on each, spread over all, and on the host."""
        has_gpu = bool(self._job.grid.setting.gpus)
        offloaded = has_gpu and not self._given("--no-mmproj-offload")
        first, host = (self._projector_mib, 0.0) if offloaded else (0.0, self._projector_mib)
        each, spread = 0.0, self._adapters_mib
        if OWN_MTP in str(params.get("specType")):  # Its blocks, and a context of their own.
            own = buffers.scratch(self._model, self._context(params), 0)
            each += max(own.first_layer, own.output) if has_gpu else 0
        if self._draft and self._job.draft_path(params):
            types = {"ctk": self._fixed.get("-ctkd", "f16"), "ctv": self._fixed.get("-ctvd", "f16")}
            draft = self._model_footprint(self._draft, {**params, **types, "overrideTensor": ""})
            held = draft.held_mib(range(len(draft.layers)), 0)
            working = max(draft.scratch.first_layer, draft.scratch.output)
            host += draft.host_mib
            if has_gpu and self._fixed.get("-ngld") != "0" and self._fixed.get("-devd") != "none":
                each, spread = each + working, spread + held
            else:
                host += held + working
        return first, each, spread, host

    def _model_footprint(self, model: Model, params: Params) -> Footprint:
        context = self._context(params)
        # Blocks for multi-token prediction are loaded only to draft with.
        drafts = OWN_MTP in str(params.get("specType"))
        loaded = model.layers - (0 if drafts else model.number("nextn_predict_layers"))
        weights = _weights(model, loaded, str(params.get("overrideTensor", "")))
        caches = [buffers.cache_mib(model, layer, context) for layer in range(loaded)]
        on_host = self._given("--no-kv-offload", "-nkvo")
        layers = list(weights.layers)
        for index, cache in enumerate([] if on_host else caches):
            layers[index] = replace(layers[index], fixed_mib=layers[index].fixed_mib + cache)
        names = [gpu.device.logged_as for gpu in self._job.grid.gpus_of(params)]
        return Footprint(
            layers=layers,
            scratch=buffers.scratch(model, context, weights.largest_mib),
            host_mib=weights.embeddings_mib + (sum(caches) if on_host else 0),
            overridden_mib=weights.overridden_mib.get(HOST, 0),
            companions_mib=[weights.overridden_mib.get(name, 0) for name in names],
            # The order changed within days of --fit, which is the nearest sign of it in the help.
            output_first="--fit" in self._job.build.options,
        )

    def _context(self, params: Params) -> buffers.Context:
        job = self._job
        stated = job.grid.setting.defaults | params
        tokens, slots = job.context(params)
        return buffers.Context(
            tokens=tokens,
            slots=slots,
            shared=job.settings.shared_ctx,
            ubatch=min(int(stated["ub"]), int(stated["b"])),
            key_bits=kv_bits(stated["ctk"]),
            value_bits=kv_bits(stated["ctv"]),
            flash_attention=stated.get("flashAttn", "off") != "off",
            full_size_window=self._given("--swa-full"),
        )

    def _given(self, *flags: str) -> bool:
        return any(flag in self._job.launch.flags for flag in flags)


def _files_mib(paths: str | None) -> float:
    headers = [read_header(Path(path)) for path in paths.split(",")] if paths else []
    return sum(tensor.size_bytes for header in headers for tensor in header.tensors.values()) / MIB


@lru_cache(maxsize=16)
def _weights(model: Model, loaded_layers: int, override_tensor: str) -> _Weights:
    sizes = {name: tensor.size_bytes / MIB for name, tensor in model.tensors.items()}
    # A model whose output is tied to its embeddings loads them a second time, as the last layer.
    sizes.setdefault("output.weight", sizes.get("token_embd.weight", 0))
    movable_name = _EXPERTS if model.has_experts else _FEED_FORWARD
    overrides = _overrides(override_tensor)
    fixed, movable = [0.0] * (model.layers + 1), [0.0] * (model.layers + 1)
    overridden: dict[str, float] = defaultdict(float)
    embeddings = largest = 0.0
    for name, mib in sizes.items():
        block = _BLOCK.match(name)
        layer = int(block[1]) if block else model.layers
        if block and layer >= loaded_layers:
            continue
        largest = max(largest, mib if block else 0)
        if device := next((device for pattern, device in overrides if pattern.search(name)), None):
            overridden[device] += mib
        elif not block and "embd" in name:
            embeddings += mib
        else:
            (movable if movable_name.search(name) else fixed)[layer] += mib
    return _Weights(list(map(Layer, fixed, movable)), embeddings, dict(overridden), largest)


def _overrides(override_tensor: str) -> list[tuple[re.Pattern[str], str]]:
    overrides = []
    for entry in filter(None, override_tensor.split(",")):
        pattern, _, buffer = entry.rpartition("=")
        try:
            overrides.append((re.compile(pattern), device_of(buffer)))
        except re.error:  # The server has the last word on a pattern that Python cannot read.
            continue
    return overrides
