"""The fork's log: what only it says, and the rest put into the words that llama.cpp uses."""

import re

from tuner.engines.llamacpp.diagnosis import PORT_TAKEN
from tuner.records import Device

_IN_USE = re.compile(r"using device (\S+) - (\d+) MiB free")
_CARD = re.compile(r"Device (\d+): (.+?), compute capability.*?(?:VRAM: (\d+) MiB)?$", re.MULTILINE)
_REWORDED = {
    r"(load_tensors: +\S+) buffer size": r"\1 model buffer size",
    r"system info .*?n_threads=(\d+) n_threads_batch=(-?\d+)": (
        r"system_info: n_threads = \1 (n_threads_batch = \2)"
    ),
    r"couldn't bind to server socket": PORT_TAKEN,
    r"(?:unknown argument|invalid parameter for argument): ": "invalid argument: ",
    r"(?ms)^usage: .*": "",  # The help follows a bad argument, and has words such as "error".
}
_PER_DEVICE = {"model": "Estimated model buffer size", "KV": "KV cache size"}


def read_devices(log: str) -> list[Device]:
    """Return the GPUs that a load used. Without a logged total, what is free stands in for it."""
    cards = {index: (name, total) for index, name, total in _CARD.findall(log)}
    devices = []
    for name, free in _IN_USE.findall(log):
        if index := re.search(r"\d+$", name):
            about, total = cards.get(index[0], (name, ""))
            devices.append(
                Device(
                    name=name, description=about, total_mib=int(total or free), free_mib=int(free)
                )
            )
    return devices


def end_tokens(log: str) -> set[int]:
    """Return the ids of the tokens at which the model stops generating."""
    return {int(token) for token in re.findall(r"EOG token += (\d+)", log)}


def missing_devices(log: str) -> set[str]:
    """Return the names in --device that the server did not know, and carried on without."""
    return set(re.findall(r"(\S+) backend not available", log)) - {"none"}


def ended_placing_on_nothing(log: str) -> bool:
    """Return True if a load ended as it divided the layers among no GPUs, as older builds do."""
    return "CPU: using device CPU\n" in log and bool(re.search(r"\nTotal +:.*\s*\Z", log))


def ignored_split(log: str) -> str | None:
    """Return the warning with which the server fell back to splitting by layer, if it did."""
    found = re.search(r"Split mode 'graph' is not supported for .*", log.partition("KV self")[0])
    return found[0] if found else None


def as_mainline(log: str) -> str:
    """Return the log as llama.cpp would have written it, for the code that reads both."""
    for pattern, words in _REWORDED.items():
        log = re.sub(pattern, words, log)
    names = [name for name, _ in _IN_USE.findall(log)]
    for kind, heading in _PER_DEVICE.items():
        log = _with_split_divided(log, kind, heading, names)
    return log


def _with_split_divided(log: str, kind: str, heading: str, names: list[str]) -> str:
    """Return the log with a buffer that the GPUs share replaced by each GPU's part of it.

    If the parts are not listed, the buffer gets llama.cpp's name for a sum over the GPUs.
    """
    tables = re.findall(rf"{heading} per device.*((?:\n +Device \d+: +\S+ MiB)+)", log)
    whole = rf"\w+_Split( +{kind} buffer size.*)"
    if not tables:
        return re.sub(whole, r"Meta\1", log)
    parts = re.findall(r"Device (\d+): +(\S+) MiB", "".join(tables))
    lines = (f"\n{names[int(i)]} {kind} buffer size = {float(mib):.2f} MiB" for i, mib in parts)
    return re.sub(whole, "", log) + "".join(lines)
