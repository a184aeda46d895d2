"""The memory plan against a real llama.cpp with two software GPUs."""

import json

import pytest

from simulation import shapes
from support.accuracy import (
    FULL_SIZE,
    limits_that_overflow,
    load_log,
    plans_with_header_estimates,
    real_job,
)
from support.command import answer_of, final_in, printed_command, run_tune, trials_in
from support.models import write_tiny_model
from tuner.engines.llamacpp.logs import read_buffers

pytestmark = pytest.mark.usefixtures("on_software_gpus")


@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_plans_agree_with_llama_fit_params(tmp_path, name):
    model = shapes.write_shape(tmp_path / "model.gguf", FULL_SIZE[name])
    limits = limits_that_overflow(model)
    job = real_job(model, ctx=16 * 1024, vram_limit_mib=limits)
    planner, defaults = job.engine.planner([]), job.space.defaults

    for plan, from_header in plans_with_header_estimates(job):
        assert from_header != plan.estimate
        assert from_header.gpus == pytest.approx(plan.estimate.gpus, rel=0.03)
        assert all(mib <= limit for mib, limit in zip(plan.estimate.gpus, limits, strict=True))
    own, llama_cpps = planner.place(defaults), planner.assess(planner.fit(), defaults)
    assert all(mib <= limit for mib, limit in zip(llama_cpps.estimate.gpus, limits, strict=True))
    # It also splits single layers, so it can place up to one more on each GPU.
    layer_mib = 1.2 * model.stat().st_size / 2**20 / FULL_SIZE[name].layers
    assert own.estimate.offloaded <= llama_cpps.estimate.offloaded + 2 * layer_mib


@pytest.mark.parametrize("experts", [0, 8])
def test_a_whole_tune_ends_inside_unequal_limits(server, tmp_path, experts):
    model = write_tiny_model(tmp_path / "model.gguf", context=128, experts=experts)
    run, limits = tmp_path / "run", [6, 3] if experts else [3, 2]
    # Left to choose, the search may well spend both of its trials on one GPU.
    (space := tmp_path / "space.yaml").write_text("extends: multi-gpu\nknobs: {devices: ['0,1']}")
    done = run_tune(
        *("--model", model, "--server", server, "--out", run, "--gpus", "Vulkan0,Vulkan1"),
        *("--vram-limit", ",".join(map(str, limits)), "--parallel", 2, "--trials", 2),
        *("--space", space),
        "--allow-busy",  # The other case of this test may be running.
        *("--prompt-tokens", 32, "--gen-tokens", 4, "--", "-t", 1, "-ub", 64),
    )

    final = final_in(run)
    assert all(peak["used"] <= most for peak, most in zip(final["vram"], limits, strict=True))
    # The CPU outruns a software GPU, so FINAL need not use one. The plan's candidate must.
    working = [trial for trial in trials_in(run) if trial["status"] in ("ok", "pruned")]
    assert any(all(peak["used"] for peak in trial["vram"]) for trial in working)
    assert final["kl"] < 0.01
    assert (final["validated_ctx"], final["vram_source"]) == (128, "server log")
    proof = next(trial for trial in trials_in(run) if trial["phase"] == "validate")
    assert proof["full_context"]["prompt_tokens"] + proof["full_context"]["generated_tokens"] == 127
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8


def test_the_largest_context_validates_and_a_tenth_more_does_not_fit(server, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", context=16 * 1024)
    limits = [9, 7]
    done = run_tune(
        *("--model", model, "--server", server, "--out", tmp_path / "run", "--ctx", "max"),
        *("--gpus", "Vulkan0,Vulkan1", "--vram-limit", "9,7", "--gen-tokens", 8, "--json"),
        *("--allow-busy", "--", "-t", 1),
        timeout_s=900,
    )

    (answer,) = json.loads(done.stdout)["answers"]
    ctx, command = answer["largest_ctx"], answer["command"]
    final = json.loads(run_tune("export", tmp_path / "run", "--format", "json").stdout)
    assert (final["validated_ctx"], final["gpu_only"]) == (ctx, True)
    assert all(peak["used"] <= most for peak, most in zip(final["vram"], limits, strict=True))
    command[command.index("-c") + 1] = str(round(1.1 * ctx))
    for first in range(8):  # Every way to share its seven layers.
        command[command.index("-ts") + 1] = f"{first},{7 - first}"
        buffers = read_buffers(load_log(command, tmp_path)).mib
        assert any(buffers.get(f"Vulkan{n}", 0) > most for n, most in enumerate(limits))
