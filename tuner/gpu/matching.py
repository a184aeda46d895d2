"""Working out which physical card is behind each of the server's devices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tuner.gpu.card import Card
from tuner.records import Device

_VENDOR_SIGNS = {
    "NVIDIA": r"^CUDA|NVIDIA|GeForce|Tesla|Quadro",
    "AMD": r"^ROCm|AMD|Radeon",
    "Intel": r"^SYCL|Intel",
}


class ServerView(Protocol):
    def devices(self, env: Mapping[str, str]) -> list[Device]: ...

    def addresses(self, env: Mapping[str, str], names: Sequence[str]) -> dict[str, str | None]: ...


@dataclass(frozen=True)
class Match:
    device: Device
    card: Card | None

    @property
    def backend(self) -> str:
        return self.device.backend


def match_cards(view: ServerView, env: Mapping[str, str], cards: Sequence[Card]) -> list[Match]:
    """Each device with its card: by PCI address, or where a build logs none, by make and order."""
    devices = view.devices(env)
    addresses = (
        view.addresses(env, [device.name for device in devices]) if devices and cards else {}
    )
    matches: list[Match] = []
    for device in devices:
        unmatched = Match(device, None)
        if address := addresses.get(device.name):
            card = next((card for card in cards if card.pci == address), None)
        else:
            taken = [match.card for match in matches if match.backend == unmatched.backend]
            left = [card for card in _unmasked(cards, device, env) if card not in taken]
            card = _likeliest(device, left)
        matches.append(Match(device, card))
    return matches


def _unmasked(cards: Sequence[Card], device: Device, env: Mapping[str, str]) -> list[Card]:
    """The cards that a mask leaves to the device's backend, in the mask's order."""
    masks = {"CUDA": ["CUDA"], "ROCm": ["ROCR", "HIP"]}.get(device.name[:4], [])
    visible = [card for card in cards if _is_by(card.vendor, device)]
    for mask in filter(None, (env.get(f"{name}_VISIBLE_DEVICES") for name in masks)):
        visible = [
            card
            for entry in map(str.strip, mask.split(","))
            for index, card in enumerate(visible)
            if entry == str(index) or (entry.startswith("GPU-") and card.id.startswith(entry))
        ]
    return visible


def _is_by(vendor: str, device: Device) -> bool:
    return bool(re.search(_VENDOR_SIGNS[vendor], f"{device.name} {device.description}"))


def _likeliest(device: Device, cards: Sequence[Card]) -> Card | None:
    def unlikeness(card: Card) -> tuple[bool, int, bool]:
        reading = card.read(())
        total = reading.total if reading and reading.total else device.total_mib
        integrated = card.shares_host_memory(device.total_mib)
        return card.name != device.description, abs(total - device.total_mib) // 1024, integrated

    return min(cards, key=unlikeness, default=None)
