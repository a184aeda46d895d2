from pathlib import Path

import pytest

from tuner.gpu import amd, card, intel, nvidia
from tuner.gpu.selection import container_options
from tuner.records import Runtime


@pytest.fixture(autouse=True)
def _cards(tmp_path, monkeypatch):
    """Two NVIDIA cards, two of AMD's and one of Intel's, whose nodes belong to group 44."""

    def drm(kind, vendor, number, minor):
        for name in (f"card{minor}", f"renderD{128 + minor}", f"controlD{64 + minor}"):
            (tmp_path / str(minor) / "drm" / name).mkdir(parents=True)
        return kind(vendor, number, f"pci{minor}", vendor, None, tmp_path / str(minor))

    greens = [
        nvidia.NvidiaCard("NVIDIA", n, f"GPU-{c}", "", None, None) for n, c in enumerate("ab")
    ]
    reds = [drm(amd.AmdCard, "AMD", number, number + 1) for number in (0, 1)]
    for vendor, cards in (
        (nvidia, greens),
        (amd, reds),
        (intel, [drm(intel.IntelCard, "Intel", 0, 0)]),
    ):
        monkeypatch.setattr(vendor, "cards", cards.copy)
    monkeypatch.setattr(
        card, "_group_of", lambda node: 44 if node != Path("/dev/dri/card2") else None
    )
    monkeypatch.setattr(card, "is_root", lambda: False)


def values(wanted, runtime):
    return [value for _, value in container_options(wanted, Runtime(runtime))]


def test_a_number_gives_that_card_of_each_vendor():
    assert values("1", "docker") == ["device=GPU-b", "/dev/kfd", "/dev/dri/renderD130", "44"]


def test_a_uuid_gives_one_card():
    assert values("GPU-a", "podman") == ["nvidia.com/gpu=GPU-a"]


def test_all_gives_every_card_and_a_user_of_podman_keeps_their_groups():
    assert values("all", "podman") == [
        *("nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b", "/dev/kfd", "/dev/dri/card1"),
        *("/dev/dri/renderD129", "/dev/dri/renderD130", "keep-groups"),
        *("/dev/dri/card0", "/dev/dri/renderD128"),
    ]


@pytest.mark.parametrize("wanted", ["none", "RPC0"])
def test_no_local_card_gives_no_device(wanted):
    assert values(wanted, "docker") == []
