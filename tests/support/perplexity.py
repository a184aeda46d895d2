"""Quantizations of a real model, as tune and llama-perplexity each measure them."""

import json
import re
import subprocess

from support.command import run_tune
from support.servers import conda_server
from support.source_build import real_moe, source_server

KINDS = ("Q8_0", "Q4_0", "Q2_K")


def by_tune(run):
    """Return tune's rows for the kinds, and the name of the file that it recommends."""
    models = [word for kind in KINDS for word in ("--model", real_moe(kind))]
    done = run_tune(
        *(*models, "--reference", real_moe("F16"), "--server", source_server(), "--out", run),
        *("--gpus", "none", "--ctx", 256, "--prompt-tokens", 64, "--gen-tokens", 16),
        *("--trials", 0, "--time", "1s", "--json"),
        timeout_s=1800,
    )
    (group,) = json.loads(done.stdout)["quantizations"]
    return group["files"], group["recommended"]


def by_llama_perplexity(run):
    """Return each kind's mean KL divergence, its standard error and the share of same top tokens.

    The text is the run's own. The program wants two chunks of it, though it is to score one.
    """
    text, logits = run.with_name("text.txt"), run.with_name("logits.bin")
    text.write_text(2 * f"{(run / 'check.txt').read_text()}\n\n")

    def output(kind, *more):
        program = conda_server("9222").with_name("llama-perplexity")
        common = ["-f", text, "-c", "512", "--chunks", "1", "--kl-divergence-base", logits]
        command = [program, "-m", real_moe(kind), *common, *more]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    output("F16")
    pattern = re.compile(r"Mean +KLD: +(\S+) ± +(\S+).*Same top p: +(\S+)", re.DOTALL)
    found = (pattern.search(output(kind, "--kl-divergence")).groups() for kind in KINDS)
    return [(float(kl), float(error), float(top) / 100) for kl, error, top in found]
