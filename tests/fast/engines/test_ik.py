"""ik_llama.cpp's help, flags, log and memory, with no server."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from simulation.job import job_for
from simulation.scenarios import RTX_3060, RTX_4090, Scenario
from simulation.shapes import DENSE_8B, MOE_30B, SLIDING_27B, write_shape
from support.ik_rig import HELP
from support.ik_server import ForkMachine
from tuner.engines import ik
from tuner.engines.base import Engine, Symptom
from tuner.engines.ik.drafts import drafting_flags
from tuner.engines.ik.help import parse_help
from tuner.engines.ik.logs import read_devices
from tuner.errors import BadInput
from tuner.launches.reader import parse_command
from tuner.progress import Listener
from tuner.records import Blame, Failure, Serves, Stage, Status
from tuner.space.files import load_preset
from tuner.space.knobs import Knob

OPTIONS = {month: parse_help(text) for month, text in HELP.items()}
LATENT = {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}
GRAPH_LOG = """\
ggml_cuda_init: found 2 CUDA devices:
  Device 0: NVIDIA GeForce RTX 3090, compute capability 8.6, VMM: yes, VRAM: 24135 MiB
  Device 1: NVIDIA GeForce RTX 3060, compute capability 8.6, VMM: yes
CUDA1: using device CUDA1 - 11700 MiB free
CUDA0: using device CUDA0 - 23858 MiB free
Estimated model buffer size per device:
    Device 0:   3000.00 MiB
    Device 1:   6000.00 MiB
llm_load_tensors:  CUDA_Host buffer size =   300.00 MiB
llm_load_tensors: CUDA_Split buffer size =  9000.10 MiB
llm_load_tensors:      CUDA0 buffer size =   400.00 MiB
llama_kv_cache_init: CUDA_Split KV buffer size =   768.02 MiB
llama_kv_cache_init: KV cache size per device:
    Device 0:  256 MiB
    Device 1:  512 MiB
llama_init_from_model:      CUDA0 compute buffer size =   292.00 MiB
llama_init_from_model:      CUDA1 compute buffer size =    90.00 MiB
"""


@pytest.fixture
def job_of(tmp_path):
    def make(shape=DENSE_8B, cards=(), knobs=None, ctx=4096, month="august", **settings):
        model = ik.read_model(write_shape(tmp_path / "model.gguf", shape))
        like = job_for(model, cards, ctx, {}, **settings).engine
        knobs = ik.complete_knobs(knobs or {}, {}, like.spec)
        build = replace(like.build, options=OPTIONS[month])
        return ik.JOB(build, like.manifest, like.spec, model, knobs, like.limits, Listener())

    return make


def read(line, month="august"):
    facts = ik.read_baseline(parse_command(line), OPTIONS[month])
    fixed = ik.sort_fixed_flags(facts.flags, OPTIONS[month], Listener())
    return facts, {name: knob.values[0] for name, knob in fixed.pins.items()}, fixed.flags


def test_the_package_has_every_name_of_an_engine():
    names = {*Engine.__annotations__, *(name for name in vars(Engine) if name[0] != "_")}
    assert [name for name in names if not hasattr(ik, name)] == []


def test_llama_cpp_imports_nothing_of_the_fork():
    code = "import sys, tuner.engines.llamacpp; sys.exit('tuner.engines.ik' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("month", HELP)
def test_arities_are_the_servers_even_where_its_help_hides_them(month):
    arities = {"-mla": 1, "-amb": 1, "-ser": 1, "-cuda": 1, "-fa": 1, "-m": 1, "-cram-n-min": 1}
    arities |= {"--fit": 0, "-rtr": 0, "-no-fmoe": 0, "--embeddings": 0, "--lora-scaled": 2}
    assert {flag: OPTIONS[month][flag].arity for flag in arities} == arities
    assert {"draft-mtp", "ngram-mod"} <= set(OPTIONS[month]["--spec-type"].choices)


@pytest.mark.parametrize("month", HELP)
def test_a_baseline_is_sorted_into_knobs_and_flags_that_stay(month):
    facts, pins, flags = read(
        "llama-server -m m.gguf -a big -c 8192 -ngl 99 -sm graph -mla 1 -amb 512 -rtr -no-fa "
        "-ctk q8_KV -khad -ser 6,1 -cuda graphs=0 --fit --fit-margin 512 -fmoe",
        month,
    )

    assert pins == {
        **{"ngl": 99, "splitMode": "graph", "mla": 1, "amb": 512, "repack": True},
        **{"flashAttn": "off", "ctk": "q8_KV", "kHadamard": True},
    }
    assert flags == ["-a", "big", "-ser", "6,1", "-cuda", "graphs=0"]
    assert (facts.unknown, list(facts.dropped)) == (["-fmoe"], ["--fit", "--fit-margin"])


def test_variables_override_flags_and_only_1_and_true_are_on():
    variables = "LLAMA_ARG_CTX_SIZE=512 LLAMA_ARG_FLASH_ATTN=on LLAMA_ARG_MLOCK=0"
    variables += " LLAMA_ARG_CONT_BATCHING=0 LLAMA_ARG_SPLIT_MODE=none"
    facts, pins, flags = read(f"{variables} llama-server -m m.gguf -c 8192 -fa on --mlock")

    assert (facts.total_ctx, pins, flags) == (512, {"flashAttn": "off"}, ["--no-cont-batching"])
    assert list(facts.dropped) == ["LLAMA_ARG_SPLIT_MODE"]


@pytest.mark.parametrize(
    ("april", "august"),
    [
        ("-mtp --draft-max 3 --draft-p-min 0", "--spec-type mtp:n_max=3,p_min=0"),
        ("--spec-type ngram-mod", "--spec-type ngram-mod"),
    ],
)
def test_drafting_is_read_in_either_spelling_and_written_in_the_builds(april, august):
    params = read(april, "april")[1]

    assert params == read(august)[1] == read(april)[1]
    assert " ".join(drafting_flags(params, OPTIONS["april"])) == april
    assert " ".join(drafting_flags(params, OPTIONS["august"])) == august


def test_a_chain_of_stages_keeps_the_settings_that_are_no_knobs():
    chain = "--spec-type ngram-mod:n_max=64,n_min=2 --spec-type mtp:n_max=1,heads=2"
    assert " ".join(drafting_flags(read(chain)[1], OPTIONS["august"])) == chain


@pytest.mark.parametrize(
    ("label", "spelt"),
    [
        ("specType=draft-mtp repack=True", "--spec-type mtp -rtr"),
        ("specOptions=mtp:heads=2", "--spec-type mtp:heads=2"),
        ("loadMode=none devices=0", "--no-mmap --gpus 0"),
    ],
)
def test_a_label_is_shown_as_the_forks_flags(label, spelt):
    assert ik.as_flags(label) == spelt


@pytest.mark.parametrize("month", HELP)
def test_presets_gain_the_forks_knobs_where_they_apply(job_of, month):
    def choices(shape, cards, preset):
        return job_of(shape, cards, load_preset(preset, ik.KNOBS), month=month).space.choices

    dense = choices(DENSE_8B, [], "cpu")
    moe = choices(replace(MOE_30B, settings=LATENT), [RTX_3060] * 3, "moe-offload")

    own = {"repack", "mergeQkv", "mergeExperts", "mla", "amb", "maxGpu", "asyncScheduler"}
    assert (dense.keys() & own, moe.keys() & own) == ({"repack", "mergeQkv"}, own)
    assert (moe["splitMode"], "q6_0" in moe["ctk"]) == (("layer", "graph"), True)
    assert moe.keys().isdisjoint({"moeCacheMib", "noOpOffload", "cudaGraphOpt"})


def test_what_changes_the_answers_or_cannot_work_is_refused(job_of):
    knob = Knob("fewer", ("6,1", "7,1"), "space.yaml, line 2", flag="-ser")
    with pytest.raises(BadInput, match="-ser cannot be a knob") as refusal:
        job_of(knobs={"fewer": knob}).planner([])
    assert "changes the model's answers" in refusal.value.remedy
    with pytest.raises(BadInput, match="a context of its own"):
        job_of(shared_ctx=True, parallel=2).planner([])
    with pytest.raises(BadInput, match="--dry-run cannot follow"):
        ik.sort_fixed_flags(["--dry-run"], OPTIONS["august"], Listener())
    with pytest.raises(BadInput, match="downloads its model"):
        read("llama-server -hfr some/repo -hff m.gguf")
    with pytest.raises(BadInput, match="reranking"):
        ik.flags_to_serve(Serves.RERANKING, [])


def test_devices_and_their_parts_of_a_split_graph_are_read_from_the_log(job_of):
    devices = [(d.name, d.description[-4:], d.total_mib) for d in read_devices(GRAPH_LOG)]
    buffers = job_of().read_buffers(GRAPH_LOG)

    assert devices == [("CUDA1", "3060", 11700), ("CUDA0", "3090", 24135)]
    assert (buffers.mib, buffers.is_by_gpu) == ({"Host": 300, "CUDA0": 7204, "CUDA1": 3346}, True)
    assert not job_of().read_buffers(GRAPH_LOG.replace("    Device", "")).is_by_gpu
    assert read_devices("CPU: using device CPU - 0 MiB free") == []


def test_failures_are_named_from_the_forks_own_words(job_of):
    job = job_of(cards=[RTX_3060] * 2)

    def diagnosis(log, exit_code=1):
        symptom = Symptom(Failure(status=Status.CRASHED, cause="it exited"), exit_code, Stage.LOAD)
        return job.diagnose(symptom, {"ngl": 999, "repack": True}, log)

    assert diagnosis(f"error: unknown argument: -rtr\n{HELP['august']}").refused == {"repack": True}
    assert diagnosis("couldn't bind to server socket: hostname=x port=1").blame is Blame.OUTSIDE
    oom = "allocating 9.00 MiB on device 1: cudaMalloc failed: out of memory"
    assert diagnosis(oom).shortage.gpu == 1
    no_gpu = (
        "none backend not available.\nCPU: using device CPU\nTotal   : 2.26, 0.61, 2.87 MiB\n\n"
    )
    assert "crashes without a GPU" in diagnosis(no_gpu, -signal.SIGSEGV).remedy


@pytest.mark.parametrize("mode", ["layer", "graph"])
@pytest.mark.parametrize("cards", [(RTX_3060, RTX_3060), (RTX_4090, RTX_3060)])
def test_a_plan_fits_as_the_fork_would_divide_it(job_of, mode, cards):
    shape = replace(MOE_30B, layers=110)
    job = job_of(shape, cards, ctx=16384)
    plan = job.planner([]).place(job.space.normalize(job.space.defaults | {"splitMode": mode}))
    machine = ForkMachine(Scenario(shape, cards, 16384).machine(job.model), 1)

    held = machine.vram_mib(plan.params | {"ctx": 16384}, 0)
    assert plan.params["nCpuMoe"] > 0
    assert all(0.8 < held[index] / card.total_mib < 1 for index, card in enumerate(cards))


def test_a_window_is_as_long_as_the_context_and_a_latent_cache_is_small(job_of):
    def cache_mib(shape, flags=(), **params):
        return job_of(shape, ctx=32768, flags=flags).memory.state_mib(params)

    assert cache_mib(SLIDING_27B) > 1.5 * cache_mib(SLIDING_27B, ["--swa-compress"])
    latent = replace(DENSE_8B, settings=LATENT)
    assert cache_mib(latent) / cache_mib(latent, mla=0) == (512 + 64) / (2 * 8 * 128)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("auto", "none", ("--no-mmap", "off", "on")),
        ("mmap+mlock", "auto", ("--mlock", "on", "off")),
        ("mmap+mlock", "none", ("--no-mmap", "--mlock", "on")),
    ],
)
def test_a_change_of_load_mode_is_told_in_the_forks_flags(job_of, before, after, said):
    change = job_of().wording.changes({"loadMode": before}, {"loadMode": after})["loadMode"]
    assert (change.flag, change.before, change.after) == said
