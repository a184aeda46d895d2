"""A script is read as bash runs it, or refused with the construct that is at fault."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from support.command import script_with
from tuner.errors import BadInput
from tuner.launches.reader import command_of

RECORDER = r"""#!/bin/sh
printf '%s\0' "$PWD" "${GGML_A-none}" "${LD_LIBRARY_PATH-none}" "$@" > "${0%/*}/record"
"""
SAME_AS_BASH = (Path(__file__).parents[2] / "data/launches/same-as-bash.txt").read_text("utf-8")
REFUSED = {
    "T=$(lscpu | wc -l)\nllama-server -t $T": r"\$\(lscpu\) on line 2",
    'llama-server \\\n --api-key "$(cat sesame)"': r"\$\(cat \.\.\.\) on line 3",
    "export CUDA_VISIBLE_DEVICES=`pick-gpu`; llama-server": r"\$\(pick-gpu\) on line 2",
    "G=0\nif has-gpu; then G=9; fi\nllama-server -ngl $G": "a branch on .*has-gpu on line 3",
    "A=(llama-server); probe && A+=(-x)\n${A[@]}": "a branch on .*probe on line 2",
    "if probe; then llama-server -c 1; else llama-server -c 2; fi": "a branch on .*probe",
    "probe && exec docker run x; llama-server": "a branch on .*probe",
    "C=1; f() { probe && return; C=2; }; f; llama-server $C": "a branch on .*probe",
    "C=1; while probe; do C=$((C + 1)); done; llama-server $C": "a loop on .*probe on line 2",
    "llama-server -m a &\nllama-server -m b": "several servers, on line 2 .* and on line 3",
    "for p in 1 2; do llama-server --port $p & done": "several servers, on line 2",
    "llama-server -m a &\n$(find-it) -m b.gguf": "several servers",
    "llama-server -m $WEIGHTS -c 8": r"\$WEIGHTS on line 2 .* not set",
    'M="$DIR/m.gguf"\nllama-server -m "$M"': r"\$DIR on line 2 .* not set",
    '[ -n "$3" ] || exit 1\nllama-server -m "$3"': r"\$3 on line 3 .* would exit on line 2",
    "A=($FIRST b); llama-server ${A[1]:-c}": r"\$FIRST on line 2",
    "$BIN -m x": r"\$BIN on line 2 .* not set",
    "read -p Size: C; llama-server -c $C": "input that is read on line 2",
    "llama-server --port $RANDOM": r"\$RANDOM on line 2",
    "llama-server *": "matches several files on line 2",
    "llama-server --kw {a,b}": "brackets on line 2",
    "source none.env; llama-server": "none.env, which cannot be read, on line 2",
    'eval "$(configure)"; llama-server': r"\$\(configure\) on line 2",
    "export $(xargs < none.env); llama-server": r"\$\(xargs\) on line 2",
    "conda activate x; llama-server": "conda on line 2",
    "wget -O p x; [ -f p ] && P=p; llama-server ${P:-}": "an earlier command may create",
    "echo C=9 > vars.env; . ./vars.env; llama-server ${C:-1}": "an earlier command",
    "tmux send-keys -t old 'llama-server -c 8' C-m": "through tmux on line 2",
    "f() { f; }; f; llama-server": "longer than tune follows",
    "llama-server -m 'a": "Line 2 .* cannot be read as shell",
    "llama-server -m $(find . -name '*s*' | head -1)": r"\$\(find \.\.\.\) on line 2",
    "llama-server -a $(printf 'a\\nB\\n' | sort | head -1)": r"\$\(sort\) on line 2",
    "llama-server -c $(grep -c Mem /proc/meminfo)": r"\$\(grep \.\.\.\) on line 2",
    'source "$3"; llama-server': r"\$3 on line 2 .* not set",
    "echo llama-server -c 8": "starts no llama-server",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder with a model, a file of variables, and a server that records how it is started."""
    for name in ("bin", "models"):
        (tmp_path / name).mkdir()
    (tmp_path / "models" / "m.gguf").touch()
    (tmp_path / "vars.env").write_text('# Settings\nGGML_A=sourced\nWEIGHTS="$HOME/a b.gguf"\n')
    (tmp_path / "bin" / "llama-server").symlink_to(shutil.which("true"))
    for name in set(os.environ) - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    return tmp_path


def read(text, folder):
    script = script_with(f"#!/bin/bash\n{text}\n", folder)
    return command_of([str(script), "one", "two words"], {}, folder)


def as_recorded(command):
    env = [command.env.get(name, "none") for name in ("GGML_A", "LD_LIBRARY_PATH")]
    return [str(command.folder), *env, *command.flags]


def run_by_bash(folder):
    """Run the script that was last read, and return what its server was last started with."""
    server, record = folder / "bin" / "llama-server", folder / "bin" / "record"
    record.unlink(missing_ok=True)
    server.unlink()
    script_with(RECORDER, folder / "bin", server.name)
    subprocess.run([folder / "start.sh", "one", "two words"], cwd=folder, capture_output=True)
    server.unlink()
    server.symlink_to(shutil.which("true"))
    return record.read_text().split("\0")[:-1] if record.exists() else None


@pytest.mark.parametrize("text", SAME_AS_BASH.split("\n---\n"))
def test_a_script_is_read_as_bash_runs_it(folder, text):
    command = read(text, folder)

    assert not list(folder.glob("log*"))
    assert Path(command.program).name == "llama-server"
    assert as_recorded(command) == run_by_bash(folder)


@pytest.mark.parametrize(("text", "cause"), REFUSED.items())
def test_what_only_running_would_show_is_refused_by_name(folder, text, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read(text, folder)

    assert "--baseline running" in refusal.value.remedy
    assert "sesame" not in str(refusal.value)


# A bar stands for a space.
WORDS = [
    r"a",
    r"'b|c'",
    r'"d|$A"',
    r"$A",
    r'"$B"',
    r"${A:-x}",
    r'"${B:+y|$A}"',
    r"${B%|*}",
    r"${A/a/z}",
    r"\|",
    r'""',
    r"$((N*2))",
    r'"${L[@]}"',
    r"${L[1]:-}",
    r'"$@"',
    r"$1",
    r"${#L[@]}",
    r"~",
    r"é",
    r"$(echo|$A)",
    r'"$(printf|%s|"$B")"',
    r"=",
    r"-x",
    r'${E:-"p|q"}',
    r"$E",
]
STEPS = [
    *("A=@", "B+=@", "export GGML_A=@", "L=(@ @)", "L+=(@)", "N=$((N + 1))", "shift", "set -- @ @"),
    *("[ -n @ ] && %", "[[ @ == *a* ]] || %", "if [ $N -gt 1 ]; then %; else %; fi", "(%)"),
    *("for x in @ @; do %; done", "case @ in a*) %;; *) %;; esac", "f() { local A=@; %; }; f @"),
    *("/bin/true && %", "if /bin/false; then %; fi", "{ %; } >/dev/null"),
]


def random_step(rng, depth=0):
    parts = {
        "@": lambda: "".join(rng.choices(WORDS, k=rng.randint(1, 2))).replace("|", " "),
        "%": lambda: random_step(rng, depth + 1),
    }
    template = rng.choice(STEPS if depth < 2 else STEPS[:8])
    return "".join(parts[letter]() if letter in parts else letter for letter in template)


def test_no_random_script_is_misread(folder):
    rng, compared = random.Random(0), 0
    for _ in range(120):
        steps = ["A=a B='b  b' E= N=1 L=(l 'm m')", *(random_step(rng) for _ in range(4))]
        words = [word.replace("|", " ") for word in rng.choices(WORDS, k=6)]
        text = "\n".join([*steps, " ".join(["llama-server first", *words])])
        try:
            command = read(text, folder)
        except BadInput:
            continue
        if recorded := run_by_bash(folder):  # bash itself rejects a few.
            compared += 1
            assert as_recorded(command) == recorded, text

    assert compared > 60


def test_a_guard_that_would_exit_is_passed_over_with_a_note(folder):
    command = read("die() { exit 1; }\n[ -f gone.gguf ] || die\nllama-server -m gone.gguf", folder)

    assert command.flags == ["-m", "gone.gguf"]
    assert "would exit on line 2" in command.notes[0]


def test_flags_after_a_broken_continuation_are_noted(folder):
    assert "flags on line 4" in read("llama-server -c 8 \\\n# -t 1\n-t 2", folder).notes[0]


def test_building_the_server_and_fetching_a_model_start_nothing(folder):
    text = "cmake --build . --target llama-server -j; $(pick) get m.gguf; llama-server -c 8"

    assert read(text, folder).flags == ["-c", "8"]


def test_a_restart_loop_is_one_server(folder):
    text = "N=0; while true; do llama-server -c 8; N=$((N + 1)); sleep 5; done"

    assert read(text, folder).flags == ["-c", "8"]


def test_an_unknown_variable_that_the_server_does_not_read_is_left_out(folder):
    command = read("export STARTED=$(date) GGML_A=1; llama-server", folder)

    assert command.env == {"GGML_A": "1"}
    assert "STARTED is left out" in command.notes[0]
