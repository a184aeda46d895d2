"""A simulated vLLM on two 32 GB cards, shaped like a report of 11.7 tok/s from a 27B hybrid model.

The report gives only the baseline's speeds. The rest follows what others have published for these
cards: 29 tok/s with graphs on one, 45 with MTP, and garbage at full speed with graphs across two.
"""

import json
import math
from pathlib import Path

from simulation.conditions import Conditions
from simulation.executor import LOAD_S, SimulatedExecutor
from simulation.job import SETTINGS, hardware_with
from simulation.machine import Card
from tuner.engines import engine_named
from tuner.engines.base import Build, Symptom
from tuner.engines.vllm.knobs import DEFAULTS, devices_used, is_compiled
from tuner.engines.vllm.options import parse_help
from tuner.gpu.memory import Limits
from tuner.launchers.process import ProcessLauncher
from tuner.progress import Listener
from tuner.records import Failure, JobSpec, Launch, Manifest, Server, Stage, Status, Worker
from tuner.search.confirm import choose_final
from tuner.search.job import TuningJob
from tuner.search.loop import search
from tuner.space.files import load_preset
from tuner.workloads.tasks import Validation

ENGINE = engine_named("vLLM")
HELP = Path(__file__).parents[2] / "tests" / "data" / "vllm" / "help.txt"
BASELINE = "--enforce-eager -tp 2 --gpu-memory-utilization 0.7 --block-size 64"
CTX, TOTAL_MIB, WEIGHTS_MIB = 32768, 32656, 18500
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"]
    * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262144,
    "quantization_config": {"quant_method": "gptq"},
}
_START_S, _COMPILE_S, _CAPTURE_S = 90, 200, 30
_MTP_GAINS = {1: 1.35, 3: 1.55, 5: 1.45}


class TwoCards:
    """The truth about the machine, which the search sees only through its trials."""

    def __init__(self):
        self.cards = (Card("Intel Arc Pro B70", TOTAL_MIB, 580, backend="XPU"),) * 2

    def decode_tps(self, params, depth=0):
        p = DEFAULTS | params
        step_ms = 34.6 / p["tp"] + 4 * (p["tp"] - 1) + 1.5 * (p["pp"] - 1)
        if not is_compiled(p):  # The host cannot start the kernels any faster.
            step_ms = 85.5 if p["tp"] > 1 else 76
        elif p["optLevel"] == 1:
            step_ms *= 1.25
        gain = _MTP_GAINS[p["specTokens"]] if p["specMethod"] == "mtp" else 1
        gain *= 0.95 if p["specMethod"] == "ngram" else 1
        gain *= 1.06 if p["kvDtype"] == "fp8" else 1
        gain *= 0.9 if p["attention"] != "auto" else 1
        return 1000 * gain / step_ms

    def prefill_tps(self, params):
        p = DEFAULTS | params
        return 1700 * (1.59 if p["tp"] > 1 else 1) * (p["batchTokens"] / 2048) ** 0.04

    def accepts_drafts(self, params):
        return params.get("specMethod") == "mtp"

    def kl(self, params):
        return 0.3 if params.get("kvDtype") == "fp8" else 0.002

    def gives_garbage(self, params):
        return is_compiled(params) and devices_used(params) > 1

    def vram_mib(self, params, depth):
        return dict.fromkeys(range(devices_used(params)), params["gpuUtil"] * TOTAL_MIB + 450)

    def start_log(self, params):
        """Return what vLLM would log about memory, in the words of its source."""
        p, ways = DEFAULTS | params, devices_used(params)
        working = (
            1500 + 900 * is_compiled(p) + p["batchTokens"] / 8 + 600 * ("specMethod" in params)
        )
        cache = p["gpuUtil"] * TOTAL_MIB - WEIGHTS_MIB / ways - working
        needed = (p.get("ctx", CTX) / (32 if p["kvDtype"] == "fp8" else 16) + 200) / ways
        blocks = int(cache * ways / 50)
        log = f"Model loading took {WEIGHTS_MIB / ways / 1024:.2f} GiB memory\n"
        log += f"Available KV cache memory: {cache / 1024:.2f} GiB\n"
        if needed > cache:
            log += "ValueError: To serve at least one request with the model's max seq len, "
            return f"{log}({needed / 1024:.2f} GiB KV cache is needed"
        log += f"Maximum concurrency for {CTX:,} tokens per request: {cache / needed:.2f}x\n"
        if is_compiled(p) and p["maxSeqs"] > blocks:
            log += f"ValueError: max_num_seqs ({p['maxSeqs']}) exceeds available Mamba cache blocks"
        return log


class _Executor(SimulatedExecutor):
    def __init__(self, job, machine, conditions):
        super().__init__(job, machine, {Worker(): conditions})
        self._compiled = set()

    def _play(self, params, request, luck, found):
        engine, log, boot_s = self.job.engine, self._machine.start_log(params), _START_S
        if is_compiled(params):
            key = frozenset(item for item in params.items() if item[0] != "gpuUtil")
            boot_s += _CAPTURE_S + (0 if key in self._compiled else _COMPILE_S)
            self._compiled.add(key)
        self.clock_s += boot_s - LOAD_S
        found["buffers_mib"] = engine.read_buffers(log).mib
        if "Error" in log:
            self._reach(params, 0, Stage.LOAD, found)
            exited = Failure(status=Status.CRASHED, cause="the server exited")
            return dict(engine.diagnose(Symptom(exited, 1, Stage.LOAD, found["vram"]), params, log))
        ending = super()._play(params, request, luck, found)
        found["boot_s"] = boot_s
        return ending

    def _check(self, params, task, luck, found):
        ending = super()._check(params, task, luck, found)
        if not ending and isinstance(task, Validation) and self._machine.gives_garbage(params):
            refused = self.job.engine.traits(params).blamed_for_garbage
            return {"status": Status.BAD_OUTPUT, "cause": "garbage", "refused": refused}
        return ending


def simulate(folder, seed, noise=0.01):
    """Play a whole run, with a sparse model in the folder. Return its outcome and its executor."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(WEIGHTS_MIB * 2**20)
    machine = TwoCards()
    job = _job(ENGINE.read_model(folder), machine, seed)
    executor = _Executor(job, machine, Conditions(seed, noise))
    search(job, executor)
    return choose_final(job, executor), executor


def _job(model, machine, seed):
    server = Server(command=["vllm", "serve"], version="0", fingerprint="0", engine="vLLM")
    build = Build(server, parse_help(HELP.read_text()), ProcessLauncher())
    theirs = ENGINE.sort_fixed_flags(BASELINE.split(), build.options, Listener()).pins
    baseline = {name: knob.values[0] for name, knob in theirs.items()}
    sizes = {"ctx": CTX, "prompt_tokens": 4096, "gen_tokens": 128}
    spec = JobSpec(name="27B", path=str(model.path), fingerprint="0", **sizes)
    manifest = Manifest(
        created="",
        request=SETTINGS.model_copy(update={"seed": seed, "baseline": baseline}),
        jobs=[spec],
        launch=Launch(flags=[], serving_flags=[], env={}, unset_env=[]),
        server=server,
        hardware=hardware_with(machine.cards),
    )
    knobs = ENGINE.complete_knobs(load_preset("multi-gpu", ENGINE.KNOBS), theirs, spec)
    limits = Limits([TOTAL_MIB] * 2, [True] * 2, SETTINGS.headroom_mib, None, lambda: math.inf)
    return TuningJob(ENGINE.JOB(build, manifest, spec, model, knobs, limits, Listener()))
