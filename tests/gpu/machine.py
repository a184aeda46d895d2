"""The machine under test, and runs of tune on it through its command line and run folder."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil
import pynvml

from gpu import models
from gpu.card import MIB, Card
from support.command import TUNE, final_in, trials_in
from tuner.launchers.process import capture

_POLL_S = 0.02
_STOP_S = 5
_SOFTWARE_SLOWDOWN = 5
_BUFFER = re.compile(r"(\S+)\s+(model|KV|compute) buffer size =\s*([\d.]+) MiB")


@dataclass
class Run:
    name: str
    folder: Path
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    ending: str = "ended by itself"
    readings: list = field(default_factory=list)
    """The seconds and the card's used MiB, at each change."""

    @property
    def trials(self):
        return trials_in(self.folder)

    @property
    def final(self):
        return final_in(self.folder) if (self.folder / "final.json").exists() else None

    def first(self, wanted, description):
        """Return the first such trial, or fail with the story of the run."""
        trial = next(filter(wanted, self.trials), None)
        assert trial, self.explain(f"No trial {description}.")
        return trial

    def logged_mib(self, trial, device):
        """Return the size of a device's buffers in a trial's log. One may be reserved twice."""
        log = (self.folder / "logs" / f"{trial['id']:04d}.log").read_text(errors="replace")
        log = log.partition("the log of an earlier try")[0]
        sizes = {kind: float(mib) for name, kind, mib in _BUFFER.findall(log) if name == device}
        return sum(sizes.values())

    def explain(self, job):
        lines = [job, f"tune {self.ending}. Its files are in the report, under {self.name}/."]
        for trial in self.trials:
            used = [peak["own"] for peak in trial["vram"]]
            lines.append(
                f"  {trial['id']} {trial['phase']} {trial['params']}: {trial['status']}, "
                f"{used} MiB, {trial['duration_s']:.0f} s. {trial['cause'] or ''}"
            )
        return "\n".join([*lines, "It last said:", *self.stderr.splitlines()[-6:]])


class Machine:
    def __init__(self, server, env, scratch, report, patience):
        self.server, self.scratch, self.report = server, scratch, report
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")} | env
        self.is_software = False
        self.gpus = []
        self.card = None
        self.why_no_card = ""
        self._patience = patience
        self._deadline = time.monotonic()

    def allow(self, seconds):
        """Add to the time that may be used. What one check saves is left for the next."""
        self._deadline += seconds * self._patience * (_SOFTWARE_SLOWDOWN if self.is_software else 1)

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def discover(self):
        """Find the GPUs that tune would use. The checks use the first, unless they need two."""
        _, listing = capture([str(self.server), "--list-devices"], self.env, self.seconds_left)
        self.report.write("hardware/list-devices.txt", listing)
        plan = self.dry_run("hardware")
        self.gpus = plan["hardware"]["gpus"]
        assert self.gpus, f"{self.server} sees no GPU. It says:\n{listing}"
        self.env |= (plan["candidates"] + plan["ruled_out"])[0]["env"]  # It pins their names.
        self.is_software = "llvmpipe" in self.device["description"]
        self.card, self.why_no_card = self._open_card()
        self.report.note(f"llama-server {plan['server']['version']}")
        if driver := plan["hardware"]["driver"]:
            self.report.note(f"NVIDIA driver {driver}")
        for gpu in self.gpus:
            self.report.note("{name}: {description}, {free_mib} MiB free".format(**gpu["device"]))

    def _open_card(self):
        """Return the first GPU as NVML has it, or else the reason why it cannot be had."""
        gpu = self.gpus[0]
        if gpu["unified"]:
            return None, f"{self.device['description']} has no memory of its own"
        if not str(gpu["card"]).startswith(("GPU-", "MIG-")):
            return None, f"tune found no NVIDIA card behind {self.device['description']}"
        try:
            (card := Card(gpu["card"])).used_mib()
        except pynvml.NVMLError as error:
            return None, f"NVML cannot read the card: {error}"
        return card, ""

    @property
    def device(self):
        return self.gpus[0]["device"]

    @cached_property
    def dense(self):
        return self._model("dense", models.SMALL_DENSE if self.is_software else models.DENSE, 0.4)

    @cached_property
    def moe(self):
        return self._model("moe", models.SMALL_MOE if self.is_software else models.MOE, 0.7)

    def _model(self, name, shape, share_of_card):
        ram_mib = psutil.virtual_memory().available / MIB
        shape = shape.within(min(share_of_card * self.device["free_mib"], ram_mib / 3))
        assert shutil.disk_usage(self.scratch).free / MIB > shape.size_mib + 100, (
            f"{self.scratch.parent} has no room for {shape.size_mib:.0f} MiB. Set TMPDIR."
        )
        self.report.note(f"{name}.gguf: {shape.size_mib:.0f} MiB, {shape}")
        return models.write_model(self.scratch / f"{name}.gguf", shape)

    def dry_run(self, name, env=None):
        model = models.write_model(self.scratch / "small.gguf", models.SMALL_DENSE)
        run = self._run(name, ["--model", model, "--ctx", 256, "--dry-run", "--json"], env)
        assert run.exit_code == 0, run.explain(f"A dry run failed. {run.stdout[-500:]}")
        return json.loads(run.stdout)

    def tune(self, name, model, *options, until=None, env=None):
        """Run tune on the first GPU, and stop it at the first trial for which `until` is true.

        `options` come last, and so override the ones here.
        """
        words = ["--model", model, "--gpus", self.device["name"], "--seed", 1]
        if self.is_software:
            words += ["--ctx", 256, "--prompt-tokens", 32, "--gen-tokens", 4, "--allow-busy"]
        else:
            words += ["--ctx", 4096, "--prompt-tokens", 1024, "--gen-tokens", 32]
        if until:  # A stated limit spares the boot that measures the noise floor.
            words += ["--max-kl", 0.1]
        return self._run(name, [*words, "--out", self.scratch / name, *options], env, until)

    def _run(self, name, words, env, until=None):
        run = Run(name, self.scratch / name)
        argv = [str(word) for word in (*TUNE, "--server", self.server, *words)]
        out, err = self.scratch / f"{name}.out", self.scratch / f"{name}.err"
        with self.card.released_after() if self.card else contextlib.nullcontext():
            with out.open("w") as stdout, err.open("w") as stderr:
                print("$ tune", shlex.join(argv[len(TUNE) :]), file=stderr, flush=True)
                process = subprocess.Popen(
                    argv, env=self.env | (env or {}), stdout=stdout, stderr=stderr
                )
            try:
                self._watch(process, run, until)
            finally:
                run.exit_code = _stop(process)
                run.stdout, run.stderr = (path.read_text(errors="replace") for path in (out, err))
                self.report.keep(run)
        return run

    def _watch(self, process, run, until):
        started, trials, size_seen = time.monotonic(), run.folder / "trials.jsonl", 0
        while process.poll() is None:
            if self.card:
                used_mib = self.card.used_mib()
                if not run.readings or used_mib != run.readings[-1][1]:
                    run.readings.append((time.monotonic() - started, used_mib))
            if until and trials.exists() and (size := trials.stat().st_size) > size_seen:
                size_seen = size
                if any(map(until, run.trials)):
                    run.ending = "was stopped once it had the trial that was waited for"
                    return
            if self.seconds_left < 0:
                run.ending = f"was stopped after {time.monotonic() - started:.0f} s, out of time"
                return
            time.sleep(_POLL_S)
        run.ending = f"exited with status {process.returncode}"


def _stop(process):
    """End tune, and return its exit code. Its guard ends the server even after a kill."""
    process.terminate()
    try:
        return process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()
