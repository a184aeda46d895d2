"""Reading llama-swap's config as llama-swap does."""

from pathlib import Path

import pytest

from tuner import system
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.llama_swap import config_of, is_llama_swap, read_llama_swap

CASES = Path(__file__).parents[2] / "data" / "launches"
ABCD = "models: {a: {}, b: {}, c: {}, d: {}}\n"


def read(text, **more):
    return read_llama_swap(Path("/etc/swap/config.yaml"), text=text, **more)


def entry_of(cmd, head="", **more):
    lines = "".join(f"      {line}\n" for line in cmd.split("\n"))
    return read(f"{head}\nmodels:\n  m:\n    cmd: |\n{lines}", **more).entries[0]


def test_each_model_has_its_own_flags_and_variables():
    config = read_llama_swap(CASES / "swap.yaml")
    chat, small = (entry.command for entry in config.entries)

    assert [entry.name for entry in config.entries] == ["chat", "small"]
    assert (chat.program, chat.env, config.together) == ("/opt/llama/llama-server", {}, [])
    assert " ".join(chat.flags) == "--jinja -m /models/m.gguf -c 8192 -np 2"
    assert " ".join(small.flags) == "--jinja -m /models/draft.gguf -c 2048 -ctk q8_0"
    assert small.env == {"OMP_NUM_THREADS": "2"}
    assert "comment after a flag" in chat.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = (CASES / "swap.yaml").read_text()
    (path := tmp_path / "swap.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    assert read_llama_swap(path).entries == read_llama_swap(path, text=text).entries


@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ("-m ~/a $HOME *.gguf ; b", ["-m", "~/a", "$HOME", "*.gguf", ";", "b"]),
        ("-m a \\  \n  -c 1\\\n-t 2", ["-m", "a", "-c", "1", "-t", "2"]),
        ("\n# -c ${unknown} isn't used\n  # either\n-t 2", ["-t", "2"]),
        (r"""-a "x \"y\" \.z" -b 'p\q'r\ s ''""", ["-a", r'x "y" \.z', "-b", r"p\qr s", ""]),
        ("-a 'x\n  y \\\n# z\n'", ["-a", "x\ny  \n"]),
        (r"-ot blk\.1=CPU", ["-ot", "blk.1=CPU"]),
        ("-r ### -a 'x # y' -b c#d", ["-r", "###", "-a", "x # y", "-b", "c#d"]),
        ("--port ${PORT} -a ${MODEL_ID}", ["-a", "m"]),
        ("--port 9000 -a 'open", ["--port", "9000", "-a", "open\n"]),
    ],
)
def test_a_cmd_is_not_split_by_a_shell(written, flags):
    assert entry_of(f"llama-server {written}").command.flags == flags


def test_on_windows_a_backslash_is_part_of_a_path(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)
    entry = entry_of(r'''llama-server.exe -m C:\m\a.gguf -a "it's \"b\" ""c""" -b "d\\" \\e''')

    assert entry.command.flags == [
        *("-m", r"C:\m\a.gguf", "-a", 'it\'s "b" "c"', "-b", "d\\", r"\\e")
    ]


def test_macros_nest_and_a_models_own_override_the_shared():
    text = """
macros:
  ctx: 4096
  temp: 1.0
  base: |
    ${env.BIN}/llama-server
    # Shared by all.
    -c ${ctx} --temp ${temp} -m ${MODEL_ID}.gguf
apiKeys: [${env.UNSET_KEY}]
x-defaults: &defaults
  cmd: ${base}
  env: &env ["A=${ctx}", "B=x=y"]
models:
  1.10: {<<: *defaults, macros: {ctx: 512}}
  on: *defaults
  own: {<<: [{cmd: llama-server -t 1}, *defaults], env: ~}
"""
    first, second, third = read(text, env={"BIN": "bin", "A": "0"}, folder=Path("/srv")).entries

    assert first.command == Command(
        "/srv/bin/llama-server",
        ["-c", "512", "--temp", "1", "-m", "1.10.gguf"],
        {"BIN": "bin", "A": "512", "B": "x=y"},
        Path("/srv"),
    )
    assert second.command.flags == ["-c", "4096", "--temp", "1", "-m", "on.gguf"]
    assert (third.command.flags, third.command.env["A"]) == (["-t", "1"], "0")


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ("cmd: docker exec -e KEY=sesame box", "docker exec"),
        ("cmd: vllm serve x --api-key sesame", "runs vllm,"),
        ("cmd: /opt/whisper-server -m x", "runs whisper-server,"),
        ("cmd: llama-server ${missing}", "${missing}"),
        ("cmd: llama-server ${early}", "${late}"),
        ("cmd: llama-server ${env.NO_SUCH_THING}", "${env.NO_SUCH_THING}"),
        ("proxy: http://localhost:1", "no cmd"),
        ("cmd: -m x", "no program"),
        ("cmd: llama-server\n    env: {A: b}", "not a list"),
        ("cmd: >\n      llama-server # sesame\n      -c 1", "middle of a line"),
    ],
)
def test_an_entry_that_tune_cannot_run_spoils_no_other(entry, fault):
    head = "macros: {early: '${late}', late: x}\npeers: {far: {models: [big]}}\n"
    bad, good, peer = read(f"{head}models:\n  a:\n    {entry}\n  b: {{cmd: llama-server}}").entries

    assert bad.command is None
    assert fault in bad.fault
    assert "sesame" not in bad.fault
    assert (good.command.program, good.fault) == ("llama-server", None)
    assert (peer.name, peer.command) == ("far/big", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models:\n  a:\n    cmd: x\n   sesame: [\n", "line 4 is not valid YAML"),
        ("models:\n  a: {}\n  a: {}\n", "line 3 repeats a key"),
        ("models:\n  a: *sesame\n", "line 2 has an alias"),
        ("models: [a]\n", "lists no model"),
        ("", "lists no model"),
        (ABCD + "matrix: {sets: {s: a & (b}}", "set s is not"),
        (ABCD + "matrix: {sets: {s: a & +s}}", "set s is not"),
    ],
)
def test_a_config_that_llama_swap_would_refuse_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause) as error:
        read(text)
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize(
    ("routing", "together"),
    [
        ("hooks: {on_startup: {preload: [a, b]}}", ""),
        ("groups: {g: {members: [a, b]}}", ""),
        ("groups: {g: {swap: false, members: [a, b]}}", "ab"),
        ("groups: {g: {exclusive: false, members: [a, b]}}", "ac ad bc bd"),
        ("groups: {g: {persistent: true, swap: false, members: [a, b]}}", "abc abd"),
        ("routing: {router: {settings: {groups: {g: {swap: no, members: [c, d]}}}}}", "cd"),
        ("matrix: {vars: {x: a}, sets: {s: (x | b) & c, t: +s & d | a & b}}", "ab acd bcd"),
        ("routing: {router: {use: matrix, settings: {matrix: {sets: {s: a & d}}}}}", "ad"),
    ],
)
def test_groups_and_the_matrix_say_what_is_loaded_together(routing, together):
    assert sorted("".join(sorted(s)) for s in read(ABCD + routing).together) == together.split()


def test_only_llama_swaps_config_is_taken_for_one():
    others = [(CASES / name).read_text() for name in ("presets.ini", "router.service")]
    others += ["llama-server -m models:cmd:", "services:\n  a:\n    models: [x]\n    cmd: y"]

    assert is_llama_swap((CASES / "swap.yaml").read_text())
    assert is_llama_swap('{"models": {"a": {"cmd": "x"')
    assert not any(map(is_llama_swap, others))


def test_llama_swaps_own_command_leads_to_its_config():
    def config(program, *flags):
        return config_of(Command(program, list(flags), folder=Path("/srv")))

    assert config("/bin/llama-swap", "-listen", ":1", "--config", "/a.yml") == Path("/a.yml")
    assert config("llama-swap", "-config=b.yaml", "-watch-config") == Path("/srv/b.yaml")
    assert config("llama-swap") == Path("/srv/config.yaml")
    assert config("llama-server", "--config", "x") is config(None) is None
    with pytest.raises(BadInput, match="joins the configs in /srv/all"):
        config("llama-swap", "-config-dir", "all")


def test_a_windows_path_is_named_before_its_backslashes_are_lost():
    assert r"Windows path F:\ai\m.gguf" in entry_of(r"llama-server -m F:\ai\m.gguf").fault


def test_a_variable_that_is_written_as_a_macro_is_given_its_spelling(monkeypatch):
    monkeypatch.setenv("MODELS", "/srv")

    assert "${env.MODELS}" in entry_of("llama-server -m ${MODELS}/m.gguf").fault
