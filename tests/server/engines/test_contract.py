"""What every engine promises. Each row of ENGINES is tuned once, in an empty network namespace."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from support import real_vllm
from support.cluster import Network, empty_network
from support.command import final_in, run_tune, trials_in
from support.fake_vllm import FakeVllm, write_checkpoint
from support.ik_build import ik_server
from support.models import write_tiny_model
from support.servers import conda_server
from tuner.engines import engine_named
from tuner.engines.base import Engine

CTX, NAME, TIMEOUT_S = 256, "my-model", 3000


@dataclass(frozen=True)
class Row:
    engine: str
    server: Callable[[Path], Path]
    model: Callable[[Path], Path]
    """Each of these two is given a folder to use."""
    baseline: str
    """A command that serves {model} under {name}, with one slot of {ctx} tokens."""
    knobs: str
    env: dict[str, str] = field(default_factory=dict)


def tiny_gguf(folder):
    return write_tiny_model(folder / "tiny.gguf")


LLAMA = "{server} -m {model} -a {name} -c {ctx} -np 1 -t 1"
VLLM = "{server} serve {model} --served-model-name {name} --max-model-len {ctx} "
VLLM += f"--enable-prompt-tokens-details {real_vllm.FLAGS}"
ENGINES = {
    "llama.cpp": Row(
        "llama.cpp", lambda _: conda_server("9222"), tiny_gguf, LLAMA, "ub: [64, 128]"
    ),
    "ik_llama.cpp": Row(
        "ik_llama.cpp", lambda _: ik_server(), tiny_gguf, LLAMA, "mergeQkv: [no, yes]"
    ),
    "vLLM stand-in": Row(
        "vLLM",
        lambda folder: FakeVllm(folder / "venv").server,
        lambda folder: write_checkpoint(folder / "model"),
        VLLM,
        "batchTokens: [512, 1024]",
    ),
    "vLLM": Row(
        "vLLM",
        lambda _: real_vllm.real_vllm(),
        lambda _: real_vllm.real_checkpoint(),
        VLLM,
        "batchTokens: [512, 1024]",
        real_vllm.ENV,
    ),
}
SYSTEM = {"ik_llama.cpp", "vLLM"}


@dataclass(frozen=True)
class Tuned:
    row: Row
    server: Path
    run: Path
    network: Network


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[pytest.mark.system] if n in SYSTEM else []) for n in ENGINES],
)
def tuning(request, tmp_path_factory):
    row, folder = ENGINES[request.param], tmp_path_factory.mktemp("contract")
    server, run = row.server(folder), folder / "run"
    baseline = row.baseline.format(server=server, model=row.model(folder), name=NAME, ctx=CTX)
    (space := folder / "space.yaml").write_text(f"knobs: {{{row.knobs}}}")
    sizes = ["--prompt-tokens", 64, "--gen-tokens", 16, "--trials", 1, "--gpus", "none"]
    arguments = ["--baseline", f"{baseline} --api-key sesame", "--space", space, "--out", run]
    with empty_network() as network:
        network.run_tune([*arguments, *sizes], row.env, timeout_s=TIMEOUT_S)
        yield Tuned(row, server, run, network)


@pytest.fixture(scope="module")
def seen(tuning):
    """What FINAL's exported script answers."""
    run_tune("export", tuning.run, "--format", "shell", "--output", script := tuning.run / "go.sh")
    variables = [f"{name}={text}" for name, text in tuning.row.env.items()]
    tour = ["env", *variables, sys.executable, "-m", "support.endpoint_tour", tuning.run, script]
    argv = list(map(str, [*tuning.network.prefix, *tour]))
    return json.loads(subprocess.check_output(argv, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("name", sorted({row.engine for row in ENGINES.values()}))
def test_the_package_offers_every_name_of_an_engine(name):
    names = {*Engine.__annotations__, *(each for each in vars(Engine) if each[0] != "_")}
    assert [each for each in names if not hasattr(engine_named(name), each)] == []


def test_a_baseline_is_tuned_to_a_final_whose_output_was_checked(tuning):
    final, manifest = final_in(tuning.run), final_in(tuning.run, "run.json")

    assert manifest["server"]["engine"] == tuning.row.engine
    assert [(job["ctx"], job["gen_tokens"]) for job in manifest["jobs"]] == [(CTX, 16)]
    assert {trial["status"] for trial in trials_in(tuning.run)} <= {"ok", "pruned"}
    assert final["verdict"] in ("improved", "no_gain")
    assert 0 <= final["kl"] <= final["kl_limit"]
    assert final["command"] in [t["command"] for t in trials_in(tuning.run) if t["checked_tokens"]]


def test_nothing_is_left_running_and_no_key_is_saved(tuning):
    namespace = Path(f"/proc/{tuning.network.prefix[2]}/ns/net").readlink()

    def is_inside(pid):
        try:
            return Path(f"/proc/{pid}/ns/net").readlink() == namespace
        except OSError:
            return False

    assert list(filter(is_inside, psutil.pids())) == [tuning.network.prefix[2]]
    assert not any(b"sesame" in each.read_bytes() for each in tuning.run.rglob("*.*"))


def test_final_does_the_same_job_on_loopback_alone(tuning, seen):
    assert (seen["identity"]["name"], seen["identity"]["slot_ctx"]) == (NAME, CTX)
    assert seen["fault"] is None
    assert "Say hello." in seen["chat"]
    assert seen["slots"] == [False]
    assert seen["hosts"] == ["127.0.0.1"]
    assert tuning.network.attempts_to_leave() == 0


def test_a_request_gets_its_exact_tokens_and_the_cache_only_if_it_asks(seen):
    first, again, anew = seen["timings"]

    assert first["prompt_tokens"] == anew["prompt_tokens"] == 140
    assert 0 < again["prompt_tokens"] <= 32
    assert first["generated_tokens"] == seen["tokens"] == 8
    assert min(first["prompt_ms"], first["generated_ms"]) > 0


def test_the_likeliest_tokens_come_with_their_log_probabilities(seen):
    assert len(seen["logprobs"]) == 5
    assert max(seen["logprobs"]) <= 0


def test_a_finished_run_is_reported_and_exported_and_has_nothing_to_retune(tuning):
    unit = run_tune("export", tuning.run, "--format", "systemd").stdout
    retuned = json.loads(run_tune("retune", tuning.run, "--json").stdout)

    assert f"ExecStart={tuning.server} " in unit
    assert "--host 127.0.0.1" in unit
    assert retuned["changes"] == []
    assert str(tuning.server) in (tuning.run / "report.html").read_text()
