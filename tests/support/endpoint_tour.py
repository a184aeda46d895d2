"""Start a run's exported script, use its server as a trial would, and print what was seen.

It is a program, so that it can run inside a test's network namespace.
"""

import contextlib
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import psutil

from support.command import wait_until
from tuner import system
from tuner.engines import engine_of
from tuner.launchers.process import ProcessLauncher
from tuner.records import Prompt, Stage
from tuner.store.stored import read_run
from tuner.workloads.endpoint import Address, CompletionRequest
from tuner.workloads.requests import Deadlines, Requests

_PATIENCE_S = 900


def tour(endpoint):
    requests = Requests(endpoint, Deadlines(_PATIENCE_S), lambda _: None)
    prompt = endpoint.tokenize("The quick brown fox jumps over it. " * 30, add_special=True)[:140]
    ask = CompletionRequest(prompt, 8)
    answers = [requests.generate(each, Stage.DECODE) for each in (ask, ask.again(), ask)]
    likeliest = requests.generate(CompletionRequest(prompt, 1, True, top_tokens=5), Stage.CHECK)
    chat = Prompt(kind="chat", messages=[{"role": "user", "content": "Say hello."}])
    return {
        "identity": endpoint.identity().model_dump(),
        "fault": endpoint.completion_fault(),
        "chat": endpoint.apply_template(chat),
        "timings": [asdict(answer.timings) for answer in answers],
        "tokens": answers[0].tokens,
        "logprobs": list(likeliest.top_logprobs.values()),
        "slots": [is_busy for is_busy, _ in endpoint.slots()],
    }


@contextlib.contextmanager
def serving(engine, argv, env):
    """Yield the endpoint and the processes of a server, once it is ready."""
    port = system.free_port()
    address = Address(f"http://{system.LOOPBACK}:{port}")
    with (
        tempfile.TemporaryFile() as log,
        ProcessLauncher().start([*argv, "--port", str(port)], env, log) as server,
        contextlib.closing(engine.connect(address, _PATIENCE_S)) as endpoint,
    ):
        wait_until(lambda: server.exit_code() or endpoint.health(1) == 200, _PATIENCE_S)
        yield endpoint, server
        server.ask_to_stop(15)


def main(run, script):
    with serving(engine_of(read_run(run).manifest), [script], os.environ) as (endpoint, server):
        seen = tour(endpoint)
        sockets = (each for pid in server.pids() for each in psutil.Process(pid).net_connections())
        seen["hosts"] = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
