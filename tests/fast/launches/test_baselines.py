"""--baseline: flags, a pasted command or a systemd unit."""

import pytest

from simulation.job import BUILD
from support.jobs import request_with
from support.models import write_tiny_model
from tuner.engines.llamacpp.edits import flag_change
from tuner.engines.llamacpp.flags import SERVING, read_baseline
from tuner.engines.llamacpp.model import read_model
from tuner.errors import BadInput
from tuner.launches.reader import parse_command
from tuner.launches.unit import read_unit
from tuner.preparation import baselines


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("llama-server -c 8192", (8192, 4, True, [])),
        ("-c 8192", (8192, None, False, [])),
        ("llama-server -c 8192 -np 2 --fit on", (8192, 2, False, [])),
        (
            "LLAMA_ARG_CTX_SIZE=99 LLAMA_ARG_NO_JINJA=0 llama-server -np 1",
            (99, 1, False, ["--no-jinja"]),
        ),
    ],
)
def test_context_and_slots_are_what_the_server_would_make_of_them(text, expected):
    baseline = read_baseline(parse_command(text), BUILD.options)

    assert (baseline.total_ctx, baseline.slots, baseline.shared_ctx, baseline.flags) == expected


def test_a_bare_word_is_refused(notices):
    with pytest.raises(BadInput, match=r"ends in \.service"):
        baselines.read_baseline(request_with(baseline="my-llm"), notices)


@pytest.mark.parametrize("substitution", ["whoami", "id -un"])
def test_the_users_name_is_known_without_running_anything(substitution, monkeypatch):
    monkeypatch.setenv("USER", "ann")

    assert parse_command(f"llama-server -m /home/$({substitution})/m").flags[1] == "/home/ann/m"


def test_a_tilde_in_a_unit_is_named(tmp_path):
    (unit := tmp_path / "a.service").write_text("[Service]\nExecStart=~/llama-server -m m.gguf\n")

    with pytest.raises(BadInput, match="systemd does not expand ~"):
        read_unit(str(unit))


def test_a_prompt_inside_a_markdown_quote_is_a_prompt():
    assert parse_command("> $ llama-server -m m.gguf").flags == ["-m", "m.gguf"]


def test_a_binary_that_is_given_to_a_shell_is_named():
    with pytest.raises(BadInput, match="a program and not a script"):
        parse_command("sh /bin/true -m m.gguf")


def test_a_number_is_what_the_server_would_make_of_it():
    assert read_baseline(parse_command("-ngl 99,99"), BUILD.options).flags == ["-ngl", "99"]
    with pytest.raises(BadInput, match="-ub is '2k', which llama-server would misread"):
        read_baseline(parse_command("-ub 2k"), BUILD.options)


def test_every_value_that_only_a_fork_knows_is_named_by_its_flag():
    command = parse_command("llama-server -sm graph -ctk turbo3 -t 4")

    baseline = read_baseline(command, BUILD.options)

    assert (baseline.unknown, baseline.flags) == (["-sm graph", "-ctk turbo3"], ["-t", "4"])


def test_only_picks_one_of_several_servers():
    text = "llama-server -m chat.gguf &\nllama-server -m embed.gguf"

    with pytest.raises(BadInput, match="several servers") as refusal:
        parse_command(text, serving=SERVING)

    assert "--only 2  embed" in refusal.value.remedy
    assert parse_command(text, serving=SERVING, only=["2"]).flags == ["-m", "embed.gguf"]


def test_an_address_or_a_log_need_not_be_known():
    text = "llama-server --host $(my-address) -c 8 --log-file $(date +%F).log"

    command = parse_command(text, serving=SERVING)

    assert (command.flags, len(command.notes)) == (["-c", "8"], 2)


def test_a_conda_environment_gives_its_server_and_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    prefix = tmp_path / "miniforge3/envs/for-llama"
    for name in ("bin", "conda-meta", "etc/conda/activate.d"):
        (prefix / name).mkdir(parents=True)
    (prefix / "bin/llama-server").symlink_to("/bin/true")
    (prefix / "etc/conda/activate.d/a.sh").write_text("export GGML_A=1\n")

    command = parse_command(
        "source ~/miniforge3/etc/profile.d/conda.sh\nconda activate for-llama\nllama-server -c 8"
    )

    assert (command.program, command.env["GGML_A"]) == (str(prefix / "bin/llama-server"), "1")


def test_an_implied_embedding_flag_is_written_back(tmp_path):
    write_tiny_model(path := tmp_path / "m.gguf")

    change, others = flag_change([], ["--embedding"], [], read_model(path), BUILD.options)

    assert ([flag.name for flag in change.set], others) == (["--embedding"], [])
