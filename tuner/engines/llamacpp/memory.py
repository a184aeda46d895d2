"""Estimating a configuration's memory from the headers of the files that it loads."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from tuner.engines.base import HOST
from tuner.engines.llamacpp import buffers, drafts, solver
from tuner.engines.llamacpp.buffers import read_projector
from tuner.engines.llamacpp.build import sibling_tool
from tuner.engines.llamacpp.command import Renderer
from tuner.engines.llamacpp.fit import (
    DEFAULT_MARGIN_MIB,
    DeviceEstimate,
    FitTool,
    split_by_free_memory,
)
from tuner.engines.llamacpp.flags import parse_flags
from tuner.engines.llamacpp.footprint import (
    Footprint,
    Layer,
    Scratch,
    gpu_usage_mib,
    host_usage_mib,
)
from tuner.engines.llamacpp.knobs import ALL_LAYERS, MTP, kv_bits, spec_types
from tuner.engines.llamacpp.logs import device_of
from tuner.engines.llamacpp.model import GgufModel, read_header
from tuner.engines.llamacpp.pooling import embeds_each_token, is_encoder
from tuner.progress import Listener
from tuner.records import Estimate, Gpu, Params
from tuner.units import MIB

_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
_FEED_FORWARD = re.compile(r"\.ffn_(up|down|gate)\.")
_BLOCK = re.compile(r"blk\.(\d+)\.")
NO_PIPELINE: Params = {"overrideTensor": "no-pipeline=CPU"}
"""An override that matches no tensor, and so only turns off pipeline parallelism.

llama.cpp has no flag for that, but any tensor override prevents it.
"""
_LIMITS_OUTPUTS_FLAG = "--sse-ping-interval"
"""The sign that a build limits its outputs, where there is no llama-fit-params to ask.

No flag came with `n_outputs_max`, but this one came soon after.
"""
_LAZY_TENSOR = "per_layer_token_embd.weight"
_LAZY_ABOVE_MIB = 4096
_NEVER_LAZY = ("gemma3n",)
_SAMPLER_ROWS = 3
"""MTP samples its drafts on the device, in as much room as this many rows of logits."""
_FIT_PASSES = 3
"""The most fits to run, since what the tool overlooks depends a little on its own placement."""
_ROUNDING_MIB = 3
"""The most that llama-fit-params under-reports a device by: it rounds three figures down."""


@dataclass(frozen=True)
class Weights:
    """The sizes of a model's weights, by layer and by what an override does with them."""

    layers: list[Layer]
    embeddings_mib: float
    overridden_mib: dict[str, float]
    largest_mib: float


class Memory:
    """The planner's memory estimator for one job.

    llama-fit-params (the tool) sizes a different load from the server's. It reserves logits for a
    whole batch, counts lazy tensors, and ignores any draft, projector or shared pool. So both loads
    are estimated from the headers, and the difference corrects the tool's figures and margins.
    """

    def __init__(
        self,
        model: GgufModel,
        draft: drafts.DraftFiles,
        renderer: Renderer,
        listener: Listener,
        shares_gpus: bool = False,
    ) -> None:
        self.shares_gpus = shares_gpus
        """Whether a trial may be using the GPUs. If so the tool, which opens them, must not run."""
        self.idle_fits: dict[bool, Params | None] = {}
        """The planner's cache of --fit placements from before any trial, by `as_baseline`."""
        self.sizing_knobs = ("ctx", *renderer.space.table.affecting("memory"))
        self._model = model
        self._draft = draft
        self._renderer = renderer
        self._tool = FitTool(renderer, self._fit_command(), listener)
        self._footprints: dict[object, Footprint] = {}
        self._fixed = {
            spelling: flag.values[0] if flag.values else flag.name
            for flag in parse_flags(renderer.launch.flags, renderer.build.options)
            for spelling in flag.spellings
        }
        projector = self._fixed.get("--mmproj")
        self._projector = read_projector(Path(projector)) if projector else None
        self._adapters_mib = _files_mib(self._fixed.get("--lora"))

    def footprint(self, params: Params) -> Footprint:
        """Return a quick estimate, from the headers alone."""
        key = tuple(params.get(name) for name in self.sizing_knobs)
        if key not in self._footprints:
            footprint = self._server_footprint(params, self._context(params))
            host_mib = footprint.host_mib + self._copies_mib(params)
            self._footprints[key] = replace(footprint, host_mib=host_mib)
        return self._footprints[key]

    def state_mib(self, params: Params) -> float:
        """Return the size of one conversation's cache, at the depth that is timed."""
        context = replace(self._context(params), tokens=self._renderer.spec.depth, slots=1)
        layers = range(self._model.layers - self._model.mtp_layers)
        return sum(self._cache_mib(self._model, layer, context) for layer in layers)

    def _copies_mib(self, params: Params) -> float:
        """Return the RAM that checkpoints and the prompt cache grow to under an agent's workload.

        Turns add checkpoints up to the limit, and the cache takes a copy of each idle slot.
        """
        if not self._renderer.spec.cached_tokens:
            return 0
        stated, context = self._renderer.space.stated(params), self._context(params)
        each_mib = buffers.checkpoint_mib(self._model, context)
        checkpoints_mib = context.slots * int(stated.get("ctxCheckpoints", 0)) * each_mib
        copies_mib = context.slots * self.state_mib(params) + checkpoints_mib
        limit_mib = int(stated.get("cacheRam", 0))
        return checkpoints_mib + (copies_mib if limit_mib < 0 else min(copies_mib, limit_mib))

    def refine(self, params: Params, rough: Estimate) -> Estimate | None:
        """Return `rough` as corrected by llama-fit-params, or None without it. This is slow."""
        if self.shares_gpus or not (printed := self._tool.estimate(params)):
            return None
        errors = self._errors_mib(params, printed)

        def corrected(name: str, rough_mib: float) -> float:
            return round(max(0, rough_mib + errors.get(name, 0)), 2)

        names = [gpu.device.name for gpu in self._renderer.space.context.gpus]
        return Estimate(
            gpus=list(map(corrected, names, rough.gpus)),
            host=corrected(HOST, rough.host),
            offloaded=rough.offloaded,
        )

    def fit(self, params: Params, room_mib: Sequence[float], *, as_baseline: bool) -> Params | None:
        """Return the placement that the build would choose itself, given this room on each GPU.

        For the baseline, the build's default margin applies wherever it leaves less room.
        """
        if not (free_mib := self._tool.free_mib(params)):
            return None
        placement: Params = {"ngl": ALL_LAYERS}
        if len(room_mib) > 1:
            placement["tensorSplit"] = split_by_free_memory(self._model.layers, free_mib)
        uncounted_mib = self._uncounted_mib(params | placement)
        stated = self._renderer.settings.baseline_margins_mib or [DEFAULT_MARGIN_MIB]
        owns = (
            stated * len(free_mib)
            if len(stated) == 1
            else stated + [DEFAULT_MARGIN_MIB] * len(free_mib)
        )
        for fit_pass in range(_FIT_PASSES):
            margins = []
            for free, room, uncounted, own in zip(
                free_mib, room_mib, uncounted_mib, owns, strict=False
            ):
                margin = free - room + uncounted
                if as_baseline:  # An older server's own fitting overlooks as much as the tool does.
                    extra = uncounted if self._limits_outputs else 0
                    margin = max(margin, own + extra)
                margins.append(round(margin))
            answer = self._tool.fit(params, margins, free_mib)
            if answer is None or answer == placement:
                return answer
            if fit_pass > 0 and answer["ngl"] == 0:  # Only the tool's logits found no room.
                break
            placement = answer
            # The GPUs are filled from the last, which is sized before a pipeline can form.
            uncounted_mib = self._uncounted_mib(params | NO_PIPELINE | placement)
        return placement

    def _fit_command(self) -> list[str]:
        return sibling_tool(self._renderer.build, "fit-params") or []

    def _cache_mib(self, model: GgufModel, layer: int, context: buffers.Context) -> float:
        return buffers.cache_mib(model, layer, context)

    @cached_property
    def _limits_outputs(self) -> bool:
        """Whether the server reserves logits only for the tokens that it samples."""
        seen = self._tool.limits_outputs()
        return _LIMITS_OUTPUTS_FLAG in self._renderer.build.options if seen is None else seen

    def _errors_mib(self, params: Params, printed: dict[str, DeviceEstimate]) -> dict[str, float]:
        """Return how far the tool's figures show the header's estimate to fall short, by device."""
        footprint = self._tool_footprint(params)
        whole = self._usage_mib(footprint, params)
        held = self._usage_mib(replace(footprint, scratch=Scratch()), params)
        # A build with BLAS prints the host's compute buffer doubled, once for each backend.
        hidden = self._hidden_by_logits(params) | {HOST}
        errors = {}
        for name in printed.keys() & whole.keys():
            ours, theirs = whole[name], sum(printed[name])
            if name in hidden:
                ours, theirs = held[name], printed[name].held_mib
            agrees = theirs <= ours <= theirs + _ROUNDING_MIB
            errors[name] = 0 if agrees else theirs + _ROUNDING_MIB / 2 - ours
        return errors

    def _hidden_by_logits(self, params: Params) -> set[str]:
        """Return the devices on which the tool's compute buffer says nothing about the server's.

        The tool's batch of logits sets the buffer's size there, and reuses the room of earlier
        steps.
        """
        if not self._limits_outputs:
            return set()
        footprint = self._tool_footprint(params)
        layout = solver.stated_layout(footprint, params, len(self._gpus(params)))
        (scratch,) = footprint.scratches(layout.ngl, layout.n_cpu_ffn)
        without = self._usage_mib(replace(footprint, scratch=replace(scratch, output=0)), params)
        whole = self._usage_mib(footprint, params)
        return {name for name in whole if whole[name] > without[name]}

    def _uncounted_mib(self, params: Params) -> list[float]:
        """Return how much more the server's own --fit counts than the tool, on each GPU in use."""
        dry = replace(self._context(params), dry=True)
        server = self._usage_mib(self._server_footprint(params, dry), params)
        tool = self._usage_mib(self._tool_footprint(params), params)
        if printed := self._tool.estimate(params):
            for name, error in self._errors_mib(params, printed).items():
                server[name] += error
                if name in self._hidden_by_logits(params):
                    tool[name] = sum(printed[name]) + _ROUNDING_MIB / 2
                else:
                    tool[name] += error
        return [server[gpu.device.name] - tool[gpu.device.name] for gpu in self._gpus(params)]

    def _usage_mib(self, footprint: Footprint, params: Params) -> dict[str, float]:
        names = [gpu.device.name for gpu in self._gpus(params)]
        layout = solver.stated_layout(footprint, params, len(names))
        usage = dict(zip(names, gpu_usage_mib(footprint, layout), strict=True))
        return usage | {HOST: host_usage_mib(footprint, layout)}

    def _tool_footprint(self, params: Params) -> Footprint:
        """Return the footprint of the load that llama-fit-params sizes."""
        context = self._context(params | {"specType": "none"})
        slots = 1 if context.shared else context.slots
        context = replace(context, slots=slots, outputs=context.ubatch, dry=True)
        footprint = self._model_footprint(self._model, params, context, loads_mtp=False)
        return replace(footprint, spread_mib=int(params.get("moeCacheMib", 0)))

    def _server_footprint(self, params: Params, context: buffers.Context) -> Footprint:
        """Return the footprint of the server's load, with its adapters, draft and projector."""
        uses_mtp = MTP in spec_types(params)
        footprint = self._model_footprint(self._model, params, context, loads_mtp=uses_mtp)
        footprint = replace(
            footprint,
            spread_mib=self._adapters_mib + int(params.get("moeCacheMib", 0)),
            host_mib=footprint.host_mib - self._lazy_mib(params),
        )
        if draft := self._draft.loaded_by(params):
            footprint = self._with_draft(footprint, draft, params)
        elif uses_mtp and self._model.mtp_layers:
            footprint = self._with_own_mtp(footprint, params)
        if self._projector:
            mib = self._projector.mib(flash_attention=context.flash_attention)
            footprint = self._with_fixed_mib(footprint, mib, self._projector_device(params), params)
        return footprint

    def _projector_device(self, params: Params) -> str | None:
        """Return the projector's device: a name, "none" for the host, or None for the first GPU.

        A build without -mmdev takes its first local GPU, whatever the order in --device.
        """
        if self._has_flag("--no-mmproj-offload"):
            return "none"
        if "-mmdev" in self._renderer.build.options:
            return self._fixed.get("-mmdev")
        return min((g.device.name for g in self._gpus(params) if not g.device.rpc), default=None)

    def _with_own_mtp(self, footprint: Footprint, params: Params) -> Footprint:
        """Add the context in which the model's last blocks draft."""
        model, context = self._model, self._draft_context(params)
        blocks = range(model.layers - model.mtp_layers, model.layers)
        footprint = self._with_caches(footprint, model, blocks, context)
        # A logical batch's hidden states are kept for that context, on the output layer's device.
        *layers, output = footprint.layers
        batch = min(int(self._renderer.space.stated(params)["b"]), context.tokens)
        width = model.number("embedding_length")
        hidden_mib = 4 * width * batch / MIB if self._limits_outputs else 0
        return replace(
            footprint,
            layers=[*layers, replace(output, fixed_mib=output.fixed_mib + hidden_mib)],
            mtp_scratch=buffers.scratch(model, blocks, context),
        )

    def _with_draft(self, footprint: Footprint, model: GgufModel, params: Params) -> Footprint:
        device = "none" if self._fixed.get("-ngld") == "0" else self._fixed.get("-devd")
        gpus, uses_mtp = self._gpus(params), MTP in spec_types(params)
        # A draft inherits neither overrides nor the expert cache, which would prevent a pipeline.
        own = {k: v for k, v in params.items() if k not in ("overrideTensor", "moeCacheMib")}
        draft = self._model_footprint(
            model, own, self._draft_context(own), loads_mtp=uses_mtp, runs_mtp=uses_mtp
        )
        inputs_mib = (draft.scratch.pipelined or draft.scratch).host
        footprint = replace(footprint, host_mib=footprint.host_mib + draft.host_mib + inputs_mib)
        if gpus and (device is None or "," in device):
            return replace(footprint, draft=draft)
        return self._with_fixed_mib(footprint, draft.whole_mib, device, params)

    def _with_fixed_mib(
        self, footprint: Footprint, mib: float, device: str | None, params: Params
    ) -> Footprint:
        """Add a fixed amount to the named device, or else to the first GPU. "none" is the host."""
        names = [gpu.device.name for gpu in self._gpus(params)]
        if device == "none" or not names:
            return replace(footprint, host_mib=footprint.host_mib + mib)
        companions = list(footprint.companions_mib)
        companions[names.index(device) if device in names else 0] += mib
        return replace(footprint, companions_mib=companions)

    def _model_footprint(
        self,
        model: GgufModel,
        params: Params,
        context: buffers.Context,
        *,
        loads_mtp: bool,
        runs_mtp: bool = False,
    ) -> Footprint:
        """Return the footprint of one file with one context, for its trunk or its MTP blocks."""
        trunk = model.layers - model.mtp_layers
        blocks = range(trunk, model.layers) if runs_mtp and model.mtp_layers else range(trunk)
        loaded = model.layers if loads_mtp else trunk
        weights = weights_of(model, loaded, str(params.get("overrideTensor", "")))
        gpus = self._gpus(params)
        footprint = Footprint(
            layers=weights.layers,
            scratch=buffers.scratch(model, blocks, context, weights.largest_mib),
            host_mib=weights.embeddings_mib,
            overridden_mib=weights.overridden_mib.get(HOST, 0),
            companions_mib=[weights.overridden_mib.get(gpu.device.logged_as, 0) for gpu in gpus],
            staging_gpu=self._staging_gpu(params, context),
            # llama.cpp changed this order within days of adding --fit, the nearest sign in --help.
            output_first="--fit" in self._renderer.build.options,
        )
        return self._with_caches(footprint, model, blocks, context)

    def _staging_gpu(self, params: Params, context: buffers.Context) -> int | None:
        """Return the position of the GPU to which a prompt copies the CPU's weights, if any."""
        stated = self._renderer.space.stated(params)
        least = stated["opOffloadMinBatch"]
        is_off = stated["noOpOffload"] or self._has_flag("--no-op-offload")
        if is_off or (isinstance(least, int) and context.ubatch < least):
            return None
        return next((i for i, gpu in enumerate(self._gpus(params)) if not gpu.device.rpc), None)

    def _with_caches(
        self, footprint: Footprint, model: GgufModel, blocks: range, context: buffers.Context
    ) -> Footprint:
        caches = {block: self._cache_mib(model, block, context) for block in blocks}
        if self._has_flag("--no-kv-offload", "-nkvo"):
            return replace(footprint, host_mib=footprint.host_mib + sum(caches.values()))
        layers = [
            Layer(layer.fixed_mib + caches.get(index, 0), layer.movable_mib)
            for index, layer in enumerate(footprint.layers)
        ]
        return replace(footprint, layers=layers)

    def _context(self, params: Params) -> buffers.Context:
        renderer, gpus = self._renderer, self._gpus(params)
        stated = renderer.space.stated(params)
        tokens, slots = renderer.context(params)
        ubatch = min(int(stated["ub"]), int(stated["b"]), tokens)
        shared = renderer.settings.shared_ctx
        if is_encoder(self._model):  # It attends within a batch, which the context does not limit.
            most = max(tokens, slots * renderer.spec.ctx) if shared else tokens
            tokens = ubatch = min(int(stated["ub"]), int(stated["b"]), most)
            shared = True
        drafted = drafts.longest_draft(stated, self._fixed, renderer.build.options)
        unpooled = embeds_each_token(renderer.settings.serves, renderer.launch.flags, self._model)
        samples_only = self._limits_outputs and not unpooled
        no_pipeline = stated.get("overrideTensor") or stated.get("moeCacheMib")
        no_pipeline = no_pipeline or self._has_flag("--no-kv-offload", "-nkvo")
        return buffers.Context(
            tokens=tokens,
            slots=slots,
            shared=shared,
            ubatch=ubatch,
            key_bits=kv_bits(stated["ctk"]),
            value_bits=kv_bits(stated["ctv"]),
            flash_attention=stated.get("flashAttn", "off") != "off",
            full_size_window=bool(stated["swaFull"]) or self._has_flag("--swa-full"),
            outputs=min(ubatch, slots * (1 + drafted)) if samples_only else ubatch,
            limits_outputs=self._limits_outputs,
            rollback=drafted if drafts.rolls_back(params) else 0,
            can_pipeline=len(gpus) > 1 and stated["splitMode"] == "layer" and not no_pipeline,
            dequantizes=any(gpu.device.name.startswith(("CUDA", "ROCm")) for gpu in gpus),
        )

    def _draft_context(self, params: Params) -> buffers.Context:
        context = self._context(params)
        stated = self._fixed.get("--spec-draft-n-ubatch", "")
        ubatch = int(stated) if stated.isdecimal() else 0
        return replace(
            context,
            ubatch=ubatch or context.ubatch,
            key_bits=kv_bits(self._fixed.get("-ctkd", "f16")),
            value_bits=kv_bits(self._fixed.get("-ctvd", "f16")),
            outputs=context.slots + (_SAMPLER_ROWS if MTP in spec_types(params) else 0),
            rollback=0,
        )

    def _lazy_mib(self, params: Params) -> float:
        """Return the size of the per-layer embeddings, if the server leaves them on disk."""
        tensor = self._model.tensors.get(_LAZY_TENSOR)
        can_be_lazy = "--lazy-mode" in self._renderer.build.options
        if not (tensor and can_be_lazy) or self._model.architecture in _NEVER_LAZY:
            return 0
        mib, mode = tensor.size_bytes / MIB, self._fixed.get("--lazy-mode", "auto")
        if mode != "auto":
            return mib if mode == "on" else 0
        # With an integrated GPU, the server maps nothing unless asked to, not even this tensor.
        integrated = any(gpu.unified for gpu in self._gpus(params))
        maps = not integrated or "mmap" in str(params.get("loadMode"))
        return mib if maps and mib > _LAZY_ABOVE_MIB else 0

    def _gpus(self, params: Params) -> list[Gpu]:
        return self._renderer.space.gpus_in_use(params)

    def _has_flag(self, *flags: str) -> bool:
        return any(flag in self._renderer.launch.flags for flag in flags)


def _files_mib(paths: str | None) -> float:
    headers = [read_header(Path(path)) for path in paths.split(",")] if paths else []
    return sum(tensor.size_bytes for header in headers for tensor in header.tensors.values()) / MIB


@lru_cache(maxsize=16)
def weights_of(model: GgufModel, loaded_layers: int, override_tensor: str) -> Weights:
    """Return the sizes of a model's weights, by where they are placed."""
    sizes = {name: tensor.size_bytes / MIB for name, tensor in model.tensors.items()}
    # A model whose output is tied to its embeddings loads them a second time, as the last layer.
    if not is_encoder(model):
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
    return Weights(list(map(Layer, fixed, movable)), embeddings, dict(overridden), largest)


def _overrides(override_tensor: str) -> list[tuple[re.Pattern[str], str]]:
    """Return the pattern and the device of each entry in an --override-tensor value."""
    overrides = []
    for entry in filter(None, override_tensor.split(",")):
        pattern, _, buffer = entry.rpartition("=")
        try:
            overrides.append((re.compile(pattern), device_of(buffer)))
        except re.error:  # The server may still accept a pattern that Python cannot read.
            continue
    return overrides
