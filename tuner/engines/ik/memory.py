"""How the fork's use of memory differs from llama.cpp's."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from tuner.engines.llamacpp import buffers
from tuner.engines.llamacpp.footprint import Footprint
from tuner.engines.llamacpp.knobs import splits_tensors
from tuner.engines.llamacpp.memory import Memory
from tuner.engines.llamacpp.model import GgufModel
from tuner.records import Params
from tuner.units import MIB

_F32 = 4


def has_latent_attention(model: GgufModel) -> bool:
    return model.number("attention.kv_lora_rank") > 0


@dataclass(frozen=True)
class IkFootprint(Footprint):
    """A footprint under the fork's reading of -ts and --n-cpu-moe."""

    sizes_mib: tuple[float, ...] = ()
    """What each layer weighs in a split: its cache and all its tensors, wherever they end up."""

    def counts_for(self, ngl: int, shares: tuple[float, ...]) -> tuple[int, ...]:
        """Return each GPU's layers. A split divides their size, and not their number."""
        span = self.on_gpus(ngl)
        return _counts(self.sizes_mib[span.start : span.stop], self.scratch.layer, shares)

    def shares_for(self, ngl: int, counts: tuple[int, ...]) -> tuple[float, ...]:
        """Return each GPU's part in thousandths, which is fine enough to tell any layer apart."""
        edges = pairwise(accumulate(counts, initial=self.on_gpus(ngl).start))
        parts = [self.scratch.layer + sum(self.sizes_mib[start:stop]) for start, stop in edges]
        return tuple(round(1000 * part / sum(parts)) for part in parts)

    def held_mib(self, span: range, n_cpu_ffn: int) -> float:
        """Return the size of a GPU's layers. Each GPU gives up its share of the CPU's experts."""
        blocks = len(self.layers) - 1
        own = range(min(span.start, blocks), min(span.stop, blocks))
        thinned = range(own.stop - len(own) * min(n_cpu_ffn, blocks) // blocks, own.stop)
        experts_mib = super().held_mib(thinned, 0) - super().held_mib(thinned, blocks)
        return super().held_mib(span, 0) - experts_mib


@lru_cache(maxsize=4096)
def _counts(
    sizes_mib: tuple[float, ...], compute_mib: float, shares: tuple[float, ...]
) -> tuple[int, ...]:
    """Return the layers on each GPU, when each stops at the edge that is nearest to its share."""
    before = [0, *accumulate(sizes_mib)]
    total_mib, edges = before[-1] + compute_mib * len(shares), [0]
    for gpus, share in enumerate(accumulate(shares[:-1]), start=1):
        wanted_mib = total_mib * share / sum(shares) - gpus * compute_mib
        gaps = [abs(mib - wanted_mib) for mib in before]
        edges.append(min(range(edges[-1], len(before)), key=gaps.__getitem__))
    return tuple(stop - start for start, stop in pairwise([*edges, len(sizes_mib)]))


@dataclass(frozen=True)
class _Context(buffers.Context):
    mla: int = 0


class IkMemory(Memory):
    """The planner's memory estimator for the fork, from the headers alone."""

    def _fit_command(self) -> list[str]:
        """Return nothing. A llama-fit-params in the same folder would be llama.cpp's."""
        return []

    def _context(self, params: Params) -> buffers.Context:
        """Return the settings of a cache that is one pool, with a window as long as the rest."""
        return replace(
            _Context(**_fields_of(super()._context(params))),
            shared=True,
            full_size_window=not self._has_flag("--swa-compress"),
            mla=int(self._renderer.space.stated(params)["mla"]),
        )

    def _cache_mib(self, model: GgufModel, layer: int, context: buffers.Context) -> float:
        """Return a layer's cache. With -mla it is latent, even for a file that predates that."""
        assert isinstance(context, _Context)
        if not (context.mla and has_latent_attention(model)):
            return super()._cache_mib(model, layer, context)
        rank = model.number("attention.kv_lora_rank")
        bits = (rank + model.number("rope.dimension_count")) * context.key_bits
        if context.mla == 1 and not context.flash_attention:
            bits += rank * context.value_bits
        return context.cells * bits / 8 / MIB

    def _model_footprint(
        self, model: GgufModel, params: Params, context: buffers.Context, **mtp: bool
    ) -> Footprint:
        footprint = super()._model_footprint(model, params, context, **mtp)
        whole = super()._model_footprint(model, params | {"overrideTensor": ""}, context, **mtp)
        expanded_mib, scratch = self._expanded_mib(model, params, context), footprint.scratch
        scratch = replace(
            scratch,
            layer=scratch.layer + expanded_mib,
            first_layer=scratch.first_layer + expanded_mib,
        )
        sizes = [layer.fixed_mib + layer.movable_mib for layer in whole.layers]
        sizes[-1] += max(0, scratch.output - scratch.layer)
        copies_mib = self._replicated_mib(model, params, context)
        return replace(
            IkFootprint(**_fields_of(footprint)),
            scratch=scratch,
            sizes_mib=tuple(sizes),
            companions_mib=[mib + copies_mib for mib in footprint.companions_mib],
            output_first=False,
        )

    def _expanded_mib(self, model: GgufModel, params: Params, context: buffers.Context) -> float:
        """Return the room in which -mla 2 and 3 expand the latent cache for a prompt."""
        stated = self._renderer.space.stated(params)
        if int(stated["mla"]) < 2 or not has_latent_attention(model):
            return 0
        head = model.number("attention.value_length_mla") or model.number("attention.value_length")
        mib = 2 * head * model.number("attention.head_count") * context.cells * _F32 / MIB
        return min(mib, int(stated.get("amb", 0)) or mib)

    def _replicated_mib(self, model: GgufModel, params: Params, context: buffers.Context) -> float:
        """Return what a GPU holds beyond its share, since a latent cache cannot be divided."""
        if not (splits_tensors(params) and has_latent_attention(model)):
            return 0
        cache_mib = sum(self._cache_mib(model, layer, context) for layer in range(model.layers))
        return cache_mib * (1 - 1 / len(self._gpus(params)))


def _fields_of(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
