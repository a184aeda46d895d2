"""tune bench beside the server's own timers, and beside llama-benchy, on one real llama-server.

python benchmarks/endpoint.py LLAMA_SERVER LLAMA_BENCHY
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean, stdev
from threading import Thread

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support.command import TUNE, is_up, running, wait_until
from tuner.engines.llamacpp.flags import SERVING
from tuner.preparation.downloads import DEMO_REPOSITORY, provide_demo_model
from tuner.progress import Listener
from tuner.stats import paired_gain
from tuner.system import LOOPBACK, free_port
from tuner.workloads.prompts import check_text

PROMPT_TOKENS, GEN_TOKENS, RUNS, ROUNDS = 512, 64, 2, 6


def ours(url, log, folder):
    """Prefill and decode speed by tune bench, and by the server's log of the same requests."""
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--gen-tokens", GEN_TOKENS, "--runs", RUNS]
    argv = [*TUNE, "bench", "--url", url, "--json", *map(str, sizes)]
    (row,) = json.loads(subprocess.run(argv, cwd=folder, capture_output=True, check=True).stdout)[
        "rows"
    ]
    timers = re.findall(r"eval time =\s*([\d.]+) ms /\s*(\d+) tokens", log.read_text())[-2 * RUNS :]
    prefill = fmean(1000 * int(tokens) / float(ms) for ms, tokens in timers[::2])
    decode = fmean(1000 * (int(tokens) - 1) / float(ms) for ms, tokens in timers[1::2])
    return (row["prefill_tps"], row["decode_tps"]), (prefill, decode)


def benchys(program, url, book_url, folder):
    argv = [program, "--base-url", f"{url}/v1", "--model", DEMO_REPOSITORY, "--book-url", book_url]
    argv += ["--pp", PROMPT_TOKENS, "--tg", GEN_TOKENS, "--runs", RUNS, "--no-cache"]
    argv += ["--skip-coherence", "--format", "json", "--save-result", folder / "benchy.json"]
    subprocess.run(list(map(str, argv)), capture_output=True, check=True)
    (result,) = json.loads((folder / "benchy.json").read_text())["benchmarks"]
    return result["pp_throughput"]["mean"], result["tg_throughput"]["mean"]


def serve_book(folder):
    """Return the URL of a text on loopback. llama-benchy would download one for its prompts."""
    (folder / "book.txt").write_text(check_text() * 20)
    library = ThreadingHTTPServer(
        (LOOPBACK, 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    Thread(target=library.serve_forever, daemon=True).start()
    return f"http://{LOOPBACK}:{library.server_port}/book.txt"


def main(server, benchy, folder):
    port, log, book_url = free_port(), folder / "server.log", serve_book(folder)
    url = f"http://{LOOPBACK}:{port}"
    argv = [server, "-m", provide_demo_model(Listener()), "-c", 2048, "-np", 1, "--ignore-eos"]
    with (
        log.open("w") as output,
        running([*argv, *SERVING.address(port)], stdout=output, stderr=output),
    ):
        wait_until(lambda: is_up(port))
        rounds = [
            (*ours(url, log, folder), benchys(benchy, url, book_url, folder)) for _ in range(ROUNDS)
        ]
    for index, speed in enumerate(("prefill", "decode")):
        columns = [[tool[index] for tool in each] for each in zip(*rounds, strict=True)]
        for name, column in zip(("tune bench", "the server", "llama-benchy"), columns, strict=True):
            gain = paired_gain(list(zip(columns[0], column, strict=True)))
            ratio = f"{gain.ratio:.3f} ({gain.low:.3f} to {gain.high:.3f})"
            speeds = f"{fmean(column):.1f} ± {stdev(column):.1f}"
            print(f"{speed}, {name}: {speeds}; tune bench over it {ratio}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(*sys.argv[1:3], Path(temporary))
