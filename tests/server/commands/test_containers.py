"""A real server behind a stand-in for the container runtime. The system tier has the real one."""

import json

import pytest

from support.command import final_in, run_tune, trials_in
from support.containers import IMAGE

QUICK = ["--prompt-tokens", 32, "--gen-tokens", 8, "--trials", 0, "--max-kl", 0.1]


@pytest.fixture
def image(fake_runtime, server):
    return fake_runtime.add_image(IMAGE, {"/app": str(server.parent)})


def test_a_run_line_is_tuned_exported_and_retuned_when_its_tag_moves(
    fake_runtime, image, server, tiny_model, tmp_path
):
    line = f"podman run -d -p 127.0.0.1:9:8080 -v {tiny_model.parent}:/models -e TOKEN=sesame "
    line += f"-e LLAMA_ARG_THREADS=1 {image} -m /models/tiny.gguf -c 256"
    run = tmp_path / "run"

    run_tune("--baseline", line, *QUICK, "--out", run)

    assert {trial["status"] for trial in trials_in(run)} == {"ok"}
    assert final_in(run)["params"]["t"] == 1
    assert not fake_runtime.containers()
    assert not any(b"sesame" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    argv = json.loads(run_tune("export", run, "--format", "json").stdout)["argv"]
    assert argv[1 : argv.index(image) + 3] == [
        *("run", "--detach", "--publish", "127.0.0.1:9:8080"),
        *("--volume", f"{tiny_model.parent}:/models", "--env", "TOKEN"),
        *(image, "-m", "/models/tiny.gguf"),
    ]
    assert (
        "cannot name a container" in run_tune("export", run, "--format", "preset", expect=2).stderr
    )
    assert "--drop-in FILE" in run_tune("export", run, "--format", "compose", expect=2).stderr
    assert json.loads(run_tune("retune", run, "--json").stdout)["changes"] == []

    fake_runtime.add_image(IMAGE, {"/app": str(server.parent)}, digest="f" * 64)

    assert json.loads(run_tune("retune", run, "--json").stdout)["changes"] == [f"podman:{image}"]
    assert trials_in(run)[-1]["build"] == "f" * 16


def test_a_download_is_found_in_the_cache_that_the_container_mounts(image, tiny_model, tmp_path):
    snapshot = tmp_path / "hub/models--ann--tiny/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    (snapshot / "tiny-Q8_0.gguf").symlink_to(tiny_model)
    line = f"docker run -v {tmp_path}:/root/.cache/huggingface {image} -hf ann/tiny:Q8_0 -c 256"

    plan = json.loads(run_tune("--baseline", line, "--dry-run", "--json").stdout)
    unmounted = run_tune("--baseline", f"docker run {image} -hf ann/tiny", "--dry-run", expect=2)

    assert [each["model"] for each in plan["baselines"].values()] == [f"{snapshot}/tiny-Q8_0.gguf"]
    assert "/root/.cache/huggingface/hub (not mounted)" in unmounted.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            ["--baseline", f"docker run {IMAGE} -m /etc/passwd"],
            "is in no folder that its container",
        ),
        (["--server", "podman:absent"], "podman pull absent"),
        (["--server", "docker:"], "names no image"),
        (["--server", f"podman:{IMAGE}", "--ray", "local"], "cannot be spread with --ray"),
        (
            ["--server", f"podman:{IMAGE}", "--baseline", "nice llama-server"],
            "not reach a container",
        ),
    ],
)
@pytest.mark.usefixtures("image")
def test_what_cannot_run_in_a_container_is_refused(tiny_model, words, said):
    assert said in run_tune("--model", tiny_model, *words, "--dry-run", expect=2).stderr


def test_a_server_on_this_machine_takes_over_the_published_address(image, server, tiny_model):
    line = f"docker run -p 127.0.0.1:9:8080 -v {tiny_model.parent}:/m {image} -m /m/tiny.gguf"
    done = run_tune("--baseline", line, "--server", server, "--dry-run", "--json")
    (reading,) = json.loads(done.stdout)["baselines"].values()
    assert (reading["model"], reading["container"]) == (str(tiny_model), None)
    assert reading["serving_flags"] == ["--host", "127.0.0.1", "--port", "9"]
