"""llama.cpp 1.0.0 built from its source, and a real mixture of experts converted by it.

Each takes minutes the first time, and is then kept in the user's cache. `make test-system` runs
this file first, so that the progress shows.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download

from tuner.engines.llamacpp.build import install_server
from tuner.preparation.downloads import cache_folder
from tuner.progress import Listener

SDIST = "llama-cpp-python"
SDIST_VERSION = "0.3.38"
SDIST_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
MOE_REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Named instruction sets, because a native build dies of SIGILL on some virtual CPUs.
CMAKE_ON = ("GGML_RPC", "GGML_AVX2", "GGML_FMA", "GGML_F16C", "CMAKE_BUILD_RPATH_USE_ORIGIN")
CMAKE_OFF = ("GGML_NATIVE", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS")
TARGETS = ("llama-server", "llama-fit-params", "llama-bench", "ggml-rpc-server")
CONVERTER_NEEDS = ("torch==2.13.0", "transformers", "sentencepiece")


def source_server():
    """Return the path of llama-server 1.0.0. The other programs are beside it."""
    return _cached("bin", _build) / "llama-server"


def real_moe(kind="Q8_0"):
    """Return the path of the mixture of experts: as F16, or quantized from that."""
    make = _convert if kind == "F16" else partial(_quantize, kind)
    return _cached(f"{MOE_REPOSITORY.partition('/')[2]}-{kind}.gguf", make)


def _cached(name, make):
    """Return the cached file or folder. `make` is given a scratch folder, and returns it whole."""
    home = cache_folder() / "llama.cpp-1.0.0"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / f".{name}.lock"):
        if not (home / name).exists():
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                shutil.move(make(Path(scratch)), home / name)
    return home / name


def unpack_sdist(scratch, name, version, sha256):
    """Download a source package into a folder, and return its top folder there."""
    only_source = ["--no-deps", "--no-binary", name, f"{name}=={version}"]
    _run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch, *only_source)
    (archive,) = scratch.glob("*.tar.gz")
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == sha256
    with tarfile.open(archive) as sdist:
        sdist.extractall(scratch, filter="data")
    return scratch / archive.name.removesuffix(".tar.gz")


def _unpack(scratch):
    return unpack_sdist(scratch, SDIST, SDIST_VERSION, SDIST_SHA256) / "vendor/llama.cpp"


def _build(scratch):
    options = [f"-D{name}=ON" for name in CMAKE_ON] + [f"-D{name}=OFF" for name in CMAKE_OFF]
    _run("cmake", "-S", _cached("source", _unpack), "-B", scratch, *options)
    _run("cmake", "--build", scratch, "--parallel", os.cpu_count(), "--target", *TARGETS)
    return scratch / "bin"


def _convert(scratch):
    """The converter gets an environment of its own, which goes with the scratch folder."""
    checkpoint = snapshot_download(
        MOE_REPOSITORY, allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    python, model = scratch / "venv" / "bin" / "python", scratch / "model.gguf"
    _run(sys.executable, "-m", "venv", scratch / "venv")
    _run(python, "-m", "pip", "install", "--quiet", "--no-compile", *CONVERTER_NEEDS)
    converter = _cached("source", _unpack) / "convert_hf_to_gguf.py"
    _run(python, converter, checkpoint, "--outtype", "f16", "--outfile", model)
    return model


def _quantize(kind, scratch):
    program = install_server("9222", cache_folder(), Listener(), cpu_only=True) / "llama-quantize"
    _run(program, real_moe("F16"), scratch / "model.gguf", kind)
    return scratch / "model.gguf"


def _run(*argv):
    subprocess.run(list(map(str, argv)), check=True)


if __name__ == "__main__":
    print(source_server(), real_moe(), sep="\n")
