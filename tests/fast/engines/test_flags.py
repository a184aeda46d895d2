"""From the user's words to intent, and from intent to each build's flags."""

import pytest

from simulation.job import BUILD, SETTINGS, hardware_with
from support.servers import conda_server
from tuner import system
from tuner.engines.llamacpp import environment
from tuner.engines.llamacpp.adapt import adapt_knobs, build_defaults, offered_drafters
from tuner.engines.llamacpp.build import inspect_build, log_flags
from tuner.engines.llamacpp.command import Renderer
from tuner.engines.llamacpp.flags import sort_fixed_flags
from tuner.engines.llamacpp.model import read_model
from tuner.engines.llamacpp.rules import LlamaSpace
from tuner.errors import BadInput
from tuner.launchers.process import ProcessLauncher
from tuner.records import JobSpec, Launch
from tuner.space.knobs import Knob, SpaceContext


def build_named(name):
    return (
        BUILD
        if name == "1.0.0"
        else inspect_build([str(conda_server(name))], {}, ProcessLauncher())
    )


def renderer(build, knobs):
    spec = JobSpec(name="m", path="/m", fingerprint="", ctx=512, prompt_tokens=8, gen_tokens=8)
    context = SpaceContext(
        SETTINGS, hardware_with([], 2), 512, 6, False, build_defaults(build.options, 2)
    )
    launch = Launch(flags=[], serving_flags=[], env={}, unset_env=[])
    return Renderer(build, spec, launch, knobs, LlamaSpace(knobs, context))


def space_of(*knobs):
    return {knob.name: knob for knob in knobs}


@pytest.mark.parametrize(
    ("build", "expected", "logging"),
    [
        ("6191", "--device none -fa --no-mmap", []),
        ("8224", "--fit off --device none -fa on --no-mmap", []),
        ("9222", "--fit off --device none -fa on --no-mmap", ["-lv", "4"]),
        ("1.0.0", "--fit off --device none -fa on --load-mode none", ["-lv", "4"]),
    ],
)
def test_one_intent_is_spelt_as_each_build_wants(build, expected, logging):
    build = build_named(build)
    flags = renderer(build, {}).flags({"flashAttn": "on", "loadMode": "none"})

    assert " ".join(flags) == f"-m /m -c 512 -np 1 {expected}"
    assert log_flags(build) == logging


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        ("6191", ["draft-simple"]),
        ("8224", ["draft-simple", "ngram-mod"]),
        ("9222", ["draft-mtp", "draft-simple", "ngram-mod"]),
    ],
)
def test_each_build_offers_the_drafting_that_it_has(build, kinds):
    assert offered_drafters(build_named(build).options, ["draft-mtp", "draft-simple"]) == kinds


def test_a_users_own_knobs_need_no_python(notices):
    space = space_of(
        Knob("swa", ("off", "on"), "here", flag="--swa-full"),
        Knob("name", ("a b; c", None), "here", flag="--alias"),
        Knob("graphs", (None, 1), "here", env="GGML_CUDA_DISABLE_GRAPHS"),
    )
    job = renderer(BUILD, adapt_knobs(space, BUILD.options, [], notices))

    assert job.space.choices["swa"] == (False, True)
    params = {"swa": True, "name": "a b; c", "graphs": 1}
    assert job.flags(params)[-3:] == ["--swa-full", "--alias", "a b; c"]
    assert job.env(params) == {"GGML_CUDA_DISABLE_GRAPHS": "1"}
    assert (job.flags({"swa": False}), job.env({})) == (job.flags({}), {})


def test_what_a_build_lacks_is_dropped_with_one_notice_each(notices):
    space = space_of(
        Knob("nCpuFfn", (0, 4), "here"),
        Knob("splitMode", ("layer", "tensor"), "here"),
        Knob("loadMode", ("auto", "dio", "mlock"), "here"),
        Knob("other", (1, 2), "here", flag="--no-such-flag"),
    )
    adapted = adapt_knobs(space, build_named("6191").options, [], notices)

    assert {name: knob.values for name, knob in adapted.items()} == {
        "splitMode": ("layer",),
        "loadMode": ("auto", "mlock"),
    }
    assert len(notices.lines) == 4


@pytest.mark.parametrize(
    ("knob", "message"),
    [
        (Knob("ctk", ("q8",), "f, line 3"), "f, line 3: ctk cannot be 'q8'. Did you mean q8_0"),
        (Knob("x", (1, 2), "f", flag="-c"), "Use tune's --ctx"),
        (Knob("x", ("a",), "f", flag="--api-key"), "cannot be a knob"),
        (Knob("x", ("a",), "f", env="LLAMA_API_KEY"), "cannot be a knob"),
        (Knob("x", (0, 1), "f", env="CUDA_VISIBLE_DEVICES"), "Use the knob devices"),
        (Knob("x", (0, 1), "f", env="LLAMA_ARG_N_GPU_LAYERS"), "Use the knob ngl"),
        (Knob("x", (0, 1), "f", env="LLAMA_ARG_CTX_SIZE"), "cannot be a knob"),
        (Knob("x", (7,), "f", flag="--swa-full"), "takes no value"),
    ],
)
def test_a_knob_that_cannot_be_is_refused(notices, knob, message):
    with pytest.raises(BadInput, match=message):
        adapt_knobs(space_of(knob), BUILD.options, [], notices)


@pytest.mark.parametrize(
    ("words", "pins"),
    [
        ("-fa --threads=4 -t -1", {"flashAttn": "on", "t": -1}),
        ("--flash_attn off -ngl all -cmoe", {"flashAttn": "off", "ngl": 999, "nCpuMoe": 999}),
        ("--no-mmap --mlock -dt 0.1", {"loadMode": "mlock", "defragThold": 0.1}),
        ("-md draft.gguf --draft-max 8 -mg 0", {"specType": "draft-simple", "draftMax": 8}),
        ("-fit 0 --fit false --fit disabled", {}),
        ("-ot a=CPU -ot b=CPU --fit off", {"overrideTensor": "a=CPU,b=CPU"}),
    ],
)
def test_knobs_among_the_fixed_flags_become_intent(notices, words, pins):
    fixed = sort_fixed_flags(words.split(), BUILD.options, notices)

    assert {name: knob.values[0] for name, knob in fixed.pins.items()} == pins
    assert not fixed.flags


def test_other_fixed_flags_are_kept_apart_by_purpose(notices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eyes.gguf").touch()
    words = ["--mmproj", "eyes.gguf", "--api-key", "k3y", "--host", "::", "--jinja", "-lv", "1"]
    fixed = sort_fixed_flags(words, BUILD.options, notices)

    assert fixed.flags == ["--mmproj", str(tmp_path / "eyes.gguf"), "--jinja"]
    assert fixed.serving_flags == ["--host", "::", "-lv", "1"]
    assert "k3y" not in repr((fixed, notices.lines))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--swa-ful", "Did you mean --swa-full"),
        ("--draft 8", "has no flag --draft"),
        ("-c 4096", "Use tune's --ctx"),
        ("-sm none -mg 1", "Put that GPU first"),
        ("--lora nowhere.gguf", "does not exist"),
        ("--fit on", "Remove it"),
        ("-ub --swa-full", "lacks its value"),
        ("--api-key one two", "A word after --api-key"),
    ],
)
def test_a_mistake_in_the_fixed_flags_is_explained(notices, words, message):
    with pytest.raises(BadInput, match=message):
        sort_fixed_flags(words.split(), BUILD.options, notices)


def test_the_system_config_file_is_told_of_or_refused(notices, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "system_config_folder", lambda: tmp_path)
    config = environment.system_config_file()
    config.parent.mkdir()
    config.write_text("\ufeffversion = 1\r\n[*]\r\nub = 64\r\n[other]\r\nhf-repo = a/b\r\n")

    environment.inherit_environment([], {}, notices)
    assert notices.lines[0].startswith(f"{config} sets ub.")
    config.write_text("hf-repo = a/b\n")
    with pytest.raises(BadInput, match="sets hf-repo"):
        environment.inherit_environment([], {}, notices)


@pytest.mark.parametrize(
    ("path", "hint"),
    [("D:/m/x.gguf", "no drive D:"), ("${HOME}/x.gguf", r"Nothing fills in \$\{HOME\}")],
)
def test_a_path_that_was_never_one_here_is_explained(notices, tmp_path, path, hint):
    with pytest.raises(BadInput, match=hint):
        sort_fixed_flags(["--mmproj", path], BUILD.options, notices)
    with pytest.raises(BadInput, match=hint):
        read_model(tmp_path / path)
