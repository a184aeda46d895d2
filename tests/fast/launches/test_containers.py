import json
from pathlib import Path

import pytest

from support.fake_podman import DATA
from tuner.engines.llamacpp.flags import SERVING
from tuner.errors import BadInput
from tuner.launchers.run_line import gpu_options, inner_command
from tuner.launches.containers.network import outer_address
from tuner.launches.containers.running import RunningContainer
from tuner.launches.reader import command_in, parse_command
from tuner.launches.served import ServedCommand
from tuner.launches.unit import parse_unit
from tuner.records import Container, Mount, Runtime

IMAGE = "example/llama.cpp:server"


@pytest.fixture(autouse=True)
def _images(fake_runtime):
    fake_runtime.add_image(IMAGE)
    fake_runtime.add_image("llama:full", Entrypoint=["/app/tools.sh"])
    fake_runtime.add_image("llama:script", Entrypoint=["/start.sh"])
    fake_runtime.add_image("llama:cmd", Entrypoint=None, Cmd=["./llama-server", "-c", "8"])


def read(text, folder=Path("/home/ann")):
    return parse_command(text, folder=folder, serving=SERVING)


def test_a_run_line_is_sorted_by_what_a_trial_has():
    command = read(
        "sudo docker run -dit --name=llm --restart unless-stopped -p8000:8080 --gpus all -m 2g "
        "--cpus=1.5 -v ./models:/models:ro -l auth=sesame -eOMP_NUM_THREADS=2 --init=false "
        f"--cap-add IPC_LOCK {IMAGE} -m /models/m.gguf -c 512"
    )
    container = command.container
    assert (command.program, command.flags) == (
        "/app/llama-server",
        ["-m", "/models/m.gguf", "-c", "512"],
    )
    assert (command.env, command.ram_limit_mib, container.cpus) == (
        {"OMP_NUM_THREADS": "2"},
        2048,
        2,
    )
    assert container.options == [
        *(("--gpus", "all"), ("--memory", "2g"), ("--cpus", "1.5")),
        *(("--volume", "/home/ann/models:/models:ro"), ("--cap-add", "IPC_LOCK")),
    ]
    assert container.serving_options == [
        *(("--detach", None), ("--name", "llm")),
        *(("--restart", "unless-stopped"), ("--publish", "8000:8080")),
    ]
    assert container.left_out == ["--label"]
    assert "sesame" not in container.model_dump_json()
    assert command.host_path("/models/m.gguf") == Path("/home/ann/models/m.gguf")


@pytest.mark.parametrize(
    ("rest", "program", "flags"),
    [
        ("llama:full --server -c 8", "/app/llama-server", ["-c", "8"]),
        ("llama:cmd", "/app/llama-server", ["-c", "8"]),
        ("--entrypoint llama-server llama:cmd", "llama-server", []),
        ("--entrypoint '' llama:script /app/llama serve -c 8", "/app/llama", ["-c", "8"]),
        ("""--entrypoint '["/llama-server", "-c"]' llama:cmd 8""", "/llama-server", ["-c", "8"]),
        (
            "-e N=8 llama:cmd sh -c 'cd /opt && ./llama-server -c $N'",
            "/opt/llama-server",
            ["-c", "8"],
        ),
        (
            "--entrypoint env llama:cmd -u X /app/llama-server -c 8",
            "/app/llama-server",
            ["-c", "8"],
        ),
    ],
)
def test_the_server_is_found_however_the_image_starts_it(rest, program, flags):
    command = read(f"podman run {rest}")
    assert (command.program, command.flags) == (program, flags)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("docker run llama:absent -c 8", "has no image llama:absent, and tune pulls none"),
        ("docker run llama:script", "starts start.sh, and tune cannot see"),
        ("docker run llama:cmd numactl -i all llama-server", "starts numactl"),
        (f"docker --context far run {IMAGE}", "gives docker --context"),
        (f"DOCKER_HOST=ssh://far docker run {IMAGE}", "sets DOCKER_HOST"),
        (f"docker run -m lots {IMAGE}", "--memory lots is not a size"),
        ("docker run --rm", "names no image"),
        ("docker exec box llama-server -c 8", "through docker exec, which tune cannot follow"),
    ],
)
def test_what_cannot_be_repeated_is_refused_with_its_cause(line, said):
    with pytest.raises(BadInput, match=said):
        read(line)


def test_a_script_is_read_for_the_container_that_is_a_server(tmp_path):
    (tmp_path / "vars").write_bytes(b"\xef\xbb\xbf# keys\r\nTOKEN=a=b c\r\nGIVEN\r\nABSENT\r\n")
    (script := tmp_path / "up.sh").write_text(
        '#!/bin/sh\nexport GIVEN=1 KEPT_OUT=2\ncd "$(dirname "$0")"\ndocker rm -f llm\n'
        "docker run -d example/open-webui\n"
        f'docker run --env-file vars -v "$PWD:/m" {IMAGE} -m /m/m.gguf\n'
    )
    command = read(str(script))
    assert command.env == {"TOKEN": "a=b c", "GIVEN": "1"}
    assert command.host_path("../m/m.gguf") == tmp_path / "m.gguf"


def test_a_key_is_passed_to_final_by_name_and_to_no_trial():
    secret = ("--secret", "llm,type=env,target=LLAMA_API_KEY")
    line = f"podman run --creds ann:sesame {' '.join(secret)} -e VLLM_API_KEY=sesame {IMAGE}"
    container = read(line).container
    assert (container.options, container.serving_options) == (
        [],
        [secret, ("--env", "VLLM_API_KEY")],
    )


def test_a_units_container_loses_what_only_systemd_needs():
    unit = parse_unit(
        "[Service]\nExecStart=/usr/bin/podman run --name systemd-%N --cidfile=%t/%N.cid --replace "
        f"--rm --cgroups=split --sdnotify=conmon -d --env-file /dev/null {IMAGE} -c 8\n",
        "llm.service",
    )
    container = unit.command.container
    assert container.options == []
    assert container.serving_options == [
        ("--name", "systemd-llm"),
        ("--replace", None),
        ("--rm", None),
    ]
    assert unit.env_files == ["/dev/null"]


def test_a_running_container_keeps_its_mounts_limits_ports_and_variables(fake_runtime):
    about = json.loads((DATA / "container.json").read_text())
    for name in (about["Image"], about["Config"]["Image"]):
        fake_runtime.add_image(name)
    about["HostConfig"]["DeviceRequests"] = [{"Count": 0, "DeviceIDs": ["0", "1"]}]
    about["HostConfig"]["NanoCpus"] = 1_500_000_000
    running = RunningContainer(Runtime.DOCKER, about)

    command = command_in(running.run_line(running.argv), {}, Path())

    assert (command.env, command.ram_limit_mib) == ({"LLAMA_ARG_THREADS": "1"}, 2048)
    assert command.host_path("/models/tiny.gguf") == Path("/srv/models/tiny.gguf")
    assert command.container.cpus == 2
    assert ("--gpus", '"device=0,1"') in command.container.options
    assert outer_address(command.container, "0.0.0.0", "8080") == ("127.0.0.1", "9000")


def container(*serving, **fields):
    return Container(runtime="podman", image=IMAGE, serving_options=serving, **fields)


@pytest.mark.parametrize(
    ("option", "address"),
    [
        (("--publish", "8000:8080"), ("0.0.0.0", "8000")),
        (("--publish", "127.0.0.1:8000:8080/tcp"), ("127.0.0.1", "8000")),
        (("--publish", "[::1]:8000:8080"), ("::1", "8000")),
        (("--publish", "10.0.0.2::8080"), ("10.0.0.2", None)),
        (("--publish", "8080"), ("0.0.0.0", None)),
        (("--publish", "8000:18080"), ("127.0.0.1", None)),
        (("--network", "host"), ("0.0.0.0", "8080")),
    ],
)
def test_the_address_outside_is_the_published_one(option, address):
    assert outer_address(container(option), "0.0.0.0", "8080") == address


def test_another_port_does_not_expose_what_was_published_on_loopback():
    published = container(("--publish", "127.0.0.1:8000:8080"), entrypoint=["/app/llama-server"])
    inside = ["--host", "0.0.0.0", "--port", "8080"]
    served = ServedCommand(SERVING, ["/app/llama-server"], inside, {}, [], container=published)
    assert served.exposure_notes == []
    assert served.reached_by({"--port": "9"}).argv[1:] == [
        *("run", "--network", "host", IMAGE, "--host", "127.0.0.1", "--port", "9")
    ]


def test_a_model_brings_its_shards_and_a_folder_its_links(tmp_path):
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "other-00001-of-00002.gguf", "blob"]
    for name in names:
        (tmp_path / name).touch()
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.safetensors").symlink_to("../blob")
    argv = ["/app/server", str(tmp_path / names[0]), str(snapshot), "/dev/null", "/", "/v1"]

    inner = inner_command(container(), argv)

    assert inner.argv == argv
    assert [Path(each.source).name for each in inner.mounts] == [*names[:2], "snapshot", "blob"]


def test_paths_are_mapped_by_the_deepest_mount_and_the_images_own_are_left(tmp_path):
    (lora := tmp_path / "loras" / "a.gguf").parent.mkdir()
    lora.touch()
    mounts = [
        Mount(source=str(tmp_path), target="/data"),
        Mount(source=str(lora.parent), target="/l"),
    ]
    argv = ["server", f"{lora}:0.5", f"log={tmp_path}/new.log", "/tmp"]

    inner = inner_command(container(mounts=mounts, own_paths=["/tmp"]), argv)

    assert (inner.argv, inner.mounts) == (
        ["server", "/l/a.gguf:0.5", "log=/data/new.log", "/tmp"],
        [],
    )


@pytest.mark.parametrize(
    ("runtime", "ids", "count", "words"),
    [
        ("docker", [], -1, [("--gpus", "all")]),
        ("docker", [], 1, [("--gpus", "device=0")]),
        ("docker", ["amd.com/gpu=0"], None, [("--device", "amd.com/gpu=0")]),
        ("podman", [], "all", [("--device", "nvidia.com/gpu=all")]),
        ("podman", ["GPU-a"], None, [("--device", "nvidia.com/gpu=GPU-a")]),
    ],
)
def test_a_request_for_gpus_is_spelt_for_its_runtime(runtime, ids, count, words):
    assert gpu_options(Runtime(runtime), ids, count) == words
