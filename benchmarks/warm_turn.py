"""A warm turn's time to its first token, by tune, tune bench and llama-benchy.

python benchmarks/warm_turn.py LLAMA_SERVER LLAMA_BENCHY
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from endpoint import serve_book  # isort: skip

from support.command import TUNE
from support.live import live
from tuner.preparation.downloads import DEMO_REPOSITORY, provide_demo_model
from tuner.progress import Listener
from tuner.stats import paired_gain

CACHED_TOKENS, PROMPT_TOKENS, GEN_TOKENS, ROUNDS = 1024, 256, 16, 6
SIZES = ["--cached-tokens", CACHED_TOKENS, "--prompt-tokens", PROMPT_TOKENS]
SIZES += ["--gen-tokens", GEN_TOKENS]


def output_of(folder, *argv):
    return subprocess.run(list(map(str, argv)), cwd=folder, capture_output=True, check=True).stdout


def one_round(server, benchy, book_url, folder):
    """Return each tool's mean time in seconds. The last two measure the command that tune timed."""
    job = ["--model", provide_demo_model(Listener()), "--server", server, "--ctx", "2k", *SIZES]
    tuned = output_of(folder, *TUNE, *job, "--trials", 0, "--time", "1s", "--json")
    (final,) = json.loads(tuned)["finals"]
    with live([*final["command"], "--ignore-eos"]) as (_, http):
        benched = output_of(folder, *TUNE, "bench", "--url", http.base_url, *SIZES, "--json")
        output_of(
            *(folder, benchy, "--base-url", http.base_url.join("v1"), "--model", DEMO_REPOSITORY),
            *("--depth", CACHED_TOKENS, "--pp", PROMPT_TOKENS, "--tg", GEN_TOKENS),
            *("--enable-prefix-caching", "--book-url", book_url, "--skip-coherence"),
            *("--format", "json", "--save-result", "benchy.json"),
        )
    theirs = json.loads((folder / "benchy.json").read_text())["benchmarks"][-1]
    assert not theirs["is_context_prefill_phase"]
    (row,) = json.loads(benched)["rows"]
    return final["ttft_s"], row["ttft_s"], theirs["e2e_ttft"]["mean"] / 1000


def main(server, benchy, folder):
    book_url = serve_book(folder)
    rounds = [one_round(server, benchy, book_url, folder) for _ in range(ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    for name, column in zip(("tune", "tune bench", "llama-benchy"), columns, strict=True):
        gain = paired_gain(list(zip(column, columns[-1], strict=True)))
        ratio = f"{gain.ratio:.2f} ({gain.low:.2f} to {gain.high:.2f})"
        print(f"{name}: {fmean(column):.3f} ± {stdev(column):.3f} s; over llama-benchy {ratio}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(*sys.argv[1:3], Path(temporary))
