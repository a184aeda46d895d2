"""The memory plan for today's models, against the buffers that real servers log."""

from pathlib import Path

import pytest

from support import families
from support.accuracy import (
    load_log,
    predicted_and_logged,
    real_job,
    write_family,
)
from tuner.engines.base import HOST
from tuner.engines.llamacpp.buffers import read_projector
from tuner.engines.llamacpp.build import inspect_build
from tuner.engines.llamacpp.logs import read_buffers
from tuner.launchers.process import ProcessLauncher


@pytest.mark.parametrize(
    ("build", "batch_of_logits"),
    [
        ("9222", True),
        pytest.param("6191", True, marks=pytest.mark.system),
        pytest.param("8224", True, marks=pytest.mark.system),
        pytest.param("1.0.0", False, marks=pytest.mark.system),
    ],
)
def test_each_build_is_charged_the_logits_that_it_reserves(tmp_path, build, batch_of_logits):
    model = families.write_dense_model(tmp_path / "model.gguf", vocabulary=40_000)
    job = real_job(model, build, gpus="none", ctx=4096)
    predicted, logged = predicted_and_logged(job, tmp_path, ub=2048)

    assert (logged[0] > 4 * 40_000 * 2048 / 2**20) == batch_of_logits
    assert predicted == pytest.approx(logged, rel=0.05)


def test_a_projectors_buffers_are_read_from_a_real_log(any_server, tmp_path):
    model, flags = write_family(tmp_path, "vision")
    command = [any_server, "-m", model, "-c", 512, "-np", 1, "--device", "none"]
    options = inspect_build([str(any_server)], {}, ProcessLauncher()).options
    command += ["--fit", "off"] if "--fit" in options else []
    logs = [load_log(words, tmp_path) for words in (command, command + flags)]
    without, with_it = (read_buffers(log).mib[HOST] for log in logs)

    projector = read_projector(Path(flags[1]))
    sizes = [projector.mib(flash_attention=flash) for flash in (True, False)]
    assert with_it - without in [pytest.approx(mib, rel=0.05) for mib in sizes]
