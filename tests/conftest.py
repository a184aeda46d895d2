import copy
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from simulation.job import HELP
from simulation.scenarios import RTX_3060, Scenario
from simulation.shapes import DENSE_8B
from support import source_build
from support.cluster import empty_network
from support.containers import IMAGE, OFFICIAL, private_podman, write_root
from support.fake_podman import FakeRuntime
from support.models import write_tiny_model
from support.rig import Rig
from support.servers import conda_server, real_server, software_gpus
from support.systemd import Systemd
from tuner.progress import Listener

BUILDS = ["6191", "8224", "9222", pytest.param("1.0.0", marks=pytest.mark.system)]
if EXTRA_SERVER := os.environ.get("TUNE_TEST_SERVER"):
    BUILDS.append(EXTRA_SERVER)
TIERS = ["fast", "server", "system"]
"""The folders of the tests, from the cheapest to the dearest."""
TIER_OF_FIXTURE = {
    **dict.fromkeys(["server", "any_server", "two_vulkan_devices", "tuned"], "server"),
    **dict.fromkeys(["source_server", "real_moe", "podman"], "system"),
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    # Under nohup, tune would inherit that and rightly outlive the hang-ups that tests send it.
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the system tier, and refuse a test that is in too cheap a folder for its fixtures."""
    for item in items:
        tier = item.path.relative_to(Path(__file__).parent).parts[0]
        if tier == "system":
            item.add_marker("system")
        for fixture in TIER_OF_FIXTURE.keys() & item.fixturenames:
            if TIERS.index(needed := TIER_OF_FIXTURE[fixture]) > TIERS.index(tier):
                raise pytest.UsageError(f"{item.nodeid} uses {fixture}: move it to tests/{needed}.")


@pytest.fixture(scope="session", autouse=True)
def _no_runs_of_the_developer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _no_settings_of_the_developer(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("LLAMA_", "GGML_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="session", params=BUILDS)
def any_server(request):
    return real_server(request.param)


@pytest.fixture(scope="session")
def source_server():
    return source_build.source_server()


@pytest.fixture(scope="session")
def real_moe():
    return source_build.real_moe()


@pytest.fixture(scope="session")
def server():
    return conda_server("9222")


@pytest.fixture(scope="session")
def two_vulkan_devices():
    return software_gpus()


@pytest.fixture
def on_software_gpus(two_vulkan_devices, monkeypatch):
    for name, value in two_vulkan_devices.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(scope="session")
def _first_tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    rig = Rig(folder, Scenario(DENSE_8B, (RTX_3060,), ctx=2048))
    space = rig.space("ctk: [f16, q8_0], ctv: [f16, q8_0], specType: auto")
    rig.configure(help=HELP.replace(",ngram-mod", ""), speed_up=300, boosted="-ctv q8_0")
    rig.tune("--space", space, "--", "--jinja")
    return rig, _copy(folder, tmp_path_factory.mktemp("snapshot") / "tuned")


def _copy(source, target):
    """The model is gigabytes of holes, which shutil would fill."""
    subprocess.run(["cp", "-a", source, target], check=True)
    return target


@pytest.fixture
def tuned(_first_tune):
    """A fake machine after its first tune, whose FINAL has a q8_0 cache."""
    rig, snapshot = _first_tune
    shutil.rmtree(rig.folder.parent)
    _copy(snapshot, rig.folder.parent)
    return copy.deepcopy(rig)


@pytest.fixture
def systemd(tuned, tmp_path):
    manager = Systemd(tmp_path, tuned.env)
    yield manager
    manager.shut_down()


@pytest.fixture
def fake_runtime(tmp_path, monkeypatch):
    runtime = FakeRuntime(tmp_path / "runtime")
    monkeypatch.setenv("PATH", runtime.env["PATH"])
    return runtime


@pytest.fixture(scope="session")
def _podman(tmp_path_factory):
    with private_podman(home := tmp_path_factory.mktemp("podman")) as podman:
        scripts = {"start.sh": '#!/bin/sh\nexec /app/llama-server -m "$MODEL" -c 512\n'}
        podman.root = write_root(home / "root.tar", source_build.source_server(), scripts)
        podman.build(IMAGE, podman.root, *OFFICIAL)
        yield podman


@pytest.fixture
def podman(_podman):
    """Real Podman, with IMAGE: llama.cpp 1.0.0, set up as its own server image is."""
    yield _podman
    _podman.clear()


@pytest.fixture
def network():
    with empty_network() as network:
        yield network
        assert network.attempts_to_leave() == 0


class Notices(Listener):
    def __init__(self):
        self.lines = []

    def warn(self, message):
        self.lines.append(message)

    say = warn


@pytest.fixture
def notices():
    return Notices()
