"""A server in a container under real systemd, with Docker Engine and with rootless Podman."""

import json
import shlex

import pytest

from support.containers import IMAGE, OFFICIAL, write_root
from support.guest.box import QUICK, Box
from support.guest.image import system_folder_with_containers, write_software_disk
from support.guest.machine import booted
from support.models import write_tiny_model
from support.source_build import source_server

FLAGS = "-m /models/model.gguf -c 256 -np 1 -t 1"
DOCKER_RUN = (
    "/usr/bin/docker run --rm --name llm --network host --memory 1g -v /srv:/models:ro "
    "-e LLAMA_ARG_CACHE_TYPE_K=q8_0 -e LLAMA_API_KEY={key} " + f"{IMAGE} {FLAGS}"
)


@pytest.fixture
def box(tmp_path):
    """The guest's kernel has no modules, so there is no bridge and no overlay file system."""
    root = write_root(tmp_path / "root.tar", source_server(), without="bench|rpc-server|fit")
    model = write_tiny_model(tmp_path / "model.gguf", layers=1)
    software = write_software_disk(tmp_path / "software.img", {"tested": None}, [root, model])
    system = system_folder_with_containers() / "root.img"
    with booted(system, software, tmp_path / "console.log") as guest:
        docker = {"storage-driver": "vfs", "bridge": "none", "iptables": False, "ip6tables": False}
        guest.write("/etc/docker/daemon.json", json.dumps(docker))
        guest.write("/etc/space.yaml", "knobs: {}\n")
        yield Box(guest)
        noise = "' [0-9.]* I |containerd|libcontainer|docker-|libpod-'"
        print(guest.run(f"journalctl --boot -o with-unit | grep -Ev {noise} | tail -n 80")[1])


def build(box, runtime, number):
    changes = [word for each in (*OFFICIAL, f"ENV BUILD={number}") for word in ("--change", each)]
    box.sh(shlex.join([runtime, "import", *changes, "/srv/root.tar", IMAGE]))


def tune(box, baseline):
    options = f"--stop-unit llama.service {QUICK} --max-kl 0.1 --out {box.run_folder}"
    box.wait_for(lambda: box.status() == 200)
    box.sh(f"tune --baseline {baseline} {options} -- -ctk f16")


def runs_final(box):
    (pid,) = box.sh("pgrep -x llama-server").split()
    argv, env = (box.guest.sh(f"cat /proc/{pid}/{name}") for name in ("cmdline", "environ"))
    final = "\0".join(box.record()["command"]).replace("/srv/", "/models/")
    return argv.startswith(final) and "CACHE_TYPE" not in env


def test_a_unit_that_runs_docker_is_tuned_deployed_and_kept_tuned(box):
    def serve(key):
        box.add_unit("llama.service", service=[f"ExecStart={DOCKER_RUN.format(key=key)}"])

    box.sh("systemctl reset-failed; systemctl restart docker.socket docker")
    build(box, "docker", 1)
    serve("old")
    tune(box, "llama.service")

    said = box.deploy()
    assert (runs_final(box), box.status("old"), box.status("other")) == (True, 200, 401)
    assert "KEY=old" not in said + box.sh(f"cat {box.units}/llama.service.d/zz-tune.conf")

    serve("new")
    box.wait_for(lambda: box.status("new") == 200)
    build(box, "docker", 2)
    status, journal = box.night()

    assert (status, f"docker:{IMAGE}" in journal, runs_final(box)) == (0, True, True), journal
    assert (box.status("old"), box.status("new"), box.record()["round"]) == (401, 200, 2)
    assert box.sh("docker ps --all --format '{{.Names}}'") == "llm"

    box.sh(f"tune deploy {box.run_folder} --unit other.service --port 9000")
    assert (box.status(port=9000), box.systemctl("stop other.service")) == (200, "")

    box.sh(f"setsid tune retune {box.run_folder} --force >/dev/null 2>&1 & echo $! >/run/tune.pid")
    box.wait_for_trial()
    box.sh("kill -KILL $(cat /run/tune.pid)")
    box.wait_for(lambda: box.sh("docker ps --all --format '{{.Names}}'") == "llm", 30)


def test_a_users_quadlet_is_tuned_deployed_and_kept_tuned(box):
    box.sh("touch /etc/systemd/system/llama.service; loginctl enable-linger llama")
    box.become_a_user()
    box.write(".config/containers/storage.conf", "[storage]", 'driver = "vfs"')
    build(box, "podman", 1)
    keys = [f"Image={IMAGE}", "Network=host", "Volume=/srv:/models:ro", f"Exec={FLAGS}"]
    keys += ["Environment=LLAMA_API_KEY=old LLAMA_ARG_CACHE_TYPE_K=q8_0"]
    # Quadlet would otherwise wait for a network, which the guest lacks.
    quadlet = ".config/containers/systemd/llama.container"
    box.write(quadlet, "[Quadlet]", "DefaultDependencies=false", "[Container]", *keys)
    box.systemctl("daemon-reload")
    box.systemctl("start llama.service")
    tune(box, quadlet)

    box.deploy("--user --nightly --idle 0.5s")
    assert (runs_final(box), box.status("old"), box.status("other")) == (True, 200, 401)

    build(box, "podman", 2)
    status, journal = box.night()

    assert (status, runs_final(box), box.record()["round"]) == (0, True, 2), journal
    assert box.sh("podman ps --all --format '{{.Names}}'") == "systemd-llama"
    box.sh(f"tune rollback {box.run_folder} --all")
    assert (runs_final(box), box.status("old")) == (False, 200)
