"""Turning --gpus into the server's devices, and the environment that makes it see them."""

import re
from collections.abc import Callable, Mapping, Sequence

import psutil

from tuner.errors import BadInput
from tuner.gpu import mask_variables, nvidia, vendors
from tuner.gpu.card import Card
from tuner.gpu.matching import UUID_PREFIXES, Match, ServerView, match_cards
from tuner.gpu.nvidia import CUDA_MASK
from tuner.progress import Listener
from tuner.records import Device, Gpu, RunOption, Runtime
from tuner.units import MIB

Selection = tuple[list[Gpu], dict[str, str]]
"""The chosen GPUs in order, and the environment in which the server sees them."""


def select_gpus(
    wanted: str,
    view: ServerView,
    env: Mapping[str, str],
    cards: Sequence[Card],
    listener: Listener,
    *,
    server_order: bool = False,
) -> Selection:
    """Return the GPUs that `wanted` names, and `env` as changed so that the server sees them.

    For "all", they are in their drivers' order, or in the server's if `server_order` is set.
    """
    words = words_of(wanted)
    keyword = wanted.strip().lower()
    if keyword == "none":
        return [], dict(env)
    if keyword == "all":
        chosen = _default_devices(view, env, cards)
        if not server_order and all(match.card for match in chosen):
            chosen.sort(key=lambda match: cards.index(match.card))
        if not chosen:
            listener.warn(f"{_why_no_gpu(cards, env)}, so tuning runs on the CPU.")
    else:
        env = _with_masks_for(words, env, cards)
        matches = match_cards(view, env, cards)
        chosen = [_find_device(word, matches, cards) for word in words or [wanted]]
        if len({match.card or match.device.name for match in chosen}) < len(chosen):
            raise BadInput(f"--gpus {wanted} names one GPU twice.", "Name each GPU once.")
    chosen, env = _fix_order(chosen, view, env)
    numbers = [match.card.number for match in chosen if match.card]
    if len(set(numbers)) < len(chosen):
        numbers = [int(match.device.name[len(match.backend) :] or 0) for match in chosen]
    if len(set(numbers)) < len(chosen):
        numbers = list(range(len(chosen)))
    return [_gpu(number, match) for number, match in zip(numbers, chosen, strict=True)], dict(env)


def container_options(wanted: str, runtime: Runtime) -> list[RunOption]:
    """Return the options that give a container the cards that `wanted` can mean.

    A number stands for that card of each vendor, and a device's name for any card, because only
    the server inside can say which it means.
    """

    def can_mean(word: str, card: Card) -> bool:
        if word.isdecimal():
            return int(word) == card.number
        if word.upper().startswith(UUID_PREFIXES):
            return card.id.lower().startswith(word.lower())
        return word.lower() != "none" and not _is_remote(word)

    options = []
    for vendor in vendors():
        if cards := [c for c in vendor.cards() if any(can_mean(w, c) for w in words_of(wanted))]:
            options += vendor.container_options(cards, runtime)
    return list(dict.fromkeys(options))


def words_of(wanted: str) -> list[str]:
    """Return the entries of a list that is separated by spaces, commas or semicolons."""
    return [word for word in re.split(r"[\s,;]+", wanted) if word]


def _with_masks_for(
    words: Sequence[str], env: Mapping[str, str], cards: Sequence[Card]
) -> Mapping[str, str]:
    """Return `env` with the masks under which the server sees the GPUs that `words` name.

    Masks are dropped for a number, which is the vendor tool's and ignores them. But a number
    cannot say which MIG instance of a card is meant, so a mask that names one is kept.
    """
    prefixes = tuple(word.lower() for word in words if nvidia.is_mig(word))
    if instances := [card.id for card in cards if card.id.lower().startswith(prefixes)]:
        return {**env, CUDA_MASK: ",".join(instances)}
    by_card = all(word.isdigit() or word.upper().startswith("GPU-") for word in words)
    if by_card and not nvidia.has_mig_mask(env):
        return {name: value for name, value in env.items() if name not in mask_variables()}
    return env


def _default_devices(
    view: ServerView, env: Mapping[str, str], cards: Sequence[Card]
) -> list[Match]:
    """Return the devices that the server uses by default, with no card twice.

    The server leaves out an integrated GPU if there is a discrete one.
    """
    matches = match_cards(view, env, cards)
    used = view.addresses(env, []) if len(matches) > 1 else {}
    chosen: list[Match] = []
    for match in matches:
        twice = match.card and any(other.card == match.card for other in chosen)
        if (not used or match.device.name in used) and not twice:
            chosen.append(match)
    return chosen


def _find_device(word: str, matches: Sequence[Match], cards: Sequence[Card]) -> Match:
    """Return the one device that a name, number or UUID stands for, or raise BadInput."""
    numbered = _by_number(matches, cards)
    found = [match for match in matches if match.device.name.lower() == word.lower()]
    if word.isdecimal() and int(word) in numbered:
        found = [numbered[int(word)]]
    elif word.upper().startswith(UUID_PREFIXES):
        found = [
            match
            for match in numbered.values()
            if match.card and match.card.id.lower().startswith(word.lower())
        ]
    if len(found) == 1:
        return found[0]
    if not matches:
        raise BadInput(
            f"GPU {word} was asked for. {_why_no_gpu(cards, {})}.",
            "Give --server a build for your GPU, or use --gpus none to tune on the CPU.",
        )
    numbers = {match.device.name: f"{number} or " for number, match in numbered.items()}
    offered = ", ".join(
        f"{numbers.get(m.device.name, '')}{m.device.name} ({m.device.description})" for m in matches
    )
    cause = f"{word} matches several GPUs." if found else f"There is no GPU {word!r}."
    raise BadInput(cause, f"Choose among {offered}; or all, or none.")


def _by_number(matches: Sequence[Match], cards: Sequence[Card]) -> dict[int, Match]:
    """Return the devices by their vendor tool's numbers, for the first vendor that has any."""
    known = [card for card in cards if any(match.card == card for match in matches)]
    if not known:
        return dict(enumerate(matches))
    # Vulkan lists the cards of the other backends again, and is the slower way to reach them.
    native_first = sorted(matches, key=lambda match: match.backend == "Vulkan")
    return {
        card.number: next(match for match in native_first if match.card == card)
        for card in known
        if card.vendor == known[0].vendor
    }


def _fix_order(
    chosen: Sequence[Match], view: ServerView, env: Mapping[str, str]
) -> tuple[list[Match], Mapping[str, str]]:
    """Return the devices and `env` with the CUDA cards selected by UUID, and SYCL's Sysman on.

    CUDA orders cards by speed, and that order can change. A mask of UUIDs fixes the order.
    """
    if any(match.backend == "SYCL" for match in chosen):
        env = {"ZES_ENABLE_SYSMAN": "1", **env}  # Without it, all memory is reported as free.
    cuda = [match for match in chosen if match.backend == "CUDA"]
    uuids = [match.card.id for match in cuda if match.card]
    if not cuda or len(uuids) < len(cuda) or "GGML_CUDA_DEVICES" in env:
        return list(chosen), env
    env = {**env, CUDA_MASK: ",".join(uuids)}
    renamed = [device for device in view.devices(env) if device.name.startswith("CUDA")]
    if len(renamed) != len(cuda):
        raise BadInput(
            f"The server sees {len(renamed)} of the {len(cuda)} cards in {env[CUDA_MASK]}.",
            "Check nvidia-smi. For a card in MIG mode, give --gpus one instance's UUID.",
        )
    devices = iter(renamed)
    return [Match(next(devices), m.card) if m in cuda else m for m in chosen], env


def _gpu(number: int, match: Match) -> Gpu:
    device, card = match.device, match.card
    if card:
        unified = card.shares_host_memory(device)
    else:
        host_mib = psutil.virtual_memory().total / MIB
        unified = match.backend in ("MTL", "Metal") or abs(device.total_mib / host_mib - 1) < 0.01
    return Gpu(
        number=number,
        device=device,
        card=card.id if card else None,
        unified=unified,
        carve_out_mib=card.carve_out_mib(device) if card and unified else 0,
    )


def _why_no_gpu(cards: Sequence[Card], env: Mapping[str, str]) -> str:
    """Return the likely reason that the server sees no GPU."""
    if not cards:
        return "Neither the server nor any driver reports a GPU"
    masks = [name for name in mask_variables() if name in env]
    reason = f"{masks[0]} may hide it" if masks else "it may be a build for the CPU"
    return f"This server does not see the {cards[0].name} ({reason})"


def with_rpc_devices(
    wanted: str, remote: Sequence[Device], select_local: Callable[[str], Selection]
) -> Selection:
    """Return the selection with RPC devices added to the local GPUs.

    If `wanted` names RPC devices, those are used, in the places that it gives them. Otherwise
    all are used, ahead of the local GPUs as in llama.cpp.
    """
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
    local_words = [word for word in words if word not in named]
    try:
        local, env = select_local((",".join(local_words) or "none") if named else wanted)
    except BadInput as error:
        if not remote:
            raise
        remedy = f"Remote devices go by name: {offered}. As for this machine's: {error.remedy}"
        raise BadInput(error.cause, remedy) from error
    if named and len(local) != len(local_words):
        raise BadInput(f"--gpus {wanted} mixes names with all or none.", "Name each GPU.")
    first = max((gpu.number for gpu in local), default=-1) + 1
    rpc_gpus = {name: Gpu(number=n, device=by_name[name]) for n, name in enumerate(by_name, first)}
    if not named:
        return [*rpc_gpus.values(), *local], env
    local_gpus = iter(local)
    return [rpc_gpus.get(word) or next(local_gpus) for word in words], env


def _is_remote(word: str) -> bool:
    return word.upper().startswith("RPC")
