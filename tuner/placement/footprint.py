"""A model's memory needs, layer by layer, and what a layout of them asks of each device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Layer:
    fixed_mib: float
    """The weights and the cache that are wherever the layer is."""
    movable_mib: float = 0
    """The experts, or a dense model's feed-forward weights, which can stay behind on the CPU."""


@dataclass(frozen=True)
class Scratch:
    """The compute buffer, in MiB. A device needs the largest of those that apply to it."""

    layer: float = 0
    first_layer: float = 0
    output: float = 0
    staging: float = 0
    """Added to `layer` on the first GPU, to which the CPU's weights are copied for a prompt."""
    host: float = 0


@dataclass(frozen=True)
class Footprint:
    """For one context size, batch size and KV type."""

    layers: Sequence[Layer]
    """The model's blocks, then its output layer."""
    scratch: Scratch = Scratch()
    host_mib: float = 0
    overridden_mib: float = 0
    """Weights that a tensor override keeps on the CPU."""
    companions_mib: Sequence[float] = field(default_factory=tuple)
    """By GPU: what stays there whatever the layout, such as a projector or a draft's scratch."""
    spread_mib: float = 0
    """What follows the split without being a layer: a draft model, adapters, the expert cache."""
    output_first: bool = True
    """Whether a partial offload starts with the output layer. On old builds it comes last."""

    @cached_property
    def _fixed_before(self) -> list[float]:
        return [0, *accumulate(layer.fixed_mib for layer in self.layers)]

    @cached_property
    def _movable_before(self) -> list[float]:
        return [0, *accumulate(layer.movable_mib for layer in self.layers)]

    def on_gpus(self, ngl: int) -> range:
        total = len(self.layers)
        end = total if self.output_first or ngl >= total else total - 1
        return range(max(0, end - ngl), end)

    def held_mib(self, span: range, thinned: int) -> float:
        """Layers on a GPU, when the first `thinned` of the model leave their movable part."""
        whole_from = min(max(span.start, thinned), span.stop)
        fixed = self._fixed_before[span.stop] - self._fixed_before[span.start]
        return fixed + self._movable_before[span.stop] - self._movable_before[whole_from]

    def offloaded_mib(self, ngl: int, thinned: int) -> float:
        everything = self.held_mib(range(len(self.layers)), 0)
        return everything - self.held_mib(self.on_gpus(ngl), thinned) + self.overridden_mib

    def gpu_mib(self, position: int, span: range, ngl: int, thinned: int) -> float:
        """What the GPU at `position` in the server's order needs to hold the layers in `span`."""
        offloaded = len(self.on_gpus(ngl))
        share = len(span) / offloaded if offloaded else float(position == 0)
        held = self.held_mib(span, thinned) + share * self.spread_mib
        return held + self.working_mib(position, span, ngl, thinned)

    def working_mib(self, position: int, span: range, ngl: int, thinned: int) -> float:
        output = len(self.layers) - 1
        stages = position == 0 and self.offloaded_mib(ngl, thinned) > 1e-6
        scratch = max(
            self.scratch.layer + self.scratch.staging if stages else 0,
            self.scratch.layer if span and span.start < output else 0,
            self.scratch.first_layer if 0 in span else 0,
            self.scratch.output if output in span else 0,
        )
        companions = self.companions_mib[position] if position < len(self.companions_mib) else 0
        return scratch + companions


@dataclass(frozen=True)
class Layout:
    ngl: int
    thinned: int
    counts: tuple[int, ...]
    """Layers on each GPU, in the server's order."""
    tensor_shares: tuple[float, ...] | None = None
    """If set, every layer is divided among the GPUs in these proportions instead."""


def gpu_usage_mib(footprint: Footprint, layout: Layout) -> list[float]:
    ngl, thinned, everything = layout.ngl, layout.thinned, footprint.on_gpus(layout.ngl)
    if shares := layout.tensor_shares:
        held = footprint.held_mib(everything, thinned) + footprint.spread_mib
        return [
            held * share / sum(shares) + footprint.working_mib(position, everything, ngl, thinned)
            for position, share in enumerate(shares)
        ]
    edges = pairwise(accumulate(layout.counts, initial=everything.start))
    return [
        footprint.gpu_mib(position, range(start, stop), ngl, thinned)
        for position, (start, stop) in enumerate(edges)
    ]


def host_usage_mib(footprint: Footprint, layout: Layout) -> float:
    scratch = footprint.scratch
    computes = len(footprint.on_gpus(layout.ngl)) < len(footprint.layers)
    working = max(scratch.first_layer, scratch.output) if computes else 0
    stranded = 0 if layout.counts else footprint.spread_mib
    offloaded = footprint.offloaded_mib(layout.ngl, layout.thinned)
    return footprint.host_mib + offloaded + stranded + max(scratch.host, working)
