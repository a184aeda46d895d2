"""tune deploy, rollback and --stop-unit, against a systemctl that really runs the unit."""

import json
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from support.command import TUNE, final_in, run_tune, running, script_with, wait_until
from support.systemd import NAME, Systemd, needs_analyze, verify
from tuner.cli.main import main
from tuner.launches.unit import parse_unit

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it changes user")


def deploy(rig, systemd, *more, expect=0):
    return run_tune("deploy", rig.run, "--unit", NAME, *more, env=systemd.env, expect=expect)


def rollback(rig, systemd, expect=0):
    return run_tune("rollback", rig.run, env=systemd.env, expect=expect)


def public_copies_of(secret, systemd):
    files = (path for path, text in systemd.files().items() if secret in text)
    return [path.name for path in files if path.stat().st_mode & 0o077]


def serve_by_hand(rig, systemd, *settings, raw=""):
    systemd.serve(
        [rig.server, "-m", rig.model, "-c", 2048, "--jinja", "-ub", 128], *settings, raw=raw
    )
    return systemd.running()


def test_from_a_hand_written_unit_to_nightly_tuning_on_a_real_server(server, tiny_model, tmp_path):
    systemd, run, keys = Systemd(tmp_path, scope="system"), tmp_path / "run", tmp_path / "env"
    keys.write_text("KEY=sesame\n")
    flags = ["-m", tiny_model, "-c", 256, "-np", 1, "-t", 1, "--device", "none", "--alias", "mine"]
    try:
        systemd.serve([server, *flags], f"EnvironmentFile={keys}", raw="--api-key ${KEY}")
        by_hand = systemd.running()
        quick = ["--gen-tokens", 8, "--trials", 0, "--out", run]
        run_tune("--baseline", NAME, "--stop-unit", NAME, *quick, env=systemd.env)
        assert (systemd.running(), systemd.unit().state["starts"]) == (by_hand, 2)

        options = ["--unit", "llama", "--unit-dir", systemd.units, "--nightly", "--idle", "0.3s"]
        run_tune("deploy", run, *options, env=systemd.env)
        assert systemd.running() == [*final_in(run)["command"][:-2], *by_hand[-6:]]
        assert (systemd.ask().json()["model"], systemd.ask("wrong").status_code) == ("mine", 401)

        (run / "retuning").touch()
        systemd.control("start", "llama-retune.service")
        assert f"{NAME} runs FINAL" in systemd.journal("llama-retune.service")
        assert (final_in(run)["round"], systemd.ask().status_code) == (2, 200)
        assert not any(
            b"sesame" in path.read_bytes() for path in [*run.glob("*.*"), systemd.drop_in]
        )
    finally:
        systemd.shut_down()


def test_an_existing_unit_is_overlaid_and_keeps_what_is_its_own(tuned, systemd, tmp_path):
    (tmp_path / "env").write_text("CUDA_VISIBLE_DEVICES=0\nLLAMA_ARG_CTX_SIZE=9\nMINE=1\n")
    own = ["--alias", "mine", "--api-key", "sesame", "--log-file", "a b.log"]
    raw = '--alias mine --api-key sesame --log-file "a b.log"'
    by_hand = serve_by_hand(tuned, systemd, f"EnvironmentFile={tmp_path / 'env'}", raw=raw)
    before = systemd.files()
    done = deploy(tuned, systemd)

    final = final_in(tuned.run)
    assert systemd.running()[2:] == [*final["command"], "--port", str(systemd.port), *own]
    env = psutil.Process(systemd.unit().state["pid"]).environ()
    assert env.items() >= (final["env"] | {"MINE": "1"}).items()
    assert "LLAMA_ARG_CTX_SIZE" not in env
    assert public_copies_of("sesame", systemd) == [NAME]
    assert not any(name.startswith("TUNE_SECRET") for name in env)
    assert all(text in done.stderr for text in ("-ub 128", "+ExecStart=/usr/bin/env", "<key>"))
    assert "sesame" not in done.stdout + done.stderr

    rollback(tuned, systemd)
    assert (systemd.running(), systemd.files()) == (by_hand, before)
    assert "nothing to roll back" in rollback(tuned, systemd, expect=2).stderr


@pytest.mark.parametrize(
    "template",
    [
        "/usr/bin/env LLAMA_API_KEY=sesame {}",
        """/bin/sh -c 'exec {} --api-key "sesame" --log-file'""",
    ],
)
def test_a_key_on_the_command_line_is_kept_and_never_shown(tuned, systemd, template):
    """The second also has a flag that has since come to need a value."""
    command = template.format(f"{tuned.server} -m {tuned.model} --port {systemd.port}")
    (systemd.units / NAME).write_text(f"[Service]\nExecStart={command}\n")
    done = deploy(tuned, systemd)

    assert (systemd.ask().status_code, systemd.ask("wrong").status_code) == (200, 401)
    assert "sesame" not in done.stdout + done.stderr
    assert public_copies_of("sesame", systemd) == [NAME]
    export = ["export", tuned.run, "--format", "systemd", "--drop-in", NAME]
    assert "spells out a key" in run_tune(*export, env=systemd.env, expect=2).stderr


EDITS = [
    ("env", "KEY=sesame", "KEY=other", False),
    ("env", "KEY=sesame", "# A comment.\n\nKEY=sesame", False),
    (NAME, "Environment=NOTE=1", "Environment=NOTE=2", False),
    (NAME, "Restart=on-failure", "Restart=always\n#ExecStart=/bin/old", False),
    (NAME, "--jinja", "--jinja \\\n  --swa-full", True),
    (NAME, "Restart=on-failure", "WorkingDirectory=/srv", True),
    ("env", "CTX=2048", "CTX=1024", True),
    ("env", "CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=1", True),
    ("env", "NAME=model", "NAME=other", True),
    ("env", "KEY=sesame", "KEY=sesame\nLLAMA_ARG_THREADS=3", True),
    ("env", "--log-file a.log", "--log-file b.log", True),
]


def test_the_drop_in_steps_aside_for_each_edit_that_it_would_hide_and_no_other(tuned, systemd):
    variables = "KEY=sesame\nCTX=2048\nCUDA_VISIBLE_DEVICES=0\nNAME=model\nMORE=--log-file a.log\n"
    (systemd.units / "env").write_text(variables)
    raw = f"-m {tuned.folder}/${{NAME}}.gguf -a ${{NAME}} -c ${{CTX}} --api-key ${{KEY}} $MORE"
    settings = [f"EnvironmentFile={systemd.units / 'env'}", "Environment=NOTE=1"]
    systemd.serve([tuned.server, "--jinja"], *settings, raw=raw)
    deploy(tuned, systemd)
    installed = systemd.files()

    for name, old, new, steps_aside in EDITS:
        for path, text in installed.items():
            path.write_text(text.replace(old, new) if path.name == name else text)
        systemd.control("start", "llama-tune-check.service")
        assert systemd.drop_in.exists() != steps_aside, new


def test_a_strict_umask_does_not_lock_the_services_user_out(tuned, systemd):
    serve_by_hand(tuned, systemd)
    with running([*TUNE, "deploy", tuned.run, "--unit", NAME], systemd.env, umask=0o077) as process:
        assert process.wait(30) == 0

    assert [p.stat().st_mode & 0o777 for p in (systemd.drop_in.parent, systemd.drop_in)] == [
        0o755,
        0o644,
    ]


def test_specifiers_describe_the_manager():
    text = "[Service]\nUser=daemon\nExecStart=/llama-server %h %E/key %d/key %t %i"

    assert parse_unit(text, "a@b.service").command.flags == [
        "/root",
        "/etc/key",
        "/run/credentials/a@b.service/key",
        "/run",
        "b",
    ]


def test_the_port_that_a_unit_left_to_the_build_is_pinned(tuned, systemd):
    serve_by_hand(tuned, systemd)
    unit = systemd.units / NAME
    unit.write_text(unit.read_text().replace(f" --port {systemd.port}", ""))
    text = run_tune("export", tuned.run, "--format", "systemd", "--drop-in", NAME, env=systemd.env)

    assert text.stdout.endswith(f" --port {systemd.port}\n")


@needs_analyze
def test_a_new_unit_is_made_then_overlaid_then_taken_back_step_by_step(tuned, systemd):
    deploy(tuned, systemd, "--user", "--port", systemd.port, "--nightly")
    assert systemd.running()[2:-4] == final_in(tuned.run)["command"]
    assert all(systemd.unit(name).state["enabled"] for name in (NAME, "llama-retune.timer"))

    deploy(tuned, systemd, "--port", systemd.port)
    assert "llama" not in verify(*systemd.units.glob("*.service"), *systemd.units.glob("*.timer"))
    rollback(tuned, systemd)
    assert systemd.running()
    rollback(tuned, systemd)
    assert (systemd.files(), systemd.unit().show()["MainPID"]) == ({}, 0)


def test_rollback_returns_to_the_deploy_before(tuned, systemd):
    serve_by_hand(tuned, systemd)
    deploy(tuned, systemd)
    first = systemd.running()
    tuned.upgrade(faults={"garbage_late": "q8_0"}, speed_up=330)
    tuned.retune("--allow-busy")
    deploy(tuned, systemd)

    assert systemd.running() != first
    rollback(tuned, systemd)
    assert systemd.running() == first


STEPS = [
    "daemon-reload",
    f"restart {NAME}",
    "enable llama-retune.timer",
    "restart llama-retune.timer",
]


@pytest.mark.parametrize("fault", [*STEPS, "crashes_at_load", "fails_requests", "write"])
def test_a_fault_at_any_step_leaves_the_service_up_as_it_was(tuned, systemd, fault):
    by_hand, before = serve_by_hand(tuned, systemd), systemd.files()
    systemd.fail({fault: 0})
    tuned.configure(faults={fault: "q8_0"})
    if fault == "write":
        (systemd.units / ".llama-retune.timer.partial").mkdir()
    done = deploy(tuned, systemd, "--nightly", expect=1)

    assert f"restored, and {NAME} answers" in done.stderr
    assert (systemd.running(), systemd.files()) == (by_hand, before)
    assert not systemd.unit("llama-retune.timer").state.get("enabled")


def test_an_interrupted_deploy_is_undone(tuned, systemd):
    by_hand, before = serve_by_hand(tuned, systemd), systemd.files()
    tuned.configure(faults={"hangs_at_load": "q8_0"})
    with running([*TUNE, "deploy", tuned.run, "--unit", NAME], systemd.env) as process:
        wait_until(lambda: systemd.unit().state["starts"] == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130

    assert (systemd.running(), systemd.files()) == (by_hand, before)


def test_a_new_unit_whose_port_is_taken_is_removed_again(tuned, systemd):
    with socket.create_server(("127.0.0.1", systemd.port)):
        deploy(tuned, systemd, "--user", "--port", systemd.port, expect=1)

    assert systemd.files() == {}


def edit_final(rig, **changes):
    (rig.run / "final.json").write_text(json.dumps(final_in(rig.run) | changes))


def launch_script(rig):
    return script_with(f'#!/bin/sh\nexec {rig.server} --api-key sesame "$@"\n', rig.folder)


def add_drop_in(systemd):
    systemd.drop_in.parent.mkdir()
    systemd.drop_in.with_name("zzz.conf").write_text("[Service]\nExecStart=\nExecStart=/bin/true\n")


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (
            lambda r, s: edit_final(r, command=[*final_in(r.run)["command"], "-t", "9"]),
            [],
            "not the one",
        ),
        (lambda r, s: edit_final(r, env={"LD_PRELOAD": "x"}), [], "not the one"),
        (lambda r, s: edit_final(r, validated_ctx=None), [], "not validated"),
        (lambda r, s: r.upgrade(), [], "has changed since"),
        (lambda r, s: r.model.unlink(), [], "is no longer there"),
        (lambda r, s: s.serve([r.server, "--swa-full"]), [], "has --swa-full, and FINAL"),
        (lambda r, s: s.serve(["/bin/sh"], raw='-c "x"'), [], "through sh"),
        (lambda r, s: s.serve([shutil.copy(r.server, r.folder / "llama.sh")]), [], "hides what"),
        (lambda r, s: s.serve(["/usr/bin/sudo", "-u", "x", r.server]), [], "starts sudo"),
        (lambda r, s: s.serve([launch_script(r)]), [], "start.sh, which hides what"),
        (lambda r, s: add_drop_in(s), [], "would override"),
        (lambda r, s: s.fail({f"show {NAME}": 0}), [], "cannot be reached"),
        (lambda r, s: s.env.update(PATH="/nowhere"), [], "no systemctl"),
        (lambda r, s: None, ["--unit-dir", "/tmp"], "does not look for"),
        (lambda r, s: s.serve([r.server], "RefuseManualStop=yes"), ["--nightly"], "has to stop it"),
        (lambda r, s: None, ["--port", 1], "keeps its own --port"),
        (lambda r, s: None, ["--unit", "../x"], "not the name"),
        (lambda r, s: None, ["--at", "03:00"], "Add --nightly"),
        pytest.param(
            lambda r, s: None, ["--nightly", "--at", "late"], "not a time", marks=needs_analyze
        ),
    ],
)
def test_a_refusal_changes_nothing(tuned, systemd, spoil, options, message):
    serve_by_hand(tuned, systemd)
    spoil(tuned, systemd)
    before = systemd.files()

    assert message in deploy(tuned, systemd, *options, expect=2).stderr
    assert (systemd.files(), systemd.unit().state["starts"]) == (before, 1)


def test_no_permission_changes_nothing(tuned, systemd, monkeypatch, capsys):
    serve_by_hand(tuned, systemd)
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    monkeypatch.setattr(os, "environ", os.environ | systemd.env)

    assert main(["deploy", str(tuned.run), "--unit", NAME]) == 2
    assert "Run this as root" in capsys.readouterr().err
    assert not systemd.drop_in.exists()


def test_a_dry_run_only_shows_the_change(tuned, systemd):
    serve_by_hand(tuned, systemd)
    shown = json.loads(deploy(tuned, systemd, "--dry-run", "--nightly", "--json").stdout)

    assert (shown["changed"], len(shown["files"]), len(systemd.files())) == (False, 6, 1)
    assert "+OnCalendar=03:00" in shown["diff"]


@as_root
def test_root_runs_nothing_that_another_users_folder_names(tuned):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        run, script = shutil.copytree(tuned.run, folder / "run"), folder / "llama-server"
        script.write_text(f"#!/bin/sh\nid -u >> {folder}/users\n")
        script.chmod(0o755)
        (run / "final.json").write_text(json.dumps(final_in(run) | {"command": [str(script)]}))
        shutil.chown(run, "nobody")

        run_tune("export", run, "--format", "preset", expect=2)
        assert "Run this as nobody" in run_tune("retune", run, "--force", expect=2).stderr
        assert (folder / "users").read_text().split() == [str(run.stat().st_uid)]


@pytest.mark.parametrize("may_run_units", [True, False])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_unit_is_started_again_however_tune_ends(tuned, systemd, ending, may_run_units):
    by_hand = serve_by_hand(tuned, systemd)
    systemd.fail({} if may_run_units else {"run": 0, "saying": "Access denied"})
    tuned.configure(faults={"hangs_at_load": "--fit"})
    boots, argv = len(tuned.launches), [*TUNE, "retune", tuned.run, "--force", "--stop-unit", NAME]
    with running(argv, systemd.env) as process:
        wait_until(lambda: len(tuned.launches) > boots)
        assert systemd.unit().show()["ActiveState"] == "inactive"
        process.send_signal(ending)
        process.wait(30)

    assert systemd.running() == by_hand


def test_a_slip_does_not_stop_the_unit_and_a_stopped_one_is_not_started(tuned, systemd, tmp_path):
    serve_by_hand(tuned, systemd)
    options = ["--baseline", NAME, "--stop-unit", NAME, "--out", tmp_path / "run", "--trials", 0]
    run_tune(*options, "--ctx", "9999k", env=systemd.env, expect=2)
    systemd.control("stop", NAME)
    run_tune(*options, "--gen-tokens", 8, env=systemd.env)

    assert systemd.unit().state == systemd.unit().state | {"starts": 1, "pid": 0}
