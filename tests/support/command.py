"""Running `tune` as a user does, and reading what it leaves."""

import contextlib
import json
import os
import subprocess
import sys
import time

import httpx
import psutil

from support.forked import run_forked
from tuner import exports
from tuner.system import free_port

TUNE = [sys.executable, "-m", "tuner"]
FORMATS = [name for name in exports.FORMATS if name not in ("compose", "quadlet")]
"""The formats that a run without a container is exported in."""


def run_tune(*arguments, env=None, cwd=None, expect=0, timeout_s=300):
    done = run_forked([str(word) for word in arguments], os.environ | (env or {}), cwd, timeout_s)
    assert done.returncode in (expect if isinstance(expect, tuple) else [expect]), done
    assert "Traceback" not in done.stderr
    return done


@contextlib.contextmanager
def running(argv, env=None, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    argv = [str(word) for word in argv]
    with subprocess.Popen(argv, env=os.environ | (env or {}), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_lines(path):
    """The whole lines of a JSON Lines file, which may be in the middle of a write."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def trials_in(run):
    return read_lines(run / "trials.jsonl")


def final_in(run, name="final.json"):
    return json.loads((run / name).read_text())


def printed_command(stdout):
    return stdout.partition("FINAL command:\n")[2].splitlines()[0]


def is_up(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(
            f"http://127.0.0.1:{port}/health", trust_env=False, verify=False
        ).is_success
    return False


def answer_of(shell_line, prompt="Hello", env=None):
    """Start a pasted command, and return the completion that it gives."""
    port = free_port()
    with (
        running(["sh", "-c", f"exec {shell_line} --port {port}"], env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http,
    ):

        def is_ready():
            assert server.poll() is None, "the command did not start"
            return is_up(port)

        wait_until(is_ready, 120)
        request = {"prompt": prompt, "n_predict": 8, "ignore_eos": True, "temperature": 0}
        return http.post("/completion", json=request).raise_for_status().json()


def answer_of_preset(program, preset, name):
    """The completion that a router gives from that section, and the arguments of its server."""
    port = free_port()
    with (
        running([program, "--models-preset", preset, "--port", port]) as router,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        wait_until(lambda: is_up(port))
        request = {"model": name, "prompt": "Hi", "n_predict": 8, "ignore_eos": True}
        answer = http.post("/completion", json=request).json()
        (model,) = [each for each in http.get("/models").json()["data"] if each["id"] == name]
        router.terminate()
        router.wait()
    return answer, model["status"]["args"]


def tune_on_cpu(server, model, run, *more, knobs="", expect=0, fixed=()):
    (space := run.with_suffix(".yaml")).write_text(f"knobs: {{{knobs}}}")
    arguments = ["--model", model, "--server", server, "--out", run, "--space", space]
    sizes = ["--ctx", 256, "--gen-tokens", 32, "--gpus", "none"]
    return run_tune(*arguments, *sizes, *more, "--", "-t", 1, *fixed, expect=expect)


def script_with(text, folder, name="start.sh"):
    (script := folder / name).write_text(text)
    script.chmod(0o755)
    return script
