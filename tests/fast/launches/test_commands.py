"""A command is read as people paste it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tuner import system
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.programs import container_format
from tuner.launches.reader import command_of, parse_command

FLAGS = ["-m", "a b", "-t", "4"]


@pytest.mark.parametrize(
    "text",
    [
        "./llama-server \\\r\n  -m 'a b' \\ \n  -t 4 > log 2>&1 &",
        "llama-server -m \u201ca b\u201d\xa0-t $THREADS | tee log",
        """bash -lc 'exec llama-server -m "a b" -t 4'""",
        "\ufeff$ llama-server -m 'a b' -t 4\nmain: loading (it's slow)",
        "# llama-server -m 'a b' \\\n  -t 4",
        "# Start it\n# llama-server -m old\nllama-server -m 'a b' -t 4",
        "(venv) me@box:~/llama.cpp$ llama-server -m 'a b' \\\n> -t 4",
        "[root@box ~]# llama-server -m 'a b' -t 4",
        "me@mac llama % llama-server -m 'a b' -t 4",
        "Here's mine:\n```bash\nllama-server -m 'a b' -t 4\n```\nIt's fast.",
        "`llama-server -m 'a b' -t 4`",
        "llama-server\n  -m 'a b'  # the model\n\n  # -t 2\n  -t 4",
        "llama-server \\\n  -m 'a b' \\  # the model\n  # -t 2 \\\n  -t 4",
        'llama-server ^\n  -m "a b" ^\n  -t 4',
        'PS C:\\Users\\me> llama-server `\n  -m "a b" `\n  -t $env:THREADS',
        "pkill -f 'llama-server -m'; sleep 1; llama-server -m 'a b' -t ${NONE:-4}",
        "llama-server \\ -m 'a b' \\   -t 4",
        "llama-server \u2013m 'a b' \u2014t 4",
        "llama-server -m 'a b' `# the model` \\\n  -t 4",
        "llama-server -m 'a b' -t 4\nggml_cuda_init: found 1 device\n  Device 0: GPU (8.6)",
        "\u279c  bin git:(main) \u2717 llama-server -m 'a b' -t 4",
        "me@box ~/bin (main)> llama-server -m 'a b' -t 4",
        "!./llama-server -m 'a b' -t 4",
        '.\\llama-server -m "a b" -t 4',
        "tmux new -d -s llm \"llama-server -m 'a b' -t 4\"",
        "tmux new-session -d -s llm\ntmux send-keys -t llm \"llama-server -m 'a b' -t 4\" C-m",
        "screen -dmS llm llama-server -m 'a b' -t 4",
    ],
)
def test_a_command_is_read_as_people_paste_it(monkeypatch, text):
    monkeypatch.setenv("THREADS", "4")

    assert parse_command(text) == Command("llama-server", FLAGS)


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("", Command(None, [])),
        ("-m 'a b' -t 4", Command(None, FLAGS)),
        ("A=1 -m 'a b'\n-t 4", Command(None, FLAGS, {"A": "1"})),
        ("/opt/my-build -m 'a b' -t 4 | tee log", Command("/opt/my-build", FLAGS)),
        ("llama-swap --config c.yaml", Command("llama-swap", ["--config", "c.yaml"])),
        ("llama-server -p 'a\n-b'", Command("llama-server", ["-p", "a\n-b"])),
        ("llama-server -t $(nproc)", Command("llama-server", ["-t", str(system.usable_threads())])),
        ("# cd /opt/x\n# ./server -t 4", Command("/opt/x/server", ["-t", "4"], {}, Path("/opt/x"))),
        (
            "$ A=1 sudo -u llm env B='x y' nohup /bin/llama serve -m a\\ b -t 4",
            Command("/bin/llama", FLAGS, {"A": "1", "B": "x y"}),
        ),
        (
            'set GGML_A=1\nset DIR=D:\\my models\n.\\llama-server.exe -m "%DIR%\\a.gguf" ^\n -t 4',
            Command(
                "llama-server.exe",
                ["-m", "D:\\my models\\a.gguf", "-t", "4"],
                {"GGML_A": "1", "DIR": "D:\\my models"},
            ),
        ),
    ],
)
def test_the_program_variables_and_folder_are_kept(text, command):
    assert parse_command(text) == command


@pytest.mark.parametrize("value", [">>> ", ";", "|", "&", "<", "2>", "&&", "a > b", "# x"])
@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_quoted_operator_is_a_value_and_does_not_end_the_command(value, quote):
    command = parse_command(f"llama-server -r {quote}{value}{quote} -t 4 > log 2>&1 &")

    assert command.flags == ["-r", value, "-t", "4"]


@pytest.mark.parametrize(
    "prefix",
    [
        "taskset -c 0",
        "taskset 0x1 nice -n 5",
        "nice -5 ionice -c2 -n 7",
        "chrt --batch 0",
        "prlimit --nofile=512",
        "numactl -N 0 --membind 0 --interleave=all -l --",
    ],
)
def test_what_sets_affinity_or_priority_becomes_the_prefix(tmp_path, monkeypatch, prefix):
    programs = {"taskset", "nice", "ionice", "chrt", "prlimit", "numactl"}
    for name in programs:
        (tmp_path / name).symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path))
    command = command_of(["sudo", *prefix.split(), "env", "A=1", "server", *FLAGS], {}, Path())

    expected = [str(tmp_path / word) if word in programs else word for word in prefix.split()]
    assert command == Command("server", FLAGS, {"A": "1"}, prefix=expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-m 'a", "quotes"),
        ("sudo docker start x", "through docker start, which tune cannot follow"),
        ("apptainer exec x.sif llama-server -c 8", "through apptainer exec, which"),
        ("uv run vllm serve x", "runs vllm, but not as a plain vllm serve"),
        ("vllm bench serve", "runs vllm, but"),
        ("python koboldcpp.py x.gguf", "runs koboldcpp.py, which"),
        ("ollama serve", "runs ollama, which"),
        ("./llama-cli -m x.gguf", "runs llama-cli, which"),
        ("screen -S x -X stuff 'llama-server -c 8'", "through screen"),
        ("numactl -N 0 llama-server", "needs numactl, which is not installed"),
        ("nix run nixpkgs#llama-cpp -- -c 8", "through nix"),
        ("./gone.sh", "Cannot read .*gone.sh"),
    ],
)
def test_a_command_that_cannot_be_followed_is_refused(monkeypatch, tmp_path, text, message):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(BadInput, match=message):
        parse_command(text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.kube", "[Kube]\nYaml=x\n", "a Quadlet of the kind .kube"),
        ("Dockerfile", "FROM x\nCMD llama-server\n", "a Dockerfile"),
        ("a.yml", "models:\n  a:\n    cmd: docker run x\n", None),
    ],
)
def test_a_containers_file_is_named(name, text, expected):
    assert container_format(Path(name), text) == expected


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("-m <your model> -c 8", ["-m", "<your model>", "-c", "8"]),
        ("-m /srv/<name>.gguf </dev/null >log", ["-m", "/srv/<name>.gguf"]),
        ("-ot ffn_(up|down)=CPU \u2014jinja", ["-ot", "ffn_(up|down)=CPU", "--jinja"]),
        ("-a 'x \u2013y \\ -z <w>'", ["-a", "x \u2013y \\ -z <w>"]),
        ("-m ..\\models\\m.gguf", ["-m", "../models/m.gguf"]),
    ],
)
def test_what_a_shell_would_garble_is_read_as_it_was_meant(text, flags):
    assert parse_command(f"llama-server {text}").flags == flags


def test_the_grammar_is_not_loaded_for_a_command_without_a_shell():
    code = (
        "import sys, tuner.cli.main; from tuner.launches.unit import parse_unit;"
        "parse_unit('[Service]\\nExecStart=/usr/bin/env A=1 /llama-server', 'a.service');"
        "sys.exit('tree_sitter' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
