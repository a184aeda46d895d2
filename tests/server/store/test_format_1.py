"""Run folders and units that the first release wrote, on a real server."""

import json
import re
import shutil
import sys

import pytest

from support.command import FORMATS, final_in, run_tune, trials_in
from support.jobs import inspected
from support.saved_runs import DATA
from support.systemd import NAME, Systemd
from tuner.store.stored import read_run

FINISHED = ["run", "ladder", "deployed"]


@pytest.fixture
def restore(server, tiny_model, tmp_path):
    """Copies a saved folder, and puts this machine's paths in place of those that it names."""

    def restore(name, target=None, more=None):
        folder = shutil.copytree(
            DATA / f"{name}-format-1", target or tmp_path / name, dirs_exist_ok=True
        )
        paths = {"/models/tiny.gguf": tiny_model, "/opt/llama/llama-server": server}
        replace_in(folder, paths | (more or {}))
        return folder

    return restore


def replace_in(folder, replacements):
    for path in filter(lambda each: each.is_file(), folder.rglob("*")):
        text = path.read_text()
        for old, new in replacements.items():
            text = text.replace(old, str(new))
        path.write_text(text)


def cut_to(old, new):
    """Return `new` without the keys that later releases have added, at any depth."""
    if isinstance(old, dict):
        return {key: cut_to(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("name", [*FINISHED, "stopped"])
def test_every_record_is_read_whole_and_reported(restore, tmp_path, name):
    run = restore(name)
    stored = read_run(run)

    finals = [json.loads(path.read_text()) for path in sorted(run.glob("final*.json"))]
    written = [final_in(run, "run.json"), *trials_in(run), *finals]
    records = (stored.manifest, *stored.trials, *stored.finals())
    assert cut_to(written, [record.model_dump(mode="json") for record in records]) == written
    run_tune("report", run, "--output", tmp_path / "page.html")
    assert "tiny" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", FINISHED)
def test_every_export_carries_the_saved_result(restore, tmp_path, name):
    run = restore(name)
    choice = ["--model", "tiny@256"] if name == "ladder" else []

    for kind in FORMATS:
        run_tune("export", run, *choice, "--format", kind, "--output", tmp_path / kind)
        assert b"tiny" in (tmp_path / kind).read_bytes()
    command = final_in(run, "final-tiny@256.json" if choice else "final.json")["command"]
    assert " ".join(command) in re.sub(r"\s*\\\n\s*", " ", (tmp_path / "shell").read_text())


@pytest.mark.parametrize("name", FINISHED)
def test_resuming_a_finished_run_prints_what_it_saved(restore, name):
    run = restore(name)
    saved = (
        final_in(run, "ladder.json")["rows"] if name == "ladder" else final_in(run, "results.json")
    )

    assert cut_to(saved, json.loads(run_tune("resume", run, "--json").stdout)["rows"]) == saved


def test_a_stopped_run_is_carried_on_to_a_final(restore, server, tiny_model):
    run = restore("stopped")
    then = read_run(run).manifest
    now = inspected(models=[tiny_model], server=str(server), gpus="none").manifest
    replace_in(run, {then.hardware.fingerprint: now.hardware.fingerprint})
    replace_in(run, {then.server.fingerprint: now.server.fingerprint})
    before = trials_in(run)

    run_tune("resume", run)

    after = trials_in(run)
    assert after[: len(before)] == before
    searched = [trial["label"] for trial in after if trial["phase"] == "search"]
    assert len(set(searched)) == len(searched) == then.request.trials
    assert final_in(run)["kl"] <= then.request.max_kl


def test_a_tune_is_retuned_against_its_saved_reference(restore):
    run = restore("run")

    run_tune("retune", run, "--force", expect=(0, 3))

    assert trials_in(run)[final_in(run)["reference_trial"] - 1]["kl_from_last_build"] < 0.001


def test_the_installed_nightly_job_retunes_and_redeploys_its_run(restore, tmp_path):
    systemd = Systemd(tmp_path, scope="system")
    (port,) = re.findall(r"--port (\d+)", (DATA / "units-format-1" / NAME).read_text())
    here = {
        "/etc/systemd/system": systemd.units,
        "/srv/runs/deployed": tmp_path / "deployed",
        "/opt/tune/bin/python": sys.executable,
        f"--port {port}": f"--port {systemd.port}",
        f'"{port}"': f'"{systemd.port}"',
    }
    run = restore("deployed", more=here)
    restore("units", systemd.units, here)
    (run / "retuning").touch()
    try:
        systemd.control("daemon-reload")
        systemd.control("start", NAME)
        systemd.running()
        systemd.control("start", "llama-retune.service")

        assert f"{NAME} runs FINAL" in systemd.journal("llama-retune.service")
        assert (final_in(run)["round"], final_in(run, "deployed.json")["round"]) == (3, 3)
        assert systemd.ask().json()["model"] == "mine"
    finally:
        systemd.shut_down()
