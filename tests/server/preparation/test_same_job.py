"""A baseline means what this build would do with it."""

import json
import os
import shlex
import shutil

import pytest

from support.caches import REPO, write_hub
from support.command import final_in, run_tune, trials_in
from support.downloads import tiny_files
from support.live import job_served_by, live
from support.models import write_tiny_model
from support.rig import Rig
from support.saved_runs import DATA

QUICK = ["--trials", 0, "--gen-tokens", 8, "--prompt-tokens", 32, "--gpus", "none"]


@pytest.mark.parametrize(
    "flags", ["", "-c 0 -np 2", "-c 0 -np 2 --fit off", "-np 2 -fit 0", "-c 16384 -np 2"]
)
def test_a_dry_run_predicts_the_context_that_the_build_gives(any_server, tmp_path, flags):
    model = write_tiny_model(tmp_path / "m.gguf", context=6144)
    argv = [any_server, "-m", model, "-t", 1, *flags.split()]
    plan = run_tune("--baseline", shlex.join(map(str, argv)), "--dry-run", "--json").stdout
    reading = json.loads(plan)["baselines"]["m"]
    if reading["unknown"]:
        pytest.skip("this build has no --fit")

    with live(argv) as (_, http):
        job = job_served_by(http)

    assert (reading["ctx"], reading["parallel"]) == (job["n_ctx"], job["total_slots"])


def test_a_relative_path_keeps_the_name_that_the_build_gives_it(any_server, tiny_model, tmp_path):
    argv, run = [any_server, "-m", "./tiny.gguf", "-t", 1, "-c", 600], tmp_path / "run"
    with live(argv, cwd=tiny_model.parent) as (_, http):
        original = job_served_by(http)

    run_tune("--baseline", shlex.join(map(str, argv)), "--out", run, *QUICK, cwd=tiny_model.parent)

    with live(final_in(run)["command"]) as (_, http):
        assert job_served_by(http) == original | {"model_path": str(tiny_model)}


def test_a_units_cpus_hold_for_every_trial_and_a_retune(tmp_path):
    rig, cpu = Rig(tmp_path, speed_up=1000), min(os.sched_getaffinity(0))
    command = f"{rig.server} -m {rig.model} -c 1024 -np 1"
    (unit := tmp_path / "llm.service").write_text(
        f"[Service]\nExecStart={command}\nCPUAffinity={cpu}\n"
    )

    run_tune("--baseline", unit, "--out", rig.run, "--trials", 0, "--gen-tokens", 8, env=rig.env)

    assert rig.retune("--force", expect=(0, 3))["verdict"] != "repaired"
    prefix = [shutil.which("taskset"), "--cpu-list", str(cpu), str(rig.server)]
    assert all(trial["command"][:4] == prefix for trial in trials_in(rig.run))
    assert shlex.join(prefix) in run_tune("export", rig.run, "--format", "shell").stdout


def test_a_ladder_takes_a_model_by_its_name(server, tiny_model, tmp_path):
    write_hub(tmp_path / "hub", {"tiny-Q8_0.gguf": tiny_model.read_bytes()})
    words = [
        "ladder",
        "-hf",
        f"{REPO}:Q8_0",
        "-c",
        "128,256",
        "--server",
        server,
        "--gen-tokens",
        8,
    ]
    env = {"LLAMA_CACHE": str(tmp_path / "hub")}

    done = run_tune(*words, "--out", tmp_path / "run", "--json", "--", "-t", 1, env=env)

    assert [row["status"] for row in json.loads(done.stdout)["rows"]] == ["ok", "ok"]


def test_a_trial_that_uses_more_ram_than_the_units_limit_fails(tmp_path):
    rig = Rig(tmp_path)
    command = f"{rig.server} -m {rig.model} -c 1024 -np 1"
    (unit := tmp_path / "llm.service").write_text(f"[Service]\nExecStart={command}\nMemoryMax=1M\n")

    done = run_tune("--baseline", unit, "--out", rig.run, "--trials", 0, env=rig.env, expect=1)

    assert "may use only 1 MiB: raise the memory limit" in " ".join(done.stderr.split())
    assert not any(trial["status"] == "ok" for trial in trials_in(rig.run))


@pytest.fixture
def case(server, tiny_model, tmp_path):
    """Installs the launches in tests/data, and returns what a dry run of one prints."""
    opt, models = tmp_path / "opt", tmp_path / "models"
    shutil.copytree(DATA / "launches", opt)
    for path in opt.iterdir():
        text = path.read_text().replace("/opt/llama", str(opt)).replace("/models/", f"{models}/")
        path.write_text(text)
        path.chmod(0o755 if path.suffix == ".sh" else 0o644)
    (opt / "llama-server").symlink_to(server)
    models.mkdir()
    write_tiny_model(models / "m.gguf", context=65536)
    (models / "draft.gguf").symlink_to(tiny_model)
    files = tiny_files(tmp_path)
    repo = {
        "some-model-Q4_K_M.gguf": (models / "m.gguf").read_bytes(),
        "mmproj-F16.gguf": files["projector"],
    }
    write_hub(tmp_path / "hub", repo, repo="example/some-model-GGUF")

    def case(name, *more, expect=0):
        baseline = (opt / name).read_text() if name.endswith(".txt") else opt / name
        env = {
            "LLAMA_CACHE": str(tmp_path / "hub"),
            "PATH": f"{opt}{os.pathsep}{os.environ['PATH']}",
        }
        return run_tune("--baseline", baseline, "--dry-run", *more, env=env, expect=expect)

    return case


def readings(done):
    return json.loads(done.stdout)["baselines"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wrapper.service", {"ctx": 4096, "params": {"t": 1}}),
        ("restart-script.sh", {"ctx": 2048, "params": {"t": 1}}),
        ("bash-source.service", {"ctx": 8192}),
        ("cd-first.txt", {"ctx": 8192}),
        ("default-expansion.txt", {"ctx": 8192}),
        ("carets.txt", {"ctx": 8192}),
        ("nproc.txt", {"params": {"t": len(os.sched_getaffinity(0))}}),
        ("no-ctx.txt", {"ctx": 65536}),
        ("ctx0-slots.txt", {"ctx": 32768, "parallel": 2}),
        ("removed-flag.txt", {"unknown": ["--ctx-size-draft"]}),
        ("llm@m.service", {"ctx": 8192}),
        ("embedding.txt", {"serves": "embeddings"}),
    ],
)
def test_each_kind_of_launch_is_read(case, tmp_path, name, expected):
    done = case(name, "--json")

    reading = readings(done)["m"]
    assert reading.items() >= (expected | {"model": str(tmp_path / "models" / "m.gguf")}).items()
    assert json.loads(done.stdout)["server"]["command"] == [str(tmp_path / "opt" / "llama-server")]
    assert not (tmp_path / "opt" / "server.pid").exists()


def test_a_repository_is_its_cached_file_with_its_projector_and_name(case):
    (reading,) = readings(case("hf.txt", "--json")).values()

    flags = dict(zip(reading["flags"][::2], reading["flags"][1::2], strict=True))
    assert reading["model"].endswith("some-model-Q4_K_M.gguf")
    assert flags["--alias"] == "example/some-model-GGUF:Q4_K_M"
    assert flags["--mmproj"].endswith("mmproj-F16.gguf")


@pytest.mark.parametrize("name", ["router.service", "presets.ini"])
def test_a_router_is_its_presets(case, name):
    ((model, reading),) = readings(case(name, "--json")).items()

    assert (model, reading["ctx"], reading["parallel"]) == ("chat", 65536, 1)
    assert reading["params"].items() >= {"ctk": "q8_0", "ctv": "q8_0"}.items()


def test_llama_swaps_models_each_have_their_own_flags_and_variables(case):
    chat, small = readings(case("swap.yaml", "--json")).values()

    assert (chat["ctx"], chat["parallel"], chat["params"], chat["env"]) == (4096, 2, {}, {})
    assert (small["ctx"], small["params"]) == (2048, {"ctk": "q8_0"})
    assert small["env"] == {"OMP_NUM_THREADS": "2"}
    assert list(readings(case("swap.yaml", "--json", "--only", "small"))) == ["small"]
    assert "Did you mean small?" in case("swap.yaml", "--only", "smal", expect=2).stderr


def test_the_text_of_a_dry_run_names_an_unknown_flag(case):
    assert "unknown  --ctx-size-draft" in case("removed-flag.txt").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-c -1", "The baseline's -c is -1"),
        ("-ub lots", "-ub in the baseline"),
        ("--chat-template-file none.jinja", "--chat-template-file in the baseline names"),
    ],
)
def test_an_error_in_the_baseline_blames_the_baseline(server, tiny_model, flags, message):
    assert message in run_tune("--baseline", f"{server} -m {tiny_model} {flags}", expect=2).stderr


def test_dropped_flags_are_named_and_a_key_is_not_shown(server, tiny_model):
    baseline = f"{server} -m {tiny_model} --api-key sesame --fit-target 2048"
    done = run_tune("--baseline", baseline, "--dry-run", "--json")

    assert readings(done)["tiny"]["dropped"].keys() == {"--api-key", "--fit-target"}
    assert "sesame" not in done.stdout + done.stderr


@pytest.mark.parametrize("form", ["{model}", "-m {model}", "--model {folder}", "-hf {name}"])
def test_a_model_is_given_as_people_give_it(server, tiny_model, tmp_path, form):
    write_hub(tmp_path / "hub", {"tiny-Q8_0.gguf": tiny_model.read_bytes()})
    words = form.format(model=tiny_model, folder=tiny_model.parent, name=f"{REPO}:Q8_0").split()
    env = {"LLAMA_CACHE": str(tmp_path / "hub")}

    done = run_tune(*words, "-c", 512, "--server", server, "--dry-run", "--json", env=env)

    (job,) = json.loads(done.stdout)["jobs"]
    assert (job["ctx"], job["model"]) == (512, f"{REPO}:Q8_0" if "-hf" in form else "tiny")


def test_none_of_the_servers_own_variables_is_lost_without_a_word(server, tiny_model):
    variables = "LLAMA_LOG_VERBOSITY=1 LLAMA_ARG_GONE=1 LLAMA_API_KEY=sesame"
    done = run_tune("--baseline", f"{variables} {server} -m {tiny_model}", "--dry-run", "--json")

    reading = readings(done)["tiny"]
    assert reading["serving_flags"] == ["-lv", "1"]
    assert reading["dropped"].keys() == {"LLAMA_ARG_GONE", "LLAMA_API_KEY"}


def test_a_server_with_no_model_is_known_for_a_router(server):
    assert "a router of the cached" in run_tune("--baseline", f"{server} --jinja", expect=2).stderr


def test_an_embedders_baseline_keeps_a_batch_above_every_preset(server, tiny_model):
    baseline = f"{server} -m {tiny_model} --embedding --pooling mean -c 4096 -b 4096 -ub 4096"

    plan = json.loads(run_tune("--baseline", baseline, "--dry-run", "--json").stdout)

    assert plan["candidates"][0]["params"].items() >= {"b": 4096, "ub": 4096}.items()


def test_a_section_can_take_its_model_from_a_built_in_preset(server, tmp_path):
    (presets := tmp_path / "presets.ini").write_text("[e]\nembd-gemma-default = true\n")
    env = {"LLAMA_CACHE": str(tmp_path / "empty")}

    done = run_tune("--baseline", presets, "--server", server, "--dry-run", env=env, expect=2)

    assert "embeddinggemma" in done.stderr


@pytest.mark.parametrize(
    ("flags", "ubatch"), [("-b 256 -ub 256", 256), ("-b 384", 384), ("-b 128 -ub 64", 64)]
)
def test_a_small_batch_leaves_the_baselines_micro_batch_as_it_is(server, tiny_model, flags, ubatch):
    done = run_tune("--baseline", f"{server} -m {tiny_model} {flags}", "--dry-run", "--json")

    params = json.loads(done.stdout)["candidates"][0]["params"]
    assert min(params.get("ub", 512), params["b"]) == ubatch
