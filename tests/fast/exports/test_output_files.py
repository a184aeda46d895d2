"""--output keeps what the file held: merged where the format lists models, or else backed up."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from simulation.job import HELP
from support.saved_runs import OLD_RUN, export
from tuner.cli.main import main
from tuner.engines import default_engine
from tuner.engines.base import Build
from tuner.engines.llamacpp.build import parse_help
from tuner.engines.llamacpp.flags import SERVING
from tuner.errors import BadInput
from tuner.exports.llama_swap import merged_llama_swap
from tuner.exports.preset import merged_preset
from tuner.launchers.process import ProcessLauncher
from tuner.launches.config import Unmergeable
from tuner.launches.served import ServedCommand
from tuner.records import Final, Server
from tuner.store.output import PRIVATE, write_output

OPTIONS = parse_help(
    f"{HELP}\n--models-preset PATH\n--temp N\n--mmproj FILE\n-hf, --hf-repo REPO\n"
    "-c, --ctx-size N  size\n    (env: LLAMA_ARG_CTX_SIZE)\n"
)
FINAL = Final.model_construct(model="chat", avg_tps=50.0)
COMMAND = ["/bin/llama-server", "-m", "/m.gguf", "-c", "4096", "-ub", "256"]
LAUNCH = ServedCommand(SERVING, COMMAND, [], {"OMP_NUM_THREADS": "4"}, [])
CMD = "/bin/llama-server -m /m.gguf -c 4096 -ub 256 --host 127.0.0.1 --port ${PORT}"
SWAP = """\
# My models.
healthCheckTimeout: 300  # seconds
macros:
    "server": >
        /opt/llama-server --port ${PORT}
        --jinja

models:
    # The everyday one.
    "chat":
        cmd: |
            ${server}
            -m /m.gguf --ctx-size 8192 -ctk q8_0  # --swa-full
            --temp 0.7 --api-key sesame
        # Ten minutes.
        ttl: 600
        aliases: [default]
        env:
            - "HF_TOKEN=hunter2"
            - "GGML_CUDA_P2P=1"
            - "OMP_NUM_THREADS=2"

    small:  # For drafts.
        cmd: ${server} -m /small.gguf
        unlisted: yes
"""
PRESETS = """\
version = 1
[*]
n-gpu-layers = 99
c = 512

; The everyday one.
[chat]  ; since May
hf-repo = some/model
LLAMA_ARG_CTX_SIZE = 65536 ; plenty
ctk = q8_0
temp = 0.7
load-on-startup = true

# For drafts.
[small]
model = /small.gguf
"""


def into_swap(text, launch=LAUNCH, final=FINAL):
    return merged_llama_swap(text, final, launch, default_engine(), lambda: OPTIONS)


def into_presets(text, final=FINAL):
    build = Build(
        Server(command=COMMAND[:1], version="", fingerprint=""), OPTIONS, ProcessLauncher()
    )
    return merged_preset(text, final, LAUNCH, default_engine(), build)


def test_a_new_llama_swap_entry_leaves_every_other_line_as_it_was():
    final = Final.model_construct(model="new", avg_tps=1.0)
    text = into_swap(
        SWAP, ServedCommand(SERVING, COMMAND, [], {}, [], ["PGPASSWORD"]), final
    ).content

    assert text.startswith(SWAP)
    assert yaml.safe_load(text)["models"]["new"]["cmd"] == CMD
    assert "# The baseline also set PGPASSWORD." in text


def test_a_llama_swap_namesake_keeps_its_own_keys_and_is_told_what_it_loses():
    made = into_swap(SWAP)

    assert yaml.safe_load(made.content)["models"]["chat"] == {
        "cmd": CMD,
        "proxy": "http://127.0.0.1:${PORT}",
        "ttl": 600,
        "aliases": ["default"],
        "env": ["HF_TOKEN=hunter2", "OMP_NUM_THREADS=4"],
    }
    assert made.content.startswith(SWAP.partition("        cmd: |")[0])
    assert made.content.endswith(SWAP[SWAP.index("    small:") :])
    assert "# Ten minutes." in made.content
    assert "old cmd had --jinja, --temp, --api-key, which" in made.notes[0]
    assert "add that to the new cmd yourself" in made.notes[0]
    assert "env had GGML_CUDA_P2P." in made.notes[1]
    assert into_swap(made.content).content == made.content


@pytest.mark.parametrize(
    "entry", ["", "  chat:\n    cmd: |\n      x\n", "  chat:\n    env:\n      - GGML_CUDA_P2P=1\n"]
)
def test_the_lines_around_a_llama_swap_entry_keep_their_spelling_and_place(entry):
    before = "logLevel:   ~\nmodels:\n  a:\n    cmd: x\n      -m y\n    unlisted: True\n"
    after = "\n  # The next.\n# Groups.\ngroups: { }\n"
    merged = into_swap(before + entry + after).content

    assert merged.startswith(f"{before}  chat:\n")
    assert merged.endswith(after)
    assert yaml.safe_load(merged)["models"]["chat"]["cmd"] == CMD


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("models: {chat: {cmd: docker run x, cmdStop: docker stop x}}", "keeps its cmdStop"),
        ("models: {big: {cmd: x, aliases: [chat]}}", "also an alias of big"),
        ("models: {chat: {cmd: env PGPASSWORD=x llama-server}}", "old cmd had PGPASSWORD,"),
    ],
)
def test_what_may_no_longer_suit_a_llama_swap_entry_is_named(text, note):
    assert note in into_swap(text).notes[0]


@pytest.mark.parametrize("text", ["# Nothing yet.\n", "models:\n", "logLevel: info\n"])
def test_a_llama_swap_config_without_models_gains_one(text):
    merged = into_swap(text).content

    assert merged.startswith(text)
    assert yaml.safe_load(merged)["models"]["chat"]["cmd"] == CMD


def test_a_shared_list_of_variables_stays_as_it_was_for_the_other_entries():
    text = "models:\n  a: {cmd: x, env: &env [OMP_NUM_THREADS=1]}\n  chat: {cmd: y, env: *env}\n"
    models = yaml.safe_load(into_swap(text).content)["models"]

    assert [each["env"] for each in models.values()] == [
        ["OMP_NUM_THREADS=1"],
        ["OMP_NUM_THREADS=4"],
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("models:\n  a: [\n  b: {\n", "not valid YAML"),
        ("models:\n  a: {}\n  a: {}\n", "line 3"),
        ("models: {}\n---\nmodels: {}\n", "not valid YAML"),
        ("#!/bin/sh\nexec llama-server\n", "not a llama-swap config"),
        ("models: [a, b]\n", "not a llama-swap config"),
        ("models:\n  chat: &base {cmd: x}\n  other: {<<: *base, ttl: 1}\n", "anchor"),
        ("models:\n  other: &base {cmd: x}\n  chat: *base\n", "anchor"),
    ],
)
def test_a_config_that_cannot_take_the_entry_is_refused(text, reason):
    with pytest.raises(Unmergeable, match=reason):
        into_swap(text)


def test_a_preset_namesake_gets_finals_keys_and_keeps_its_own():
    made = into_presets(PRESETS)
    before, _, after = made.content.partition("[chat]")

    assert before.startswith(PRESETS.partition("[chat]")[0])
    assert after == (
        "  ; since May\n; hf-repo = some/model\nctx-size = 4096 ; plenty\n; ctk = q8_0\n"
        "temp = 0.7\nload-on-startup = true\nmodel = /m.gguf\nubatch-size = 256\n\n"
        "# For drafts.\n[small]\nmodel = /small.gguf\n"
    )
    assert made.notes[1].startswith("[chat] keeps its temp.")
    assert made.notes[2].startswith("[*] also gives it n-gpu-layers.")


def test_merging_a_preset_again_renews_its_comment():
    faster = Final.model_construct(model="chat", avg_tps=60.0)
    once = into_presets(PRESETS).content

    assert into_presets(once, faster).content == once.replace("50.0 tok/s", "60.0 tok/s")


@pytest.mark.parametrize("text", ["[a]\nmodel: x\n", "[a]\n  model = x\n", "[a]\n[b\n"])
def test_presets_that_the_router_would_reject_are_refused(text):
    with pytest.raises(Unmergeable, match="line 2"):
        into_presets(text)


def test_the_command_merges_a_config_or_leaves_it_untouched(tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text(SWAP)
    assert export("llama-swap", config) == 0
    assert config.read_text().startswith(SWAP)
    assert len(yaml.safe_load(config.read_text())["models"]) == 3

    config.write_text("apiKeys: [sesame\n")
    assert export("llama-swap", config) == 2
    assert config.read_text() == "apiKeys: [sesame\n"
    said = capsys.readouterr().err
    assert "left as it is, because line 2" in said
    assert "sesame" not in said


@pytest.mark.parametrize("kind", ["systemd", "shell", "json", "csv", "optuna", "report"])
def test_a_users_file_is_backed_up_beside_any_earlier_backup(kind, tmp_path, capsys):
    (path := tmp_path / "mine").write_text("precious")
    path.chmod(0o640)
    (earlier := tmp_path / "mine.bak").write_text("earlier")
    command = ["report"] if kind == "report" else ["export", "--format", kind]
    assert main([*command, str(OLD_RUN), "--output", str(path), "--json"]) == 0

    said, backup = capsys.readouterr(), tmp_path / "mine.bak.2"
    assert (earlier.read_text(), backup.read_text()) == ("earlier", "precious")
    assert len(path.read_bytes()) > 100
    assert {each.stat().st_mode & 0o777 for each in (path, backup)} == {0o640}
    assert f"kept as {backup}" in said.err
    assert json.loads(said.out)["backup"] == str(backup)


@pytest.mark.parametrize("name", ["trials.jsonl", "run.json", "final.json", "space.yaml"])
def test_an_export_never_replaces_a_runs_own_record(name, tmp_path):
    run = shutil.copytree(OLD_RUN, tmp_path / "run")

    assert main(["export", str(run), "--format", "csv", "--output", str(run / name)]) == 2
    assert (run / name).read_bytes() == (OLD_RUN / name).read_bytes()


def test_tunes_own_file_is_backed_up_only_once_it_has_been_edited(tmp_path):
    write_output(path := tmp_path / "serve.sh", b"one")
    if not os.listxattr(path):
        pytest.skip("this file system has no extended attributes")

    assert write_output(path, b"two") is None
    path.write_text("two, edited")
    assert write_output(path, b"three").read_text() == "two, edited"


def test_a_merged_file_stays_the_users(tmp_path):
    write_output(path := tmp_path / "config.yaml", b"theirs and ours", merged=True)

    assert write_output(path, b"ours").read_text() == "theirs and ours"


def test_a_link_stays_a_link_and_a_private_file_becomes_private(tmp_path):
    (target := tmp_path / "target").write_text("old")
    (link := tmp_path / "link").symlink_to(target)
    backup = write_output(link, b"key", PRIVATE)

    assert (link.readlink(), target.read_text(), backup.read_text()) == (target, "key", "old")
    assert target.stat().st_mode & 0o777 == PRIVATE


def test_a_write_that_fails_leaves_the_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "mine").write_text("precious")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BadInput, match="No space"):
        write_output(path, b"new")

    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"mine": "precious"}


def test_a_named_pipe_is_written_to_and_not_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        assert export("llama-swap", pipe) == 0

    assert "models:" in received.result()
    assert pipe.is_fifo()
