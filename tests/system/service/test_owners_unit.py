"""Under real systemd: deploying into the owner's unit, and what the owner's edits then do."""

import pytest

from support.guest.box import FLAGS, JOB, SERVER
from support.guest.image import SITE

DROP_IN = "/etc/systemd/system/llama.service.d/zz-tune.conf"


def serve_from_a_variable(box, key):
    box.write("/etc/llama.env", f'ARGS="{FLAGS} \\', f'  --api-key {key}"')
    box.serve("EnvironmentFile=/etc/llama.env", flags="$ARGS", running=key == "old")


def serve_with_a_literal(box, key):
    box.serve(flags=f"{FLAGS} \\\n  --api-key {key}", running=key == "old")


def restart(box, key="old", port=8080):
    box.owners["llama.service"] = True
    box.systemctl("restart llama.service")
    box.wait_for(lambda: box.status(key, port) not in (0, 503))


@pytest.mark.parametrize("serve", [serve_from_a_variable, serve_with_a_literal])
def test_a_revoked_key_stops_working_at_the_next_restart(box, serve):
    serve(box, "old")
    said = box.deploy()
    public = box.sh(f"cat {DROP_IN}; systemctl show llama.service llama-tune-check.service")
    restart(box)
    assert (box.runs_final(), box.status("old")) == (True, 200)

    serve(box, "new")
    restart(box, "new")
    assert (box.status("old"), box.status("new")) == (401, 200)
    assert "api-key old" not in public + said
    assert "steps aside" in said

    status, journal = box.night()
    assert (status, "is renewed" in journal, box.runs_final()) == (0, True, True)
    assert (box.status("old"), box.status("new")) == (401, 200)


def test_a_key_and_a_port_in_variables_change_with_final_still_in_place(box):
    flags = FLAGS.replace("8080", "${PORT}") + " --api-key ${KEY}"
    box.write("/etc/llama.env", "PORT=8080")
    box.serve("EnvironmentFile=/etc/llama.env", flags=flags)
    box.deploy("")
    box.write("/etc/llama.env", "# Moved.", "PORT=9090")
    box.sh("sed -i 's/KEY=old/KEY=new/; $a RestartSec=7' /etc/systemd/system/llama.service")
    box.systemctl("daemon-reload")
    restart(box, "new", 9090)

    assert (box.status("old", 9090), box.status("new", 9090), box.runs_final()) == (401, 200, True)


def test_variables_that_another_unit_writes_at_boot_are_no_edit(box):
    writes = "ExecStart=/bin/sh -c 'sleep 3; echo NOTE=1 >/run/llama.env'"
    settings = ["Type=oneshot", "RemainAfterExit=yes", writes]
    box.add_unit("secrets.service", ["Before=llama.service"], settings)
    box.serve("EnvironmentFile=/run/llama.env", about=["Wants=secrets.service"])
    box.deploy("")
    box.guest.reboot()
    restart(box)

    assert box.runs_final()


def test_another_model_is_served_even_after_a_crash_and_the_job_does_not_undo_it(box):
    box.serve("Restart=always")
    box.deploy()
    box.sh("sed -i s/model.gguf/larger.gguf/ /etc/systemd/system/llama.service")
    box.systemctl("daemon-reload")
    box.systemctl("kill --signal=SEGV llama.service")
    box.wait_for(lambda: box.status() == 200)
    assert "/srv/larger.gguf" in box.argv()

    box.upgrade()
    pid, (status, journal) = box.show("MainPID"), box.night()
    assert (status, "have been edited" in journal, box.show("MainPID")) == (1, True, pid)


def test_a_folder_that_systemd_does_not_search_is_refused(box):
    box.serve()
    said = box.deploy("--unit-dir /etc/elsewhere", expect=2)

    assert "does not look for llama.service in /etc/elsewhere" in said
    box.sh("test ! -e /etc/elsewhere")


def test_a_drop_in_that_systemd_passes_over_is_no_success(box):
    box.serve()
    box.write(DROP_IN, "[Service]", "Nice=1")  # It masks one of the same name in /run.
    said = box.deploy("--unit-dir /run/systemd/system", expect=1)

    assert "does not run FINAL's command" in said
    assert (box.sh("find /run/systemd/system -name '*tune*'"), box.status()) == ("", 200)


def test_a_prefix_is_kept_and_is_no_way_to_root(box):
    box.serve("ExecStart=", f"ExecStart=+{SERVER} {FLAGS}")
    box.deploy("")

    assert (box.sh(f"ps -o user= {box.show('MainPID')}"), box.runs_final()) == ("root", True)
    assert "as root" in box.deploy(expect=2)


def test_an_idle_on_demand_service_is_deployed_and_left_idle(box):
    box.serve(about=["StopWhenUnneeded=yes"], running=False)
    needs = ["Requires=llama.service", "After=llama.service"]
    proxy = "ExecStart=/lib/systemd/systemd-socket-proxyd 127.0.0.1:8080"
    box.add_unit("proxy.service", needs, [proxy], running=False)
    box.write(f"{box.units}/proxy.socket", "[Socket]", "ListenStream=127.0.0.1:80")
    box.systemctl("start proxy.socket")
    box.owners["proxy.socket"] = True
    assert "runs FINAL" in box.deploy()
    box.check_is_as_left()

    box.wait_for(lambda: box.status(port=80) == 200)
    box.owners |= {"llama.service": True, "proxy.service": True}
    box.make_deploy_due()
    assert box.night()[0] == 0
    assert (box.status(port=80), box.runs_final()) == (200, True)


def test_a_new_unit_starts_at_boot_and_is_removed_whole(box):
    box.sh("rm /etc/systemd/system/llama.service; systemctl daemon-reload")
    box.deploy("--run-as llama --port 8080 --nightly --idle 0.5s")
    box.make_deploy_due()
    assert box.night()[0] == 0
    box.guest.reboot()
    box.wait_for(lambda: box.status() == 200)
    assert box.runs_final()

    box.sh(f"tune rollback --all {box.run_folder}")
    box.owners["llama.service"] = False
    assert box.sh(f"find {box.units} -name 'llama*'") == ""


def test_rollback_can_pass_a_step_that_no_longer_starts(box):
    box.serve()
    box.deploy("")
    box.sh(f"sed 's/ -np / --gone /' {DROP_IN} >{DROP_IN.removesuffix('conf')}previous")

    assert "With --all" in box.sh(f"tune rollback {box.run_folder}", expect=1)
    box.sh(f"tune rollback --all {box.run_folder}")
    assert (box.argv()[1:-2], box.sh(f"find {box.units} -name '*tune*'")) == (FLAGS.split(), "")


def test_a_routers_config_is_deployed_and_kept_tuned(box):
    presets = [
        "[small]",
        "model = /srv/model.gguf",
        "ctx-size = 256",
        "parallel = 1",
        "threads = 1",
    ]
    box.write("/etc/models.ini", *presets)
    router = f"ExecStart={SERVER} --models-preset /etc/models.ini --port 8080"
    box.add_unit("llama.service", service=["User=llama", router])
    box.sh(f"rm -r {box.run_folder}")
    box.tune_first()
    box.deploy()
    box.make_deploy_due()
    status, journal = box.night()
    assert (status, "runs FINAL" in journal) == (0, True)
    assert "fit" in box.sh("cat /etc/models.ini")

    box.sh(f"tune rollback --all {box.run_folder}")
    assert box.sh("cat /etc/models.ini").splitlines() == presets


def test_the_whole_path_with_a_user_unit(box):
    box.become_a_user()
    box.serve("[Install]", "WantedBy=default.target")
    box.systemctl("enable llama.service")
    box.tune_first()
    assert "loginctl enable-linger llama" in box.deploy("--nightly --idle 0.5s --at '*:*:0/10'")

    box.systemctl("stop llama-retune.timer")
    box.wait_for_end()
    box.guest.sh("loginctl enable-linger llama")
    box.upgrade()
    box.guest.reboot()
    box.wait_for(lambda: "runs FINAL" in box.journal(), 400)  # Nobody has logged in.
    box.systemctl("stop llama-retune.timer")
    box.wait_for_end()
    assert (box.record()["round"], box.runs_final(), box.status()) == (2, True, 200)

    box.sh(f"tune rollback --all {box.run_folder}")
    assert (box.argv()[1:-2], box.sh(f"find {box.units} -name '*tune*'")) == (FLAGS.split(), "")


def test_what_the_first_release_installed_keeps_working_and_is_brought_up_to_date(box):
    if box.run("test -d /srv/released")[0]:
        pytest.skip("This checkout has no history.")
    install = f"ln -sfn /srv/{{}}/tuner /{SITE}/tuner"
    box.sh(f"rm -r {box.run_folder}; {install.format('released')}")
    serve_from_a_variable(box, "old")
    box.tune_first()
    box.deploy()
    assert "api-key old" in box.sh(f"cat {DROP_IN}")
    box.sh(install.format("tested"))
    box.upgrade()

    assert "runs FINAL" in box.night()[1]
    assert (box.record()["round"], box.runs_final(), box.status()) == (2, True, 200)
    assert "api-key old" not in box.sh(f"cat {box.units}/llama.service.d/*")
    assert "is-system-running" in box.systemctl(f"cat {JOB}")
    serve_from_a_variable(box, "new")
    restart(box, "new")
    assert (box.status("old"), box.status("new")) == (401, 200)
