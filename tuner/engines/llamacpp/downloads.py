"""A baseline's download flags, rewritten as the files that the server would load for them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.engines.llamacpp.caches import (
    DRAFT_MARKS,
    REPOSITORY,
    Cached,
    Caches,
    Generation,
    reading_files,
    url_file_name,
)
from tuner.engines.llamacpp.drafts import kind_of
from tuner.engines.llamacpp.knobs import DFLASH, MTP
from tuner.engines.llamacpp.model import read_model
from tuner.errors import BadInput
from tuner.launches.flags import Flag, Options, split_flags, words_of_flags
from tuner.records import Container

_DOWNLOAD_FLAGS = {
    *("--hf-repo", "--hf-file", "--hf-repo-draft", "--model-url", "--docker-repo", "--offline"),
    *("--mmproj-url", "--no-mmproj"),
    *("--hf-repo-v", "--hf-file-v"),  # A vocoder, which the server fetches and never loads.
}
_REPLACED_FLAGS = _DOWNLOAD_FLAGS | {"--model", "--mmproj", "--model-draft", "--hf-token"}
_MARK_OF_SPEC_TYPE = {
    MTP: "mtp-",
    **dict.fromkeys([DFLASH, "draft-dflash2", "draft-lilicorr"], "dflash-"),
    "draft-eagle3": "eagle3-",
    "draft-dspark": "dspark-",
}
_OR_RUNNING = "Or, if that server is running now, give --baseline running."


def _coder(size: str, model: str = "Qwen2.5-Coder-{}-Q8_0") -> str:
    name = model.format(size)
    return (
        f"-hf ggml-org/{name}-GGUF -hff {name.lower()}.gguf "
        "--port 8012 -ub 1024 -b 1024 --cache-reuse 256"
    )


_CODER_DRAFT = "ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF"
_CODER_DRAFT_FILE = "qwen2.5-coder-0.5b-q8_0.gguf"  # The presets name it, but no flag can.
_GPT_OSS = (
    " --port 8013 -ub 2048 -b 32768 -np 2 -c 262144"
    " --temp 1.0 --top-p 1.0 --top-k 0 --min-p 0.01 --jinja"
)
PRESETS = {
    "--embd-gemma-default": (
        "-hf ggml-org/embeddinggemma-300M-qat-q4_0-GGUF -hff embeddinggemma-300M-qat-Q4_0.gguf "
        "--port 8011 -ub 2048 -b 2048 -np 32 -c 65536 --embedding"
    ),
    "--fim-qwen-1.5b-default": _coder("1.5B"),
    "--fim-qwen-3b-default": _coder("3B"),
    "--fim-qwen-7b-default": _coder("7B"),
    "--fim-qwen-7b-spec": _coder("7B") + f" -hfd {_CODER_DRAFT}",
    "--fim-qwen-14b-spec": _coder("14B") + f" -hfd {_CODER_DRAFT}",
    "--fim-qwen-30b-default": _coder("30B", "Qwen3-Coder-{}-A3B-Instruct-Q8_0"),
    "--gpt-oss-20b-default": "-hf ggml-org/gpt-oss-20b-GGUF -hff gpt-oss-20b-mxfp4.gguf" + _GPT_OSS,
    "--gpt-oss-120b-default": "-hf ggml-org/gpt-oss-120b-GGUF" + _GPT_OSS,
    "--vision-gemma-4b-default": "-hf ggml-org/gemma-3-4b-it-qat-GGUF --port 8014 --jinja",
    "--vision-gemma-12b-default": "-hf ggml-org/gemma-3-12b-it-qat-GGUF --port 8014 --jinja",
}
"""The flags that each of the server's built-in presets stands for. Each also undoes a -c."""


def without_downloads(
    flags: Sequence[str],
    env: Mapping[str, str],
    options: Options,
    folder: Path = Path(),
    container: Container | None = None,
) -> list[str]:
    """Return flags that do the same job from the files on disk, under the same model name.

    `env`, `folder` and `container` are those that the server starts with, and the paths are as it
    sees them. Raise BadInput if a file is missing.
    """
    given = _without_presets(split_flags(flags, options), options)
    if not any(flag.option and flag.spellings & _DOWNLOAD_FLAGS for flag in given):
        return list(flags)
    values, kept = {}, []
    for flag in given:
        if not (flag.option and (names := flag.spellings & _REPLACED_FLAGS)):
            kept.append(flag)
        elif len(flag.values) != flag.arity:
            raise BadInput(
                f"The baseline's {flag.name} takes {'one value' if flag.arity else 'no value'}, "
                f"and has {len(flag.values)}.",
                "Correct it, and quote any value that has spaces.",
            )
        else:
            values[min(names)] = flag.values[0] if flag.values else flag.name
    caches = Caches(env, folder, Generation.of(options), "--offline" in values, container)
    with reading_files():
        found = _Sources(values, kept, caches, options).flags()
    if container:
        found = [w if w in flags else str(container.inside(Path(w)) or w) for w in found]
    return [*found, *words_of_flags(kept)]


def _without_presets(flags: Sequence[Flag], options: Options) -> list[Flag]:
    """Return the flags with each built-in preset written out in its place."""
    written: list[Flag] = []
    for flag in flags:
        if not (flag.option and re.search(r"can\s+download\s+weights", flag.option.text)):
            written.append(flag)
            continue
        if flag.name not in PRESETS or "--fit" not in options:  # They set other flags before --fit.
            raise BadInput(
                f"tune does not know which model and flags {flag.name} stands for in this build.",
                f"Write them out in the baseline, with -m. {_OR_RUNNING}",
            )
        written = [each for each in written if "--ctx-size" not in each.spellings]
        written += split_flags([*PRESETS[flag.name].split(), *flag.values], options)
    return written


class _Sources:
    """Where one command's model, projector and draft come from."""

    def __init__(
        self, values: Mapping[str, str], others: Sequence[Flag], caches: Caches, options: Options
    ) -> None:
        self._values = values
        self._others = others
        self._caches = caches
        self._options = options
        self._is_new = caches.generation == Generation.SIDE_FILES

    def flags(self) -> list[str]:
        """Return the plain flags for the files, and for what the server would infer from them."""
        found, name = self._model()
        draft, spec_type = self._draft(found)
        # Builds from before the router go by the file's path, however they came by it.
        if "--models-dir" not in self._options or any(self._listed("--alias")):
            name = ""
        plain = {
            "-m": found.model,
            "--mmproj": self._projector(found),
            "-md": draft,
            "--spec-type": spec_type,
            "--alias": name,
        }
        return [word for flag, value in plain.items() if value for word in (flag, str(value))]

    def _value(self, flag: str) -> str:
        return self._values.get(flag, "")

    def _listed(self, flag: str) -> list[str]:
        """Return the comma-separated values of a flag that may be repeated."""
        given = [value for each in self._others if flag in each.spellings for value in each.values]
        return [part.strip() for value in given for part in value.split(",")]

    def _model(self) -> tuple[Cached, str]:
        """Return the model's files, and the name that the server takes from their source."""
        path, file = self._value("--model"), self._value("--hf-file")
        if image := self._value("--docker-repo"):
            repo, _, tag = image.partition(":")
            name = f"{repo if '/' in repo else f'ai/{repo}'}_{tag or 'latest'}.gguf"
            return Cached(self._downloaded(name.replace("/", "_"), "-dr")), image
        if not (name := self._value("--hf-repo")):
            return Cached(self._file_or_url("--model", "--model-url")), ""
        if self._caches.generation == Generation.FLAT:
            if path:  # It is where the download goes.
                return Cached(Path(path)), ""
            found = self._cached("-hf", name, file)
            return (Cached(found.model), "") if file else (found, name)
        return self._cached("-hf", name, file if self._is_new else file or path), name

    def _projector(self, found: Cached) -> Path | None:
        is_refused = self._value("--no-mmproj").startswith("--no-")
        if is_refused and not self._is_new:  # Old builds drop the user's own projector too.
            return None
        own = self._file_or_url("--mmproj", "--mmproj-url")
        if own or is_refused or not found.projector:
            return own
        if not found.projector.exists():
            raise _not_downloaded(f"The baseline's -hf needs the projector {found.projector}")
        return found.projector

    def _draft(self, main: Cached) -> tuple[Path | None, str]:
        """Return the draft file, and the --spec-type that the server would choose for it."""
        path, name = self._value("--model-draft"), self._value("--hf-repo-draft")
        types = self._listed("--spec-type")
        marks = [mark for kind, mark in _MARK_OF_SPEC_TYPE.items() if kind in types]
        # Beside -hfd, -md is where an old build saves the draft, and a repository's file in others.
        is_local = self._caches.generation == Generation.FLAT or Path(path).is_absolute()
        if path and (is_local or not name):
            return Path(path), ""
        if not name:
            return next((main.drafts[mark] for mark in marks if mark in main.drafts), None), ""
        file = path or (_CODER_DRAFT_FILE if name == _CODER_DRAFT else "")
        if not self._is_new:
            return self._cached("-hfd", name, file).model, ""
        infers = not types and not any(each.name == "--spec-default" for each in self._others)
        wanted = () if file else DRAFT_MARKS if infers else marks
        found = self._cached("-hfd", name, file, wanted)
        if mark := next((mark for mark in wanted if mark in found.drafts), None):
            return found.drafts[mark], f"draft-{mark.removesuffix('-')}" if infers else ""
        # The server would take the type from the header of a -md file, but not of a download.
        if infers and found.model and kind_of(read_model(found.model)) in (MTP, DFLASH):
            return found.model, "none"
        return found.model, ""

    def _cached(self, flag: str, name: str, file: str, or_drafts: Sequence[str] = ()) -> Cached:
        if not (hub := REPOSITORY.fullmatch(name)):
            raise BadInput(
                f"The baseline's {flag} is not a repository's name.",
                "Write it as USER/MODEL or USER/MODEL:QUANT.",
            )
        if flag == "-hf" and self._caches.has_preset(hub["repo"]):
            raise BadInput(
                f"The baseline's -hf {name} takes its flags from the repository's preset.ini.",
                f"Write them out in the baseline, with -m. {_OR_RUNNING}",
            )
        if found := self._caches.find(hub["repo"], hub["quant"] or "", file, or_drafts=or_drafts):
            return found
        wanted = f"{file} of {name}" if file else name
        raise _not_downloaded(
            f"The baseline's {flag} needs {wanted}", self._caches.describe(hub["repo"])
        )

    def _file_or_url(self, flag: str, url_flag: str) -> Path | None:
        """Return the file that a flag names, which is also where its URL would be saved."""
        if path := self._value(flag):
            return Path(path)
        url = self._value(url_flag)
        return self._downloaded(url_file_name(url), url_flag) if url else None

    def _downloaded(self, name: str, flag: str) -> Path:
        if not (path := self._caches.flat / name).is_file():
            raise _not_downloaded(f"The baseline's {flag} needs {path}")
        return path


def _not_downloaded(need: str, detail: str = "") -> BadInput:
    return BadInput(
        f"{need}, which has not been downloaded. {detail}".strip(),
        f"Start the baseline once, without --offline, to download it. {_OR_RUNNING}",
    )
