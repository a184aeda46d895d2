"""How much of a model a configuration fails to keep where it runs fastest."""

from tuner.records import Candidate
from tuner.space.grid import Grid
from tuner.space.knobs import PACKED
from tuner.space.layers import parse_shares


def overflow(grid: Grid, candidate: Candidate) -> tuple[float, float]:
    """The MiB on the CPU; and, where the largest card is filled first, the others' share."""
    rooms = [grid.setting.room_of(gpu) for gpu in grid.gpus_of(candidate.params)]
    packed = candidate.choices.get("tensorSplit") == PACKED and rooms[0] == max(rooms)
    shares = parse_shares(candidate.params["tensorSplit"]) if packed else None
    return candidate.estimate.offloaded, 1 - shares[0] / sum(shares) if shares else 0
