"""How `ngl` and `tensorSplit` become whole layers on each GPU."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tuner.records import Value
from tuner.space.knobs import AUTO, PACKED


def parse_shares(tensor_split: Value | None) -> tuple[float, ...] | None:
    """None for a split that is absent or still to be solved."""
    if tensor_split in (None, AUTO, PACKED):
        return None
    return tuple(float(share) for share in str(tensor_split).split(","))


def format_shares(shares: Sequence[float]) -> str:
    return ",".join(f"{share:g}" for share in shares)


@lru_cache(maxsize=4096)
def layer_counts(layers: int, ngl: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Layers on each GPU, the output layer counting as the last one.

    llama.cpp does this in single precision, which decides the layers that fall on a boundary.
    """
    count = min(ngl, layers + 1)
    if not count:
        return (0,) * len(shares)
    cuts = np.cumsum(shares, dtype=np.float32)
    positions = np.arange(count, dtype=np.float32) / np.float32(count)
    owners = np.searchsorted(cuts / cuts[-1], positions, side="right")
    return tuple(int(total) for total in np.bincount(owners, minlength=len(shares)))
