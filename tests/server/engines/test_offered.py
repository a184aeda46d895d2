"""The knobs' flags and variables, and the default thread count, on real servers."""

import re

import pytest

from support.accuracy import load_log, real_job
from support.command import final_in, run_tune, trials_in
from support.models import write_tiny_model
from tuner.engines.llamacpp.build import default_threads, inspect_build, unread_variables
from tuner.engines.llamacpp.knobs import VARIABLES
from tuner.engines.llamacpp.logs import read_buffers
from tuner.launchers.process import ProcessLauncher
from tuner.preparation.changes import describe_hardware


def test_a_server_starts_with_the_knobs_and_has_the_expected_threads(
    any_server, tiny_model, tmp_path
):
    engine = real_job(tiny_model, str(any_server), gpus="none", ctx=512).engine
    knobs = {"numa": "isolate", "noOpOffload": True, "backendSampling": True, "draftPMin": 0.5}
    command = engine.command(engine.space.defaults | knobs | {"moeCacheCpuShare": 0.5})
    threads = int(re.search(r"n_threads = (\d+)", load_log(command, tmp_path, threads=()))[1])

    assert {"--numa", "--no-op-offload"} <= set(command)
    assert engine.space.context.build_defaults["t"] == threads
    hybrid = describe_hardware([]).model_copy(update={"performance_cores": 99})
    assert default_threads(engine.build, hybrid, {}) == threads


def test_a_backends_library_shows_which_variables_it_reads(server):
    build = inspect_build([str(server)], {}, ProcessLauncher())

    assert unread_variables(build, ["Vulkan"], VARIABLES.values()) == {"GGML_CUDA_GRAPH_OPT"}
    assert unread_variables(build, ["CUDA"], VARIABLES.values()) == set()


@pytest.mark.usefixtures("on_software_gpus")
def test_the_plan_knows_when_the_cpus_weights_are_not_copied(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "model.gguf", layers=4, experts=64)
    engine = real_job(model, gpus="0", ctx=512).engine
    placed = engine.space.defaults | {"ngl": 999, "nCpuMoe": 4, "ub": 64}
    real = []
    for knob in ({}, {"noOpOffload": True}, {"opOffloadMinBatch": 128}):
        plan = engine.planner([]).place(placed | knob)
        for name, value in engine.env(plan.params).items():
            monkeypatch.setenv(name, value)
        real.append(read_buffers(load_log(engine.command(plan.params), tmp_path)).mib["Vulkan0"])

        assert plan.estimate.gpus[0] == pytest.approx(real[-1], abs=2)
    assert real[0] - 2 > real[1] == real[2]


@pytest.mark.usefixtures("on_software_gpus")
def test_a_run_tries_a_backends_variable(server, tiny_model, tmp_path):
    run, space = tmp_path / "run", tmp_path / "space.yaml"
    space.write_text("knobs: {vkGraphicsQueue: auto, vkDisableMmvq: 1, hipblaslt: auto}")
    done = run_tune(
        *("--model", tiny_model, "--server", server, "--out", run, "--space", space),
        *("--ctx", 256, "--gen-tokens", 8, "--gpus", 0, "--", "-t", 1),
    )

    passed = [trial for trial in trials_in(run) if trial["status"] == "ok"]
    assert {trial["env"].get("GGML_VK_ALLOW_GRAPHICS_QUEUE") for trial in passed} == {None, "1"}
    assert final_in(run)["env"]["GGML_VK_DISABLE_MMVQ"] == "1"
    assert "hipblaslt has no effect" in done.stderr
