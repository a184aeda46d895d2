import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.models import write_tiny_model
from support.servers import conda_server, software_gpus
from tuner.progress import Listener

BUILDS = ["6191", "8224", "9222"]
EXTRA_SERVER = os.environ.get("TUNE_TEST_SERVER")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_settings_of_the_developer(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("LLAMA_", "GGML_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(scope="session", params=BUILDS + ["extra"] * bool(EXTRA_SERVER))
def any_server(request):
    return Path(EXTRA_SERVER) if request.param == "extra" else conda_server(request.param)


@pytest.fixture(scope="session")
def server():
    return conda_server("9222")


@pytest.fixture(scope="session")
def two_vulkan_devices():
    return software_gpus()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


class Notices(Listener):
    def __init__(self):
        self.lines = []

    def warn(self, message):
        self.lines.append(message)

    say = warn


@pytest.fixture
def notices():
    return Notices()
