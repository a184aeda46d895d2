"""How much memory a trial may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.records import VramPeak

HOST_RESERVE_MIB = 512
"""For the server's own code and vocabulary, and so that the rest of the system need not swap."""


@dataclass(frozen=True)
class Limits:
    """The sequences have an entry for each GPU of the run."""

    free_mib: Sequence[int]
    metered: Sequence[bool]
    """Whether the driver reports use. Its figure includes overhead that the server's omits."""
    headroom_mib: int
    vram_limit_mib: Sequence[int] | None
    available_ram_mib: Callable[[], int]

    def budget_mib(self, index: int, free_mib: float) -> float:
        budget = free_mib - self.headroom_mib
        return min(budget, self.vram_limit_mib[index]) if self.vram_limit_mib else budget

    def breach(self, index: int, peak: VramPeak) -> str | None:
        """How a measured peak broke a limit, if it did."""
        if not peak.own:
            return None
        if self.vram_limit_mib and peak.own > (limit := self.vram_limit_mib[index]):
            return f"used {peak.own} MiB of GPU {peak.gpu}, over the limit of {limit}"
        if peak.free is not None and peak.free < self.headroom_mib:
            return (
                f"left {peak.free} MiB free on GPU {peak.gpu}, "
                f"under the headroom of {self.headroom_mib}"
            )
        return None
