"""Real servers, installed from conda-forge into the user's cache on first use."""

import asyncio
from pathlib import Path

import rattler
from filelock import FileLock

from support.source_build import source_server
from tuner.engines.llamacpp.build import install_server
from tuner.engines.llamacpp.conda import CHANNEL, install_packages
from tuner.preparation.downloads import cache_folder
from tuner.progress import Listener


def conda_server(build):
    return install_server(build, cache_folder(), Listener(), cpu_only=True) / "llama-server"


def real_server(build):
    """Return the server of a conda-forge build, of "1.0.0", or at a path."""
    if build == "1.0.0":
        return source_server()
    return conda_server(build) if build.isdigit() else Path(build)


def conda_prefix(name, *specs):
    """Return the folder in which some packages are installed, with all that they need."""
    home = cache_folder() / name
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        if not (prefix := next(home.glob("[0-9]*"), None)):
            machine = rattler.VirtualPackage.detect()
            packages = asyncio.run(rattler.solve([CHANNEL], specs, virtual_packages=machine))
            prefix = install_packages(
                specs[0].split()[0], packages, home, cache_folder(), Listener()
            )
    return prefix


def software_gpus():
    """The environment in which builds with Vulkan see two devices, both of them Mesa's lavapipe."""
    prefix = conda_prefix("mesa-lavapipe", "mesa-lavapipe")
    driver = next(prefix.glob("share/vulkan/icd.d/lvp*.json"))
    return {"VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0,0"}
