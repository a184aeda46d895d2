"""Planted secrets reach the server, and no byte of any file that tune writes."""

import shutil

import psutil

from simulation.job import HELP
from support.canaries import FORMATS, SECRETS, all_had, exports_of, leaks_in
from support.command import final_in, printed_command, run_tune
from support.systemd import NAME


def test_a_units_secrets_reach_every_server_and_no_file(tuned, systemd, tmp_path):
    shutil.rmtree(tuned.run)
    tuned.configure(help=f"{HELP}--models-preset PATH\n")
    (variables := tmp_path / "env").write_text("PGPASSWORD=canary-1\nSOURCE=canary-2\n")
    systemd.serve(
        ["/usr/bin/env", "GITHUB_PAT=${SOURCE}", tuned.server, "-m", tuned.model, "-c", 2048],
        f"EnvironmentFile={variables}",
        f"Environment=https_proxy={SECRETS['https_proxy']} VK_ACCESS_TOKEN=canary-4 NCCL_ALGO=Ring",
    )
    systemd.running()
    boots, quick = len(tuned.launches), ["--trials", 0, "--gen-tokens", 8, "--prompt-tokens", 64]
    options = ["--baseline", NAME, "--stop-unit", NAME, "--out", tuned.run, *quick]
    done = run_tune(*options, env=systemd.env)
    exports = exports_of(tuned.run, tmp_path / "exports", systemd.env)
    deployed = run_tune("deploy", tuned.run, "--unit", NAME, env=systemd.env)

    assert all_had(tuned.launches[boots:], SECRETS)
    assert psutil.Process(systemd.unit().state["pid"]).environ().items() >= SECRETS.items()
    assert final_in(tuned.run)["env"]["NCCL_ALGO"] == "Ring"
    assert "canary" not in done.stdout + done.stderr + deployed.stdout + deployed.stderr
    assert "PGPASSWORD" not in printed_command(done.stdout)
    for text in (done.stdout, *((exports / kind).read_text() for kind in FORMATS[:5])):
        assert all(name in text for name in SECRETS)

    systemd.control("stop", NAME)
    variables.write_text("PGPASSWORD=canary-new\nSOURCE=canary-2\n")
    boots = len(tuned.launches)
    run_tune("retune", tuned.run, "--force", "--time", "1s", env=systemd.env)

    assert all_had(tuned.launches[boots:], SECRETS | {"PGPASSWORD": "canary-new"})
    assert leaks_in(tuned.run, exports, systemd.drop_in.parent) == []


def test_a_value_that_the_unit_spells_out_is_kept_privately_and_never_shown(tuned, systemd):
    systemd.serve(["/usr/bin/env", "PGPASSWORD=canary 1", tuned.server, "-m", tuned.model])
    done = run_tune("deploy", tuned.run, "--unit", NAME, env=systemd.env)

    assert tuned.launches[-1]["env"]["PGPASSWORD"] == "canary 1"
    assert "canary" not in done.stdout + done.stderr
    assert "canary" not in systemd.drop_in.read_text()
    assert systemd.drop_in.with_suffix(".env").stat().st_mode & 0o777 == 0o600
