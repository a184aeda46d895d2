"""A script is run only if reading it shows a wrapper, or if --server names it."""

import json
import re

import pytest

from support.command import script_with
from tuner.cli.main import main
from tuner.errors import BadInput
from tuner.launches.reader import parse_command, variables_set_by
from tuner.launches.script import check_passes_arguments

RESTART = """#!/bin/sh
touch {folder}/ran
[ -f {folder}/server.pid ] && kill "$(cat {folder}/server.pid)"
nohup /opt/llama/llama-server -m /models/m.gguf -c 2048 >/dev/null 2>&1 &
"""


@pytest.mark.parametrize(
    "text",
    [
        '#!/bin/sh\nexec /opt/llama-server "$@"\n',
        '#!/bin/sh\nulimit -v 9\n"/my build/llama-server" "$@"\nexit $?\n',
        '#!/usr/bin/env bash\nset -eu  # don\'t kill\nexec numactl -N 0 llama-server \\\n  "${@}"',
        '#!/bin/bash -e\nA=1 exec -a "$0" "/nix/bin/.llama-server-wrapped" "$@" 2>&1\n',
        '#!/bin/sh\nBIN="${BIN:-/opt/llama-server}"\n[ -x "$BIN" ] || exit\nexec "$BIN" "$@"\n',
        '#!/bin/sh\nwhich numactl > /dev/null || echo none >&2\nexec llama-server "$@"\n',
        '#!/bin/sh\ncd "$(dirname "$0")" && exec ./llama serve "$@"\n',
    ],
)
def test_a_wrapper_may_run_until_it_stops_passing_its_arguments_on(tmp_path, text):
    check_passes_arguments(script_with(text, tmp_path))

    with pytest.raises(BadInput, match="does not pass its arguments"):
        check_passes_arguments(script_with(text.replace("@", "1"), tmp_path))


def test_a_version_managers_shim_may_run(tmp_path):
    text = '#!/usr/bin/env bash\nprogram="${0##*/}"\nexec "/opt/pyenv" exec "$program" "$@"\n'
    check_passes_arguments(script_with(text, tmp_path, "llama-server"))

    with pytest.raises(BadInput, match="does not start a llama-server"):
        check_passes_arguments(script_with(text, tmp_path, "start.sh"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#!/bin/sh\nexec /opt/llama-server -m m.gguf -c 4096\n", "does not pass"),
        ("llama-server -m m.gguf\n", "does not pass"),
        ('#!/bin/sh\nllama-server -m m.gguf # "$@"\n', "does not pass"),
        ('#!/bin/sh\necho llama-server "$@"; llama-server -m m.gguf\n', "does not pass"),
        ('#!/bin/sh\nllama-server -m embed.gguf &\nllama-server "$@"\n', "does not pass"),
        ('#!/bin/sh\nexec ./restart.sh "$@"\n', "does not start a llama-server"),
        ('#!/bin/sh\npkill llama-server\nexec llama-server "$@"\n', "runs pkill"),
        ('#!/bin/sh\nup() {\n llama-server "$@"\n}\nup -m m.gguf\n', "may change its arguments"),
        ('#!/bin/sh\nset -- -m m.gguf\nllama-server "$@"\n', "may change its arguments"),
        ('#!/bin/sh\nnohup llama-server "$@" >/dev/null 2>&1 &\n', "in the background"),
        ('#!/bin/sh\nexec llama-server "$@" &> server.log\n', "writes to a file"),
        ('#!/bin/sh\necho $$ >>pid\nexec llama-server "$@"\n', "writes to a file"),
        ('#!/bin/sh\nllama-server "$@" 2>&1 | tee server.log\n', "writes to a file"),
        ('#!/bin/sh\nllama-server "$@" "\n', "quoting"),
        ("#!/usr/bin/env python3\nimport os\n", "not a shell script"),
    ],
)
def test_any_other_script_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        check_passes_arguments(script_with(text, tmp_path))


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize("in_a_unit", [False, True])
@pytest.mark.parametrize(
    "command", ["{}", "{} -m x.gguf", "/bin/sh {}", "bash -e {} x", "sh -c {}", "nohup {}"]
)
def test_a_baselines_script_is_never_run(tmp_path, capsys, command, in_a_unit, dry_run):
    baseline = command.format(script_with(RESTART.format(folder=tmp_path), tmp_path))
    if in_a_unit:
        (unit := tmp_path / "llm.service").write_text(f"[Service]\nExecStart={baseline}\n")
        baseline = str(unit)
    status = main(["--baseline", baseline, "--out", str(tmp_path / "run"), "--json", *dry_run])

    error = json.loads(capsys.readouterr().out)["error"]
    assert (status, (tmp_path / "ran").exists()) == (2, False)
    assert re.search("/opt/llama/llama-server|/models/m.gguf", error["cause"])


def test_a_script_on_the_path_is_run_only_if_it_is_named(tmp_path, tiny_model, monkeypatch):
    script = script_with(f"#!/bin/sh\n: > {tmp_path}/ran\n", tmp_path, "llama-server")
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = ["--model", str(tiny_model), "--dry-run"]

    assert (main(arguments), (tmp_path / "ran").exists()) == (2, False)
    main([*arguments, "--server", str(script)])
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("given", ["{}", "'{}' 8", "bash -e '{}'", "cd '{0.parent}'; sh {0.name}"])
def test_a_script_is_read_however_it_is_saved_and_named(tmp_path, given, encoding):
    (script := tmp_path / "my llm" / "serve").parent.mkdir()
    text = "#!/bin/sh\nexport A=1\nB=2\nexec /llama-server \\\n  -c ${1:-8}\n"
    script.write_text(text, encoding, newline="\r\n")
    command = parse_command(given.format(script))

    assert (command.program, command.flags) == ("/llama-server", ["-c", "8"])
    assert (command.scripts, variables_set_by([str(script)])) == ([script], {"A": "1"})


def test_only_a_wrapper_without_flags_of_its_own_stays_the_program(tmp_path):
    plain = script_with('#!/bin/sh\nexec /llama-server "$@" 2>&1\n', tmp_path, "plain")
    adding = script_with('#!/bin/sh\nexec /llama-server -t 2 "$@"\n', tmp_path, "adding")
    outer = script_with(f"#!/bin/sh\n./fetch.sh\n{adding} -c 8\n", tmp_path)

    assert parse_command(f"{plain} -c 8").program == str(plain)
    command = parse_command(str(outer))
    assert (command.program, command.flags) == ("/llama-server", ["-t", "2", "-c", "8"])
    assert command.scripts == [outer, adding]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("llm.txt", "[Service]\nDescription=A server\n", "is a systemd unit"),
        ("Containerfile", "FROM x\nCMD llama-server\n", "a Dockerfile, which tune cannot follow"),
        ("start.bat", "llama-server.exe -c 8\n", "is a Windows script"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, name, text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_command(str(script_with(text, tmp_path, name)))


def test_a_script_that_cannot_be_read_gives_no_variables(tmp_path):
    assert variables_set_by([str(script_with("#!/bin/sh\nexport A='1\n", tmp_path))]) == {}
    assert variables_set_by(["/no/such/script"]) == {}
