"""Comparing what a real server does with download flags and with the files that tune finds."""

import contextlib
import functools
import re
import time

import httpx

from support.caches import write, write_flat, write_hub
from support.families import write_dense_model, write_hybrid_model, write_projector
from tuner import system
from tuner.engines.llamacpp.build import inspect_build, log_flags
from tuner.engines.llamacpp.downloads import without_downloads
from tuner.engines.llamacpp.environment import child_environment
from tuner.launchers.process import ProcessLauncher, supervised


@functools.cache
def build_of(server):
    return inspect_build([str(server)], {}, ProcessLauncher())


def tiny_files(folder):
    """Return the content of a model, its projector and a model with an MTP block."""
    files = {
        "model": write_dense_model(folder / "model", layers=1, context=512),
        "projector": write_projector(folder / "projector", layers=1, image=32),
        "mtp": write_hybrid_model(folder / "mtp", layers=4, context=512, mtp_layers=1),
    }
    return {kind: path.read_bytes() for kind, path in files.items()}


def fill_home(home):
    """Put the same repository in both of a home folder's caches, so that each build must choose."""
    content = tiny_files(home)
    models = ["tiny-Q8_0.gguf", "tiny-Q4_K_M.gguf", "tiny-BF16.gguf", "tiny-F16.gguf"]
    projectors = ["mmproj-F16.gguf", "mmproj-Q8_0.gguf", "mmproj-BF16.gguf"]
    files = dict.fromkeys(models, content["model"])
    files |= dict.fromkeys(projectors, content["projector"])
    quants = {name[5:-5]: [name, projectors[0]] for name in models}
    flat, hub = home / ".cache/llama.cpp", home / ".cache/huggingface/hub"
    write_hub(hub, files)
    write_flat(flat, files, quants | {"latest": quants["Q4_K_M"]})
    heads = dict.fromkeys(
        ["big-Q8_0.gguf", "mtp-big-Q8_0.gguf", "mtp-big-F16.gguf"], content["mtp"]
    )
    write_hub(hub, heads, "acme/heads")
    write_hub(hub, {"small-Q8_0.gguf": content["mtp"]}, "acme/whole")
    write(flat / "linked.gguf", content["model"])
    write(flat / "linked-mmproj.gguf", content["projector"])
    write(home / "own.gguf", content["model"])
    write(home / "own-mmproj.gguf", content["projector"])
    return home


@contextlib.contextmanager
def serving(server, flags, home):
    port = system.free_port()
    argv = [str(server), *flags, "-t", "1", "--no-warmup", "--port", str(port)]
    env = {name: value for name, value in child_environment({}).items() if "HF_" not in name}
    env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
    with (
        (home / "log").open("wb") as log,
        supervised([*argv, *log_flags(build_of(server))], env, log) as process,
        httpx.Client(base_url=f"http://{system.LOOPBACK}:{port}", trust_env=False) as client,
    ):
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    break
            is_alive = process.exit_code(wait_s=0.05) is None and time.monotonic() < deadline
            assert is_alive, (home / "log").read_text()[-2000:]
        yield client
        process.ask_to_stop(grace_s=5)  # Its log is written by a thread that can lag.


def job_of(server, flags, home):
    """Return what a server says of its job, and the files and drafters that its log names."""
    with serving(server, flags, home) as client:
        props, listed = client.get("/props").json(), client.get("/v1/models").json()
    log = (home / "log").read_text(errors="replace")
    keys = ["model_path", "model_alias", "modalities", "total_slots", "default_generation_settings"]
    return {key: props.get(key) for key in keys} | {
        "id": listed["data"][0]["id"],
        "projector": re.findall(r"loaded multimodal model, '(.*)'", log),
        "draft": sorted(set(re.findall(r"loading draft model '(.*)'", log))),
        "drafters": re.findall(r"adding speculative implementation '(.*)'", log),
        "batches": re.findall(r"n_u?batch += (\d+)", log),
    }


def same_job(server, line, home):
    """Return the job of a command line, having checked that its plain flags do the same."""
    flags = [*line.format(home=home).split(), "--offline"]
    plain = without_downloads(flags, {"HOME": str(home)}, build_of(server).options)
    job = job_of(server, flags, home)

    assert not [word for word in plain if re.match("-hf|-m+u|--offline|--.*-default", word)]
    assert job_of(server, plain, home) == job
    return job
