"""What only a GPU can show about tune.

No check needs another to pass. Their allowances of time add up to under eight minutes.
"""

import time

import httpx
import pytest

from gpu.card import MIB
from support.command import is_up, printed_command
from tuner.launchers.process import supervised
from tuner.system import free_port

MOST_OVERHEAD_MIB = 1536
"""What a driver's context and pools may add to the buffers. Users report 300 to 700 for CUDA."""
MOST_PLAN_ERROR_MIB = 512
SAMPLING_ERROR_MIB = 64
CONTEXT_MIB = 800
"""Room for a driver's context, in a limit that is meant for the buffers."""
LEAST_GROWTH_MIB = 200


def works(trial):
    return trial["status"] == "ok" and bool(trial["samples"])


def is_proof(trial):
    return trial["phase"] == "validate"


def is_proven(trial):
    return trial["status"] == "ok" and bool(trial["full_context"])


def failed_without_cause(trial):
    """A KV type that drifts too far is refused by name, which is as it should be."""
    return trial["status"] in ("crashed", "timeout", "bad_output") and not trial["refused"]


def size_mib(model):
    return model.stat().st_size / MIB


def placement_space(machine):
    """Return the options for a search of placements alone.

    A pin keeps llama.cpp's own fit out on a software device, whose free memory is the host's and
    moves by more than the model's size.
    """
    ngl, trials = (999, 0) if machine.is_software else ("auto", 2)
    path = machine.scratch / "placement.yaml"
    path.write_text(f"knobs: {{ngl: {ngl}, nCpuMoe: auto, tensorSplit: auto}}")
    return "--space", path, "--trials", trials


def limit_mib(machine, model, share):
    return round(share * size_mib(model)) + (2 if machine.is_software else CONTEXT_MIB)


def check_estimate(machine, run, trial, gpus):
    """Compare the planned buffers with the logged ones, on each of the run's GPUs."""
    has_tool = machine.server.resolve().with_name("llama-fit-params").exists()
    for gpu, planned in zip(gpus, trial["estimate"]["gpus"], strict=True):
        name = gpu["device"]["name"]
        logged = run.logged_mib(trial, name)
        figures = f"{run.name}, {name}: {planned:.1f} MiB of buffers planned, {logged:.1f} logged"
        machine.report.note(figures)
        allowed = max((0.03 if has_tool else 0.1) * logged, 2)  # The tool prints whole MiB.
        assert abs(planned - logged) <= allowed, run.explain(figures)


def check_gpu_oom(run, trial, stage):
    found = trial["status"], (trial["shortage"] or {}).get("place")
    assert found == ("oom", "gpu"), run.explain(f"Trial {trial['id']} is not an OOM on the GPU.")
    assert trial["stopped_at"]["stage"] == stage, run.explain(f"It was not during {stage}.")


@pytest.fixture(scope="session")
def dense_run(machine):
    """The dense model as llama.cpp would serve it, as far as the proof at full context."""
    machine.allow(70)
    return machine.tune("dense", machine.dense, "--trials", 0, until=is_proof)


@pytest.fixture
def card(machine):
    return machine.card or pytest.skip(f"This needs an NVIDIA card, and {machine.why_no_card}.")


@pytest.fixture
def metered(machine):
    gpu = machine.gpus[0]
    if gpu["unified"]:
        pytest.skip(
            f"{machine.device['description']} has no memory of its own for a driver to read."
        )
    assert gpu["card"], f"tune found no card behind {machine.device}. See hardware/output.txt."


def test_the_planned_buffers_are_the_logs(machine, dense_run):
    check_estimate(machine, dense_run, dense_run.first(works, "worked"), machine.gpus[:1])


@pytest.mark.usefixtures("metered")
def test_the_drivers_peak_is_the_logs_buffers_and_a_context(machine, dense_run):
    for trial in dense_run.first(works, "worked"), dense_run.first(is_proven, "filled the context"):
        (peak,) = trial["vram"]
        logged = dense_run.logged_mib(trial, machine.device["name"])
        figures = f"{trial['phase']}: a peak of {peak['own']} MiB, with {logged:.0f} of buffers"
        machine.report.note(figures)
        assert peak["source"] == "driver", dense_run.explain("tune did not read the driver.")
        overhead = peak["own"] - logged
        assert -SAMPLING_ERROR_MIB <= overhead <= MOST_OVERHEAD_MIB, dense_run.explain(figures)


@pytest.mark.usefixtures("card")
def test_tunes_peak_is_the_one_that_nvml_shows(machine, dense_run):
    dense_run.first(works, "worked")
    recorded = max(trial["vram"][0]["used"] or 0 for trial in dense_run.trials)
    seen = max(mib for _, mib in dense_run.readings)
    figures = f"tune recorded a peak of {recorded} MiB, and NVML showed {seen}"
    machine.report.note(figures)
    assert abs(recorded - seen) <= SAMPLING_ERROR_MIB, dense_run.explain(figures)


@pytest.mark.usefixtures("metered")
def test_the_first_prediction_is_near_the_drivers_peak(machine, dense_run):
    trial = dense_run.first(works, "worked")
    predicted, measured = trial["predicted_vram_mib"][0], trial["vram"][0]["own"]
    figures = f"{predicted} MiB predicted before any boot, {measured} measured"
    machine.report.note(figures)
    assert abs(predicted - measured) <= MOST_PLAN_ERROR_MIB, dense_run.explain(figures)


def test_an_oom_at_load_is_recognised(machine):
    """tune boots a user's baseline whatever it predicts, since they may be running it."""
    machine.allow(45)
    options = ["--baseline", "-ngl 999", "--no-validate", *placement_space(machine)]
    if machine.card:
        with machine.card.filled(leave_mib=limit_mib(machine, machine.dense, 0.6)):
            run = machine.tune("oom-at-load", machine.dense, *options, until=works)
    elif machine.device["name"].startswith("Vulkan"):
        # The cache is over this cap. Under ulimit, lavapipe grants memory that it does not have.
        cap = {"GGML_VK_FORCE_MAX_BUFFER_SIZE": str(64 * MIB)}
        run = machine.tune(
            "oom-at-load", machine.dense, *options, "--ctx", "32k", until=bool, env=cap
        )
    else:
        pytest.skip(f"This needs Vulkan or an NVIDIA card, and {machine.why_no_card}.")

    check_gpu_oom(run, run.first(bool, "ended"), "load")
    if machine.card:
        run.first(works, "worked after the OOM, with less of the model on the GPU")


def test_an_oom_at_depth_is_recognised(machine, card):
    """The card is left with more than a short prompt was seen to need, and less than a full one.

    Without flash attention, CUDA converts the attention scores to f16 in a pool that grows on
    demand: two bytes for each head, token of the batch and token of depth. With flash attention,
    1.0.0 reserves its scratch at load, and nothing grows.
    """
    machine.allow(105)
    ubatch = 1024 if machine.device["free_mib"] > 11_000 else 512
    options = ["--baseline", f"-ngl 999 -fa off -ub {ubatch}", "--trials", 0, "--headroom", 16]
    options += ["--ctx", 16384, "--prompt-tokens", 2 * ubatch + 512]  # As deep as the output check.
    roomy = machine.tune("growth", machine.dense, *options, until=is_proof)
    shallow = roomy.first(works, "worked")["vram"][0]["own"]
    deep = roomy.first(is_proven, "filled the context")["vram"][0]["own"]
    machine.report.note(f"Without flash attention: {shallow} MiB, and {deep} at full context")
    if deep - shallow < LEAST_GROWTH_MIB:
        pytest.skip(f"This build's memory grows by only {deep - shallow} MiB with depth.")

    with card.filled(leave_mib=(shallow + deep) // 2):
        run = machine.tune("oom-at-depth", machine.dense, *options, until=is_proof)

    run.first(works, "worked on a short prompt")
    check_gpu_oom(run, run.first(is_proof, "tried the full context"), "context fill")


def test_experts_are_offloaded_to_meet_a_vram_limit(machine):
    machine.allow(70)
    limit = limit_mib(machine, machine.moe, 0.6)
    options = ["--vram-limit", limit, *placement_space(machine)]
    run = machine.tune("moe", machine.moe, *options, until=is_proven)

    trial = run.first(is_proven, "filled the context")
    used = trial["vram"][0]["own"]
    figures = f"{used} MiB used of a limit of {limit}, with {trial['params']}"
    machine.report.note(figures)
    assert any(map(trial["params"].get, ("nCpuMoe", "overrideTensor"))), run.explain(figures)
    assert 0.6 * limit < used <= limit, run.explain(figures)
    check_estimate(machine, run, trial, machine.gpus[:1])


def test_a_model_is_split_over_two_devices(machine):
    machine.allow(45)
    gpus, env = machine.gpus[:2], {}
    if len(gpus) < 2:
        env = {"GGML_CUDA_DEVICES": "2"}
        gpus = machine.dry_run("virtual-devices", env)["hardware"]["gpus"]
    if len(gpus) < 2:
        pytest.skip("There is one GPU, and this build does not know GGML_CUDA_DEVICES.")
    names = [gpu["device"]["name"] for gpu in gpus]
    limits = [limit_mib(machine, machine.moe, share) for share in (0.7, 0.5)]
    options = ["--gpus", ",".join(names), "--vram-limit", ",".join(map(str, limits))]

    def works_on_both(trial):
        return works(trial) and all(peak["own"] for peak in trial["vram"])

    options += placement_space(machine)
    run = machine.tune("two-devices", machine.moe, *options, until=works_on_both, env=env)

    trial = run.first(works_on_both, "worked on both devices")
    for name, peak, limit in zip(names, trial["vram"], limits, strict=True):
        logged = run.logged_mib(trial, name)
        figures = f"{name}: {peak['own']} MiB used of {limit}, with {logged:.0f} of buffers"
        machine.report.note(figures)
        assert logged - SAMPLING_ERROR_MIB <= peak["own"] <= limit, run.explain(figures)
    check_estimate(machine, run, trial, gpus)


def test_a_whole_tune_ends_in_a_final_that_answers(machine):
    machine.allow(90)
    budget_s = min(150, round(0.6 * machine.seconds_left))
    trials = 1 if machine.is_software else 4
    run = machine.tune("whole", machine.dense, "--trials", trials, "--time", f"{budget_s}s")

    assert run.exit_code == 0, run.explain("tune did not reach a FINAL.")
    final = run.final
    machine.report.note(f"{final['verdict']}: {final['params']}, {final['avg_tps']} tok/s")
    failed = [trial["id"] for trial in run.trials if failed_without_cause(trial)]
    assert not failed, run.explain(f"Trials {failed} failed, on a model that fits with ease.")
    assert final["gpu_only"] or machine.is_software, run.explain("FINAL is not all on the GPU.")
    machine.allow(10)
    answer = answer_of(machine, printed_command(run.stdout))
    assert answer["tokens_predicted"] == 32
    assert answer["content"].isascii(), answer["content"]
    assert len(set(answer["content"])) > 2, answer["content"]


def answer_of(machine, shell_line):
    """Start a command as if pasted into a shell, and return its completion of a short prompt."""
    port, log = free_port(), machine.scratch / "final.log"
    argv = ["sh", "-c", f"exec {shell_line} --port {port}"]
    request = {"prompt": "Hello", "n_predict": 32, "ignore_eos": True, "seed": 1}
    try:
        with log.open("wb") as output, supervised(argv, machine.env, output) as server:
            while not is_up(port):
                assert server.exit_code() is None, "FINAL exited. See whole/final.log."
                assert machine.seconds_left > 0, "FINAL is still loading. See whole/final.log."
                time.sleep(0.1)
            url, timeout_s = f"http://127.0.0.1:{port}/completion", max(1, machine.seconds_left)
            response = httpx.post(url, json=request, timeout=timeout_s, trust_env=False)
            return response.raise_for_status().json()
    finally:
        machine.report.write_log("whole/final.log", log)
