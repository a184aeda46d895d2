"""Real Ray clusters. Each takes seconds to start, so each test shows several things."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil

from simulation.scenarios import RTX_3060, RTX_4090, Scenario
from simulation.shapes import DENSE_8B
from support.cluster import (
    finish,
    kill_all,
    loopback_cluster,
    ray_processes,
)
from support.command import (
    final_in,
    is_gone,
    running,
    trials_in,
    wait_until,
)
from support.rig import Rig
from tuner.services.deployment import check_deployable
from tuner.store.stored import read_run
from tuner.system import free_port

KNOBS = "ub: [512, 256, 128]"


def test_a_cluster_lends_its_like_gpus_and_names_the_rest(network, tmp_path):
    cards = (RTX_3060, RTX_3060, RTX_3060, RTX_4090)
    rig = Rig(tmp_path, Scenario(DENSE_8B, cards, ctx=2048), boosted="-ub 256", speed_up=300)
    second = rig.folder / "second.gguf"
    subprocess.run(["cp", rig.model, second], check=True)
    a = {"gpus": 2, "env": rig.env | {"CUDA_VISIBLE_DEVICES": "0,1"}, "cwd": rig.folder}
    b = {"gpus": 2, "env": rig.env | {"CUDA_VISIBLE_DEVICES": "2,3"}}
    with loopback_cluster(network, a=a, b=b) as cluster:
        env, more = cluster.env | rig.env, ["--gpus", 1, "--ray", cluster.address]

        only_on_a = "/proc/self/cwd/second.gguf"
        arguments = rig.arguments(*more, "--model", only_on_a)
        refusal = network.run_tune(arguments, env, expect=2, cwd=rig.folder)
        assert f"On b, {only_on_a} is missing." in refusal.stderr
        assert not rig.run.exists()

        more += ["--model", second, "--space", rig.space("ub: [512, 256]")]
        done = network.run_tune(rig.arguments(*more), env)

    assert "A worker on b is left out: it has NVIDIA GeForce RTX 4090." in done.stderr
    trials = [trial for trial in trials_in(rig.run) if trial["label"] != "yardstick"]
    logs = {t["worker"]: (rig.run / "logs" / f"{t['id']:04}.log").read_text() for t in trials}
    masks = {(name, re.search("CUDA_VISIBLE_DEVICES=(\\S+)", log)[1]) for name, log in logs.items()}
    names = ("a:0", "a:1", "b:2")
    assert masks == {(name, card["uuid"]) for name, card in zip(names, rig.cards, strict=False)}
    assert {peak["gpu"] for trial in trials for peak in trial["vram"]} == {1}
    assert {t["model"] for t in trials if t["worker"] == "b:2"} == {"second"}
    for model in ("model", "second"):
        final = final_in(rig.run, f"final-{model}.json")
        assert (final["verdict"], final["params"]["ub"]) == ("improved", 256)
        assert final["env"]["CUDA_VISIBLE_DEVICES"] == rig.cards[1]["uuid"]
        check_deployable(run := read_run(rig.run), *run.chosen(model))


def test_nothing_is_left_or_lost_when_an_actor_and_then_the_driver_is_killed(network, tmp_path):
    faults = {"hangs_at_load": "-ub 128", "ignores_sigterm": "-ub 128"}
    rig = Rig(tmp_path, Scenario(DENSE_8B, (RTX_3060,) * 2, ctx=2048), faults=faults, speed_up=300)
    wrapper = rig.folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n"{rig.server}" "$@"\nexit $?\n')
    wrapper.chmod(0o755)
    rig.server, more = wrapper, ["--gpus", 0, "--space", rig.space(KNOBS), "--ray", "local"]

    def hanging(count):
        def pids():
            return [each["pid"] for each in rig.launches if "128" in each["argv"]][count - 1 :]

        return psutil.Process(wait_until(pids, 120)[0])

    with network.tune(rig.arguments(*more, "--no-validate"), rig.env) as tune:
        first = hanging(1)
        first.parent().parent().kill()
        second = hanging(2)
        wait_until(lambda: is_gone(first.pid), 10)
        actor, helpers = second.parent().parent(), ray_processes(psutil.Process(tune.pid))
        scratch = actor.environ()["RAY_TMPDIR"]
        assert network.listening_hosts() == {"127.0.0.1"}
    wait_until(lambda: is_gone(second.pid) and is_gone(actor.pid), 30)
    kill_all(helpers)  # Two of Ray's own take a minute to notice.
    shutil.rmtree(scratch, ignore_errors=True)

    with network.tune(["resume", rig.run, "--ray", "local"], rig.env) as tune:
        third = hanging(3)
        tune.send_signal(signal.SIGTERM)
        assert f"tune resume {rig.run} --ray local" in finish(tune, expect=130).stderr
    assert is_gone(third.pid)

    before = trials_in(rig.run)
    rig.configure(faults={})
    assert "Without --ray" in rig.resume().stderr
    trials = trials_in(rig.run)
    assert trials[: len(before)] == before
    searched = [(t["params"]["ub"], t["status"]) for t in trials if t["phase"] == "search"]
    assert searched == [(256, "ok"), (128, "ok")]
    assert all(trial["worker"] for trial in before)
    assert {trial["worker"] for trial in trials[len(before) :]} == {None}


def test_a_ladders_rungs_are_spread_over_this_machines_groups(network, tmp_path):
    rig = Rig(tmp_path, Scenario(DENSE_8B, (RTX_3060,) * 5, ctx=2048), speed_up=1000)
    arguments = ["ladder", "--model", rig.model, "--server", rig.server, "--out", rig.run]
    arguments += ["--ctx", "1k,2k,4k", "--gpus", "2,3", "--ray", "local", "--json"]
    rows = json.loads(network.run_tune(arguments, rig.env).stdout)["rows"]

    assert [(row["ctx"], row["status"]) for row in rows] == [(n, "ok") for n in (1024, 2048, 4096)]
    assert {row["worker"].rpartition(":")[2] for row in rows} == {"0,1", "2,3"}
    assert len(trials_in(rig.run)) == 3


def test_an_address_with_no_cluster_is_an_error(tmp_path):
    rig = Rig(tmp_path)
    nobody = f"127.0.0.1:{free_port()}"
    assert f"No Ray cluster answers at {nobody}" in rig.tune("--ray", nobody, expect=2).stderr
    assert "no scheme" in rig.tune("--ray", "ray://127.0.0.1:1", expect=2).stderr
    assert "not HOST:PORT, local or auto" in rig.tune("--ray", "6379", expect=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        error = json.loads(rig.tune("--ray", address, "--json", env=env, expect=2).stdout)["error"]
    assert address in error["cause"]
    assert not rig.launches


def test_only_the_option_needs_ray(tmp_path):
    rig = Rig(tmp_path, speed_up=1000)
    without_ray = "import sys, runpy; sys.modules['ray'] = None; runpy.run_module('tuner')"
    command = [sys.executable, "-c", without_ray, *rig.arguments("--trials", 0, "--no-validate")]
    pipes = {"stderr": subprocess.PIPE, "text": True}

    with running([*command, "--ray", "local"], rig.env, **pipes) as tune:
        assert "llama-launch-tuner[ray]" in finish(tune, expect=2).stderr
    with running(command, rig.env, **pipes) as tune:
        finish(tune)
    assert final_in(rig.run)["workers"] == []
