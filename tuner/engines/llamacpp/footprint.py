"""A model's memory needs, layer by layer, and what a given layout needs on each device."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, pairwise

from tuner.engines.llamacpp.rules import layer_counts


@dataclass(frozen=True)
class Layer:
    """The memory of one block, or of the output layer."""

    fixed_mib: float
    """The weights and the cache that always stay on the layer's device."""
    movable_mib: float = 0
    """The experts, or a dense model's feed-forward weights, which can stay behind on the CPU."""


@dataclass(frozen=True)
class Attention:
    """What one kind of attention, full or windowed, adds to the compute buffer of a device."""

    layers: Sequence[int]
    """The layers of this kind, in ascending order."""
    mask_mib: float
    peak_mib: float
    """The activations of such a layer, which count where they exceed the other layers'."""

    def runs_in(self, span: range) -> bool:
        return bisect_left(self.layers, span.start) < bisect_left(self.layers, span.stop)


@dataclass(frozen=True)
class Scratch:
    """One context's compute buffer, in MiB. A device needs the largest of those that apply."""

    layer: float = 0
    first_layer: float = 0
    output: float = 0
    staging: float = 0
    """The extra room, on top of `layer`, on the GPU to which a prompt copies the CPU's weights."""
    host: float = 0
    attention: Sequence[Attention] = ()
    kept_inputs: float = 0
    """The inputs in `layer` that a pipeline keeps, with the masks, while the output layer runs."""
    blocks: range | None = None
    """The blocks that the context runs, if not all of them."""
    pipelined: "Scratch | None" = None
    """The sizes under pipeline parallelism, which applies once the GPUs hold the whole model."""

    def mib(self, span: range, output: int, *, stages: bool = False) -> float:
        """Return the size on a device that has the layers in `span`.

        `output` is the index of the output layer. `stages` is True for the GPU that computes a
        prompt with the CPU's weights.
        """
        blocks = self.blocks or range(output)
        runs = range(max(span.start, blocks.start), min(span.stop, blocks.stop))
        kinds = [kind for kind in self.attention if stages or kind.runs_in(runs)]
        masks = sum(kind.mask_mib for kind in kinds)
        first_inputs = self.first_layer - self.layer if blocks.start in runs else 0
        activations = max(
            self.layer + self.staging if stages else 0,
            self.layer if runs else 0,
            self.first_layer if blocks.start in runs else 0,
            *(kind.peak_mib + first_inputs for kind in kinds),
        )
        if output not in span:
            return masks + activations
        kept = masks + self.kept_inputs if self.kept_inputs and runs else 0
        return max(masks + activations, kept + self.output)


@dataclass(frozen=True)
class Footprint:
    """A model's memory needs for one context size, batch size and KV cache type."""

    layers: Sequence[Layer]
    """The model's blocks, then its output layer."""
    scratch: Scratch = Scratch()
    mtp_scratch: Scratch | None = None
    """The second context, in which a model drafts with its own last blocks."""
    draft: "Footprint | None" = None
    """The footprint of a draft model, whose layers are split by the same shares as these."""
    host_mib: float = 0
    overridden_mib: float = 0
    """Weights that a tensor override keeps on the CPU."""
    companions_mib: Sequence[float] = field(default_factory=tuple)
    """The memory on each GPU that does not depend on the layout, such as a projector."""
    spread_mib: float = 0
    """The memory that is split like the layers but is not one: adapters and the expert cache."""
    staging_gpu: int | None = 0
    """The position of the GPU that computes a prompt with the CPU's weights, if one does."""
    output_first: bool = True
    """Whether a partial offload starts with the output layer. On old builds it comes last."""

    @cached_property
    def _fixed_before(self) -> list[float]:
        return [0, *accumulate(layer.fixed_mib for layer in self.layers)]

    @cached_property
    def _movable_before(self) -> list[float]:
        return [0, *accumulate(layer.movable_mib for layer in self.layers)]

    @property
    def whole_mib(self) -> float:
        """The memory that one device needs to hold every layer."""
        everything = range(len(self.layers))
        return self.held_mib(everything, 0) + self.scratch.mib(everything, everything[-1])

    def scratches(self, ngl: int, n_cpu_ffn: int) -> list[Scratch]:
        """Return the compute buffer of each context under this much offloading."""
        scratches = [self.scratch, self.mtp_scratch] if self.mtp_scratch else [self.scratch]
        if n_cpu_ffn or ngl < len(self.layers):
            return scratches
        return [scratch.pipelined or scratch for scratch in scratches]

    def on_gpus(self, ngl: int) -> range:
        """Return the layers that `-ngl` puts on the GPUs."""
        total = len(self.layers)
        end = total if self.output_first or ngl >= total else total - 1
        return range(max(0, end - ngl), end)

    def counts_for(self, ngl: int, shares: tuple[float, ...]) -> tuple[int, ...]:
        """Return the number of layers that a tensor split puts on each GPU."""
        return layer_counts(len(self.layers) - 1, ngl, shares)

    def shares_for(self, ngl: int, counts: tuple[int, ...]) -> tuple[float, ...]:
        """Return a tensor split that puts this many layers on each GPU."""
        return counts

    def held_mib(self, span: range, n_cpu_ffn: int) -> float:
        """Return the size of the layers in `span`, less what `n_cpu_ffn` moves to the CPU."""
        whole_from = min(max(span.start, n_cpu_ffn), span.stop)
        fixed = self._fixed_before[span.stop] - self._fixed_before[span.start]
        return fixed + self._movable_before[span.stop] - self._movable_before[whole_from]

    def offloaded_mib(self, ngl: int, n_cpu_ffn: int) -> float:
        """Return the size of the weights and caches that stay on the CPU."""
        everything = self.held_mib(range(len(self.layers)), 0)
        return everything - self.held_mib(self.on_gpus(ngl), n_cpu_ffn) + self.overridden_mib

    @cached_property
    def gpu_mib(self) -> Callable[[int, range, int, int], float]:
        """Return `_gpu_mib` with a cache, since a search asks about each span many times."""
        return cache(self._gpu_mib)

    def _gpu_mib(self, position: int, span: range, ngl: int, n_cpu_ffn: int) -> float:
        """Return what the GPU at `position` in the server's order needs to hold `span`."""
        if on_gpus := self.on_gpus(ngl):
            start, stop = (
                (edge - on_gpus.start) / len(on_gpus) for edge in (span.start, span.stop)
            )
        else:
            start, stop = 0, float(position == 0)
        held = self.held_mib(span, n_cpu_ffn) + (stop - start) * self.spread_mib
        if self.draft:
            count = len(self.draft.layers)
            drafts = range(math.ceil(start * count - 1e-9), math.ceil(stop * count - 1e-9))
            held += self.draft.gpu_mib(position, drafts, count, 0)
        return held + self.working_mib(position, span, ngl, n_cpu_ffn)

    def working_mib(self, position: int, span: range, ngl: int, n_cpu_ffn: int) -> float:
        """Return a GPU's compute buffers plus its memory that does not depend on the layout."""
        output = len(self.layers) - 1
        stages = position == self.staging_gpu and self.offloaded_mib(ngl, n_cpu_ffn) > 1e-6
        main, *others = self.scratches(ngl, n_cpu_ffn)
        scratch = main.mib(span, output, stages=stages) + sum(s.mib(span, output) for s in others)
        companions = self.companions_mib[position] if position < len(self.companions_mib) else 0
        return scratch + companions


@dataclass(frozen=True)
class Layout:
    """A placement of a model's layers on the GPUs and the CPU."""

    ngl: int
    n_cpu_ffn: int
    """How many of the first layers keep their movable part on the CPU, as with --n-cpu-moe."""
    counts: tuple[int, ...]
    """The number of layers on each GPU, in the server's order."""
    tensor_shares: tuple[float, ...] | None = None
    """If set, every layer is divided among the GPUs in these proportions instead."""


def gpu_usage_mib(footprint: Footprint, layout: Layout) -> list[float]:
    ngl, n_cpu_ffn, everything = (
        layout.ngl,
        layout.n_cpu_ffn,
        footprint.on_gpus(layout.ngl),
    )
    if shares := layout.tensor_shares:
        held = footprint.held_mib(everything, n_cpu_ffn) + footprint.spread_mib
        held += footprint.draft.whole_mib if footprint.draft else 0
        return [
            held * share / sum(shares) + footprint.working_mib(position, everything, ngl, n_cpu_ffn)
            for position, share in enumerate(shares)
        ]
    edges = pairwise(accumulate(layout.counts, initial=everything.start))
    return [
        footprint.gpu_mib(position, range(start, stop), ngl, n_cpu_ffn)
        for position, (start, stop) in enumerate(edges)
    ]


def host_usage_mib(footprint: Footprint, layout: Layout) -> float:
    on_gpus, output = footprint.on_gpus(layout.ngl), len(footprint.layers) - 1
    on_cpu = [range(on_gpus.start), range(on_gpus.stop, output + 1)]
    working = sum(
        max(scratch.host, *(scratch.mib(span, output) for span in on_cpu))
        for scratch in footprint.scratches(layout.ngl, layout.n_cpu_ffn)
    )
    unsplit = 0 if layout.counts else footprint.spread_mib
    offloaded = footprint.offloaded_mib(layout.ngl, layout.n_cpu_ffn)
    return footprint.host_mib + offloaded + unsplit + working
