"""Reading vLLM's commands, models and logs, and what its planner makes of them."""

import json
import shlex
from pathlib import Path

import pytest

from support.fake_vllm import DATA, write_checkpoint
from tuner.engines import engine_for, vllm
from tuner.engines.base import IN_BASELINE, Symptom
from tuner.engines.vllm.logs import diagnose, read_buffers
from tuner.engines.vllm.options import parse_help
from tuner.errors import BadInput
from tuner.launches.flags import sift
from tuner.launches.reader import parse_command
from tuner.progress import Listener
from tuner.records import Failure, Stage, Status, VramPeak
from tuner.space.files import load_preset, preset_names

OPTIONS = parse_help((DATA / "help.txt").read_text())
EXITED = Failure(status=Status.CRASHED, cause="the server exited")


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


def read(text, folder=Path()):
    facts = vllm.read_baseline(parse_command(text, folder=folder), OPTIONS)
    return facts, vllm.sort_fixed_flags(facts.flags, OPTIONS, Listener(), IN_BASELINE)


def pins_of(fixed):
    return {name: knob.values[0] for name, knob in fixed.pins.items()}


def test_every_knob_is_a_flag_of_the_real_help_and_every_preset_loads():
    assert all(OPTIONS.get(flag) for spec in vllm.KNOBS.specs.values() for flag in spec.flags)
    assert all(load_preset(name, vllm.KNOBS) for name in preset_names(vllm.KNOBS.presets))


@pytest.mark.parametrize(
    ("flags", "pins"),
    [
        ("--enforce-eager -tp 2", {"eager": True, "tp": 2}),
        ("--tensor_parallel_size=2 -tp 4 --no-enforce-eager", {"tp": 4, "eager": False}),
        ("-O1 --kv-cache-dtype auto", {"optLevel": 1, "kvDtype": None}),
        ("-O 3 --max-num-batched-tokens 4k", {"optLevel": 3, "batchTokens": 4000}),
        ("--kv-cache-memory=2G", {"kvBytes": 2 << 30}),
        ("--spec-method mtp --spec-tokens 2", {"specMethod": "mtp", "specTokens": 2}),
        (
            """-sc '{"model": "ngram", "num_speculative_tokens": 4}' -sc.prompt_lookup_max 3""",
            {
                "specMethod": "ngram",
                "specTokens": 4,
                "specOptions": '{"method": "ngram", "prompt_lookup_max": 3}',
            },
        ),
    ],
)
def test_a_knob_is_read_however_it_is_spelt(flags, pins):
    assert pins_of(read(flags)[1]) == pins


@pytest.mark.parametrize(
    "start",
    [
        "vllm serve model",
        "vllm serve --model model",
        "python3 -m vllm.entrypoints.openai.api_server --model=model",
        "cd . && exec env A=1 vllm serve ./model",
    ],
)
def test_a_command_gives_its_model_and_context_and_keeps_its_name_and_address(model, start):
    text = f"{start} --max-model-len 2K -cc.cudagraph_mode=PIECEWISE --api-key a b"
    facts, fixed = read(text, model.parent)

    assert engine_for(parse_command(text).program) is vllm
    assert (facts.model, facts.total_ctx, Path(facts.served_as).name) == (model, 2048, "model")
    assert fixed.flags == ["--compilation-config", '{"cudagraph_mode": "PIECEWISE"}']
    assert fixed.serving_flags == ["--host", "0.0.0.0"]
    assert list(fixed.dropped) == ["--api-key"]


def test_without_a_command_of_the_users_final_stays_on_loopback():
    assert read("--enforce-eager")[1].serving_flags == ["--host", "127.0.0.1"]


def test_a_config_file_and_the_cpus_variable_become_flags(model, tmp_path):
    config = {"model": str(model), "tensor-parallel-size": 2, "port": 9, "enforce_eager": True}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"enable-prefix-caching": False}))

    facts, fixed = read("VLLM_CPU_KVCACHE_SPACE=4 vllm serve --config c.yaml -tp 1", tmp_path)

    assert facts.model == model
    assert pins_of(fixed) == {"tp": 1, "eager": True, "kvBytes": 4 << 30}
    assert fixed.flags == ["--no-enable-prefix-caching"]
    assert fixed.serving_flags == ["--port", "9", "--host", "0.0.0.0"]


def test_a_repository_is_found_in_the_cache_and_never_downloaded(tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--ann--tiny"
    snapshot = write_checkpoint(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    assert vllm.named_model("ann/tiny") == (snapshot, ["--served-model-name", "ann/tiny"])
    assert vllm.read_model(snapshot).name == "tiny"
    with pytest.raises(BadInput, match="hf download ann/other"):
        vllm.named_model("ann/other")


def test_a_units_own_spellings_count_as_accepted():
    words = shlex.split("--host=::1 -O3 --served-model-name a b -cc.mode 3 --gone -tp")
    assert [flag.name for flag in sift(words, OPTIONS)[1]] == ["--gone", "-tp"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--enforce-eagre", "Did you mean --enforce-eager"),
        ("--max-model-len 8", "Use tune's --ctx"),
        ("-tp two", "not a whole number"),
        ("--gpu-memory-utilization 90", "between 0 and 1"),
        ("--kv-cache-dtype q8_0", "This build offers auto"),
        ("--speculative-config mtp", "not a JSON object"),
        ("--distributed-executor-backend ray", "not one HTTP server on this machine"),
        ("--enforce-eager yes", "too many values"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, said):
    with pytest.raises(BadInput, match=said):
        vllm.sort_fixed_flags(flags.split(), OPTIONS, Listener())


def test_a_checkpoint_that_cannot_be_tuned_is_refused(model):
    with pytest.raises(BadInput, match="only models that generate text"):
        vllm.serves(["--runner", "pooling"], vllm.read_model(model))
    with pytest.raises(BadInput, match="Tune a GGUF with llama-server"):
        vllm.read_model(model / "model.safetensors")
    (model / "model.safetensors").rename(model / "model-00001-of-00002.safetensors")
    with pytest.raises(BadInput, match="lacks some or all of its weights"):
        vllm.read_model(model)


def test_the_predicted_cache_is_what_the_real_log_gave(model):
    logged = read_buffers((DATA / "started.txt").read_text()).mib

    assert vllm.read_model(model).cache_mib(2048, 16) == 45
    assert logged["one context"] == pytest.approx(45, rel=0.05)


def test_the_real_log_of_a_small_cache_gives_the_context_that_would_fit():
    log = (DATA / "cache-too-small.txt").read_text()

    failure = diagnose(Symptom(EXITED, 1, Stage.LOAD), {}, log)

    assert (failure.status, failure.shortage.place) == (Status.OOM, "host")
    assert failure.cause.endswith("a context of 1280 would fit")


@pytest.mark.parametrize(
    ("error", "status", "refused"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "oom", {}),
        ("ValueError: Free memory is less than desired GPU memory utilization (0.9)", "oom", {}),
        (
            "ValueError: heads (9) must be divisible by tensor parallel size",
            "unsupported",
            {"tp": 2},
        ),
        ("ValueError: Unknown attention backend: 'X'.", "unsupported", {"attention": "X"}),
        ("KeyError: 'lm_head'", "crashed", {}),
    ],
)
def test_a_failure_is_named_by_its_first_error_and_not_by_the_last(error, status, refused):
    log = (
        f"(Worker pid=1) ERROR [core.py:1] {error}\nRuntimeError: Engine core initialization failed"
    )
    symptom = Symptom(EXITED, 1, Stage.LOAD, [VramPeak(gpu=0, used=None, total=1)])

    failure = diagnose(symptom, {"tp": 2, "attention": "X"}, log)

    assert (failure.status, failure.refused) == (status, refused)
    assert status == "oom" or failure.cause.endswith(error)


def test_every_path_is_made_absolute_and_a_socket_gets_no_host(model, tmp_path):
    for name in ("lora", "media"):
        (tmp_path / name).mkdir()
    flags = "--lora-modules sql=lora --allowed-local-media-path media --uds v.sock"
    _, fixed = read(f"vllm serve {model} {flags}", tmp_path)
    assert fixed.flags[1::2] == [f"sql={tmp_path}/lora", f"{tmp_path}/media"]
    assert fixed.serving_flags == ["--uds", f"{tmp_path}/v.sock"]


@pytest.mark.parametrize(
    "flag",
    [
        """--model-loader-extra-config '{"s3_secret_access_key": "sesame"}'""",
        "--otlp-traces-endpoint https://ann:sesame@localhost/v1",
    ],
)
def test_a_secret_inside_a_value_is_refused_and_not_repeated(model, flag):
    with pytest.raises(BadInput, match="seems to hold a secret") as refusal:
        read(f"vllm serve {model} {flag}")
    assert "sesame" not in str(refusal.value)
