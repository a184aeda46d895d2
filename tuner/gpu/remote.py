"""Adding the devices of RPC servers to the GPUs that --gpus chooses here."""

from collections.abc import Callable, Sequence

from tuner.errors import BadInput
from tuner.gpu.selection import words_of
from tuner.records import Device, Gpu

Selection = tuple[list[Gpu], dict[str, str]]


def with_remote(
    wanted: str, remote: Sequence[Device], select_local: Callable[[str], Selection]
) -> Selection:
    """All of them, and first as in llama.cpp, unless `wanted` names some and so places them."""
    by_name = {device.name.lower(): device for device in remote}
    words = [word.lower() if _is_remote(word) else word for word in words_of(wanted)]
    named = list(filter(_is_remote, words))
    offered = ", ".join(f"{device.name} ({device.rpc})" for device in remote)
    for word in named:
        if word not in by_name or named.count(word) > 1:
            raise BadInput(
                f"--gpus names {word.upper()} twice."
                if word in by_name
                else f"There is no device {word.upper()}.",
                f"Choose among {offered}." if remote else "Give --rpc the servers' addresses.",
            )
    own = [word for word in words if word not in named]
    try:
        local, env = select_local((",".join(own) or "none") if named else wanted)
    except BadInput as error:
        if not remote:
            raise
        remedy = f"Remote devices go by name: {offered}. As for this machine's: {error.remedy}"
        raise BadInput(error.cause, remedy) from error
    if named and len(local) != len(own):
        raise BadInput(f"--gpus {wanted} mixes names with all or none.", "Name each GPU.")
    first = max((gpu.number for gpu in local), default=-1) + 1
    lent = {name: Gpu(number=n, device=by_name[name]) for n, name in enumerate(by_name, first)}
    if not named:
        return [*lent.values(), *local], env
    locals_in_turn = iter(local)
    return [lent.get(word) or next(locals_in_turn) for word in words], env


def _is_remote(word: str) -> bool:
    return word.upper().startswith("RPC")
