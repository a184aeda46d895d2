"""The only things that tune fetches, and only when asked: a server, and the demo's model."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from tuner.errors import TuneError
from tuner.progress import Listener
from tuner.workflows.request import Request

CONDA_FORGE = "conda-forge"
DEMO_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("llama-launch-tuner", appauthor=False)


def installs_server(request: Request) -> bool:
    return (request.server or "").partition("=")[0].lower() == CONDA_FORGE


def provide_server(request: Request, listener: Listener) -> str | None:
    """--server as a path, installing it first if it names conda-forge."""
    if not installs_server(request):
        return request.server
    from tuner.llamacpp.conda import install_server

    _, named, build = str(request.server).partition("=")
    cpu_only = request.gpus.strip().lower() == "none"
    with _writing_to_cache():
        folder = install_server(
            build if named else None, cache_folder(), listener, cpu_only=cpu_only
        )
    return str(folder)


def provide_demo_model(listener: Listener) -> Path:
    from tuner.llamacpp.convert import CHECKPOINT_FILES, convert_smollm

    model = cache_folder() / "models" / f"{DEMO_REPOSITORY.partition('/')[2]}-Q8_0.gguf"
    with _writing_to_cache():
        model.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(model.with_suffix(".lock")):
            if not model.exists():
                listener.say(f"Downloading {DEMO_REPOSITORY}")
                files = [_download(name, listener) for name in CHECKPOINT_FILES]
                listener.say(f"Writing {model}")
                partial = model.with_suffix(".partial")
                convert_smollm(*files, target=partial)
                partial.replace(model)
    return model


def _download(file_name: str, listener: Listener) -> Path:
    """Through Hugging Face's own cache, which keeps a partial download apart."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Forwarded(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            if self.total:
                listener.downloading(file_name, int(self.n), int(self.total))

    try:
        return Path(hf_hub_download(DEMO_REPOSITORY, file_name, tqdm_class=Forwarded))
    except Exception as error:  # Its errors come from three libraries.
        raise TuneError(
            f"Cannot download {DEMO_REPOSITORY}: {str(error).partition(chr(10))[0]}",
            "Check the network and run this again, or tune a model of your own with --model.",
        ) from error


@contextlib.contextmanager
def _writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TuneError(
            f"Cannot write to {cache_folder()}: {error.strerror or error}.",
            "Make room there, or set XDG_CACHE_HOME to another folder.",
        ) from error
