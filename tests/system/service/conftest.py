"""A guest whose hand-written llama.service has been tuned once. Each scenario boots a copy."""

import os
import subprocess

import pytest

from support.guest.box import FIRST_RELEASE, Box
from support.guest.image import CHECKOUT, system_folder, write_software_disk
from support.guest.machine import booted
from support.models import write_tiny_model


@pytest.fixture(scope="session")
def disks(tmp_path_factory):
    """With TUNE_TEST_REVISION, the scenarios run on that commit in place of the working tree."""
    folder = tmp_path_factory.mktemp("guest")
    revisions = {"tested": os.environ.get("TUNE_TEST_REVISION")}
    if subprocess.call(["git", "cat-file", "-e", FIRST_RELEASE], cwd=CHECKOUT) == 0:
        revisions["released"] = FIRST_RELEASE
    layers = {"model.gguf": 1, "larger.gguf": 24}
    models = [write_tiny_model(folder / name, layers=count) for name, count in layers.items()]
    disks = folder / "root.img", write_software_disk(folder / "software.img", revisions, models)
    subprocess.run(["cp", "--sparse=always", system_folder() / "root.img", folder], check=True)
    with booted(*disks, folder / "console.log", keep_changes=True) as guest:
        box = Box(guest)
        box.serve()
        box.tune_first()
        guest.power_off()
    yield disks
    disks[0].unlink()


@pytest.fixture
def box(disks, tmp_path):
    with booted(*disks, tmp_path / "console.log") as guest:
        box = Box(guest)
        yield box
        print(
            guest.run("journalctl --boot --output=with-unit | grep -v ' [0-9.]* I ' | tail -n 80")[
                1
            ]
        )
        box.check_is_as_left()
