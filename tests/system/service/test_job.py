"""Under real systemd: the nightly job and --stop-unit, with whatever else may happen meanwhile."""

import pytest

from support.guest.box import JOB, SERVER

NEEDS_IT = ["Requires=llama.service", "After=llama.service"]


@pytest.fixture
def deployed(box):
    box.serve()
    box.deploy()
    return box


def add_dependents(box):
    box.add_unit("ui.service", NEEDS_IT)
    box.add_unit("proxy.service", ["Requires=ui.service"])
    box.add_unit("agent-ui.service", ["Requisite=llama.service", "After=llama.service"])
    box.add_unit("off.service", NEEDS_IT, running=False)


def test_an_upgrade_is_retuned_and_dependents_of_any_depth_come_back(deployed):
    box = deployed
    add_dependents(box)
    box.upgrade()

    assert "runs FINAL" in box.night()[1]
    assert (box.record()["round"], box.runs_final()) == (2, True)
    box.check_is_as_left()


def test_the_job_follows_the_service_to_another_run(deployed):
    box = deployed
    first, box.run_folder = box.run_folder, f"{box.run_folder}-2"
    box.sh(f"cp -r {first} {box.run_folder}")

    assert "now retunes this run" in box.deploy("")
    box.upgrade()
    assert "runs FINAL" in box.night()[1]
    assert (box.record()["round"], box.runs_final()) == (2, True)


def test_a_crash_that_systemd_does_not_retry_is_repaired(box):
    box.serve("Restart=always", "RestartPreventExitStatus=1")
    box.deploy()
    box.sh("mv /srv/model.gguf /srv/away; systemctl restart llama.service")
    box.wait_for_end("llama.service")
    box.sh("mv /srv/away /srv/model.gguf")

    assert "runs FINAL" in box.night()[1]


def test_a_stop_with_a_bad_exit_is_left_alone(box):
    box.serve("ExecStop=/bin/false")
    box.deploy()
    box.systemctl("stop llama.service")
    box.owners["llama.service"] = False
    box.make_deploy_due()
    status, journal = box.night()

    assert (status, "stopped by its owner" in journal) == (0, True)
    assert box.show("ActiveState") == "failed"


def test_a_kill_that_may_have_been_the_owners_is_reported_and_left_alone(deployed):
    box = deployed
    box.systemctl("kill --signal=KILL llama.service")
    box.owners["llama.service"] = False

    assert "may have been a crash" in box.night()[1]


def begin_retune_in_a_unit(box):
    box.serve()
    add_dependents(box)
    box.sh(f"systemd-run --unit=mine tune retune {box.run_folder} --force --stop-unit llama")
    box.wait_for_trial()
    assert box.show("ActiveState") == "inactive"


def test_stop_unit_keeps_its_promise_when_tune_is_killed_inside_a_unit(box):
    begin_retune_in_a_unit(box)
    box.sh(f"kill -KILL {box.show('MainPID', 'mine.service')}")

    box.wait_for(lambda: box.status() == 200, 45)


def test_stop_unit_gives_way_to_a_start(box):
    begin_retune_in_a_unit(box)
    box.systemctl("start llama.service")
    box.wait_for_end("mine.service")

    assert "gave way" in box.journal("mine.service")
    assert (box.show("ExecMainStatus", "mine.service"), box.record()["round"]) == ("1", 1)


def test_a_dependent_that_starts_the_service_ends_the_retune_first(box):
    box.serve("ExecStartPre=+/bin/sh -c 'pgrep -c llama-server >/run/beside || true'")
    box.deploy()
    add_dependents(box)
    box.begin_night()
    box.systemctl("start off.service")
    box.owners["off.service"] = True
    assert box.sh("cat /run/beside") == "0"
    trials = box.sh(f"cat {box.run_folder}/trials.jsonl")
    box.wait_for_end()

    assert ("gave way" in box.journal(), box.show("Result", JOB)) == (True, "success")
    assert (box.record()["round"], box.sh(f"cat {box.run_folder}/trials.jsonl")) == (1, trials)


def test_an_upgrade_unit_that_comes_before_the_service_can_wait_for_the_job(deployed):
    box = deployed
    box.make_deploy_due()
    upgrade = ["Type=oneshot", f"ExecStart=/bin/systemctl start {JOB}", "TimeoutStartSec=120"]
    box.add_unit("upgrade.service", ["Before=llama.service"], upgrade, running=False)
    box.systemctl("start upgrade.service")

    assert (box.status(), "runs FINAL" in box.journal()) == (200, True)


def test_a_job_that_is_stopped_deploys_nothing_and_has_not_failed(deployed):
    box = deployed
    add_dependents(box)
    box.begin_night()
    box.systemctl(f"stop {JOB}")

    assert (box.show("Result", JOB), "failed" in box.journal()) == ("success", False)
    assert (box.record("deployed.json")["round"], "answered" in box.journal()) == (1, False)


def test_a_reboot_in_mid_trial_is_no_failure(deployed):
    box = deployed
    box.sh("mkdir -p /var/log/journal; journalctl --flush")
    add_dependents(box)
    box.begin_night()
    box.guest.reboot()
    box.wait_for(lambda: box.status() == 200)

    journal = box.journal()
    assert "Stopped llama-retune" in journal
    assert [word for word in ("DOWN", "ailed") if word in journal] == []


def test_after_a_power_cut_in_mid_trial_the_service_runs_and_the_retune_is_done(deployed):
    box = deployed
    box.sh("sync")
    box.begin_night()
    box.sh("sync /srv/llama/*")
    box.guest.cut_power()
    box.wait_for(lambda: box.status() == 200)

    assert "runs FINAL" in box.night()[1]


def test_the_timer_starts_the_job_by_itself(box):
    box.serve()
    box.deploy("--nightly --at '*:*:0/10'")
    pid = box.show("MainPID")
    box.wait_for(lambda: "unchanged: llama.service" in box.journal(), 180)

    assert box.show("MainPID") == pid


def test_a_job_that_times_out_fails_with_the_service_running(deployed):
    box = deployed
    add_dependents(box)
    box.sh(f"mv {SERVER} {SERVER}-real")
    hangs = 'case "$*" in *" -lv "*) exec sleep 1000; esac'
    box.write(SERVER, "#!/bin/sh", hangs, f'exec {SERVER}-real "$@"')
    box.write(f"{box.units}/{JOB}.d/short.conf", "[Service]", "TimeoutStartSec=45")
    box.sh(f"chmod +x {SERVER}; systemctl daemon-reload")
    journal = box.night()[1]

    assert (box.show("Result", JOB), "retune step was stopped" in journal) == ("timeout", True)
    box.wait_for(lambda: box.status() == 200)


def test_a_busy_service_is_not_interrupted(deployed):
    box = deployed
    body = '{"prompt": "Hi", "n_predict": 200, "ignore_eos": true}'
    curl = (
        f"curl -so /dev/null -H 'Authorization: Bearer old' -d '{body}' 127.0.0.1:8080/completion"
    )
    box.write("/run/client", f"while :; do {curl}; done")
    box.sh("for n in 1 2; do systemd-run --unit=user$n sh /run/client; done")
    box.upgrade()
    pid, (status, journal) = box.show("MainPID"), box.night()

    assert (status, "skipped:" in journal, box.show("MainPID")) == (0, True, pid)


def test_a_regression_is_served_and_fails_the_job(deployed):
    box = deployed
    box.sh("cp /srv/larger.gguf /srv/new; mv /srv/new /srv/model.gguf")
    status, journal = box.night()

    assert (status, "regressed" in journal, box.show("ActiveState", JOB)) == (3, True, "failed")
    assert (box.runs_final(), box.status()) == (True, 200)
