"""What llama.cpp has already downloaded, and which of a repository's files it would load.

huggingface_hub's look-ups do not fit: they need a file's name, ignore LLAMA_CACHE, and give up on a
whole repository for one broken link.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path, PurePosixPath

from tuner import system
from tuner.engines.llamacpp.knobs import DFLASH
from tuner.errors import BadInput, did_you_mean
from tuner.launches.flags import Options
from tuner.records import Container
from tuner.text import read_text
from tuner.units import MIB

REPOSITORY = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]*))?", re.ASCII)
SHARD = re.compile(r"-(?P<number>\d{5})-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
DRAFT_MARKS = ("mtp-", "dspark-", "dflash-", "eagle3-")
"""What the names of draft side files contain, in llama.cpp's order of preference."""
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_HUB_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}
_MOST_LISTED = 12


class Generation(IntEnum):
    """The ways in which builds have downloaded models, oldest first."""

    FLAT = 1
    """Into one folder of llama.cpp's own, as in builds 6191 and 8224."""
    HUB = 2
    """Into Hugging Face's cache, as in build 9222."""
    SIDE_FILES = 3
    """The same, with a side file for each kind of draft, as in 1.0.0."""

    @classmethod
    def of(cls, options: Options) -> "Generation":
        """Return a build's generation, going by the flags that arrived at about the same time."""
        if "--spec-type" in options and DFLASH in options["--spec-type"].choices:
            return cls.SIDE_FILES
        return cls.HUB if "--spec-draft-hf" in options else cls.FLAT


@dataclass(frozen=True)
class Cached:
    """The files that go with one quant of a repository."""

    model: Path | None
    projector: Path | None = None
    """In the flat cache, this can be a file that the repository has and the disk lacks."""
    drafts: Mapping[str, Path] = field(default_factory=dict)
    """The draft side files, by their mark, in the order of DRAFT_MARKS."""


@dataclass(frozen=True)
class Caches:
    """The download folders of a server that has these variables and starts in `folder`."""

    env: Mapping[str, str]
    folder: Path = Path()
    generation: Generation = Generation.SIDE_FILES
    offline: bool = False
    container: Container | None = None

    @property
    def flat(self) -> Path:
        """The folder of all downloads on old builds, and of those from a URL on every build."""
        return self._outside(self._flat)

    @property
    def _flat(self) -> Path:
        if own := self.env.get("LLAMA_CACHE"):
            return (self.folder / own).absolute()
        if sys.platform == "darwin":
            return self._home / "Library/Caches/llama.cpp"
        base = self.env.get("LOCALAPPDATA" if system.WINDOWS else "XDG_CACHE_HOME")
        return (self.folder / (base or self._home / ".cache") / "llama.cpp").absolute()

    @property
    def hubs(self) -> list[Path]:
        """The folders in Hugging Face's layout: LLAMA_CACHE if it is set, then the usual one."""
        named = [
            (self.folder / base / inner).absolute()
            for name, inner in _HUB_VARIABLES.items()
            if (base := self.env.get(name))
        ]
        usual = self._outside(named[0] if named else self._home / ".cache/huggingface/hub")
        return [self.flat, usual] if self.env.get("LLAMA_CACHE") else [usual]

    def _outside(self, folder: Path) -> Path:
        """Return where tune finds a folder of the server's, or a phrase if it is not mounted."""
        if not self.container:
            return folder
        return self.container.outside(folder) or Path(f"the container's {folder} (not mounted)")

    @property
    def _home(self) -> Path:
        return Path(self.env.get("USERPROFILE" if system.WINDOWS else "HOME") or Path.home())

    def find(
        self, repo: str, quant: str = "", file: str = "", *, or_drafts: Sequence[str] = ()
    ) -> Cached | None:
        """Return the files for a quant or a named file, looking first where the build would.

        A side file with one of the marks in `or_drafts` is enough, without a model.
        """
        found = [self._choose(snapshot, quant, file) for snapshot in self._snapshots(repo)]
        found = [each for each in found if each.model or each.drafts.keys() & set(or_drafts)]
        if found and self.generation > Generation.FLAT:
            return found[0]
        return self._find_flat(repo, quant, file) or next(iter(found), None)

    def has_preset(self, repo: str) -> bool:
        """Return True if the repository came with a preset.ini, which -hf would obey."""
        in_hub = [snapshot / "preset.ini" for snapshot in self._snapshots(repo)[:1]]
        return any(path.exists() for path in [*in_hub, self._flat_file(repo, "preset.ini")])

    def describe(self, repo: str) -> str:
        """Return sentences that say what is cached of a repository, or else where tune looked."""
        files = {name for snapshot in self._snapshots(repo) for name in _files_in(snapshot)}
        files |= {model for model, _ in self._manifests(repo).values()}
        if models := sorted(filter(self._is_model, files)):
            return f"Of {repo}, the cache has {listing(models)}."
        if any(name.endswith(".safetensors") for name in files):
            return f"Of {repo}, the cache has only safetensors, which llama.cpp cannot load."
        known = [
            path.name.removeprefix("models--").replace("--", "/")
            for hub in self.hubs
            for path in hub.glob("models--*")
        ]
        places = " or ".join(dict.fromkeys(map(str, [*self.hubs, self.flat])))
        hint = did_you_mean(repo, set(known) - {repo})
        return f"No model of {repo} is in {places}. {hint}".strip()

    def _snapshots(self, repo: str) -> list[Path]:
        """Return the cached revisions: that of the main branch, then the others, newest first."""
        snapshots = []
        for hub in self.hubs:
            home = hub / f"models--{repo.replace('/', '--')}"
            if (home / "snapshots").is_dir():
                ref = home / "refs/main"
                main = read_text(ref, MIB).strip() if ref.is_file() else ""
                revisions = filter(Path.is_dir, (home / "snapshots").iterdir())
                snapshots += sorted(revisions, key=lambda r: (r.name != main, -r.stat().st_mtime))
        return snapshots

    def _choose(self, snapshot: Path, quant: str, file: str) -> Cached:
        """Return the files of one revision that the server would take.

        Of equally good files it takes the first. The Hub lists them by name, but with --offline
        the order is the file system's.
        """
        files = list(_files_in(snapshot)) if self.offline else sorted(_files_in(snapshot))
        if file and file not in files:
            return Cached(None)
        model = file or self._best_model(files, quant)
        projector = model and _best_side_file(files, model, "mmproj", "")
        draft_quant = quant if self.generation == Generation.SIDE_FILES else ""
        drafts = {mark: _best_side_file(files, model, mark, draft_quant) for mark in self._marks}
        return Cached(
            snapshot / model if model else None,
            snapshot / projector if projector else None,
            {mark: snapshot / name for mark, name in drafts.items() if name},
        )

    @property
    def _marks(self) -> Sequence[str]:
        return DRAFT_MARKS if self.generation == Generation.SIDE_FILES else DRAFT_MARKS[:1]

    def _is_model(self, file: str) -> bool:
        """Return True for a GGUF file that is neither a side file nor a later shard."""
        name, shard = PurePosixPath(file).name, SHARD.search(file)
        is_side_file = any(mark in name for mark in ("mmproj", "imatrix", *self._marks))
        is_later_shard = shard and int(shard["number"]) != 1
        return name.endswith(".gguf") and not (is_side_file or is_later_shard)

    def _best_model(self, files: Sequence[str], quant: str) -> str:
        """Return the first model of the quant, or "". With no quant, any model will do."""
        models = list(filter(self._is_model, files))
        start = "" if self.generation == Generation.HUB else "(^|[-./])"  # There F16 finds BF16.
        for wanted in [quant] if quant else _DEFAULT_QUANTS:
            for model in models:
                if re.search(f"{start}{re.escape(wanted)}[.-]", model, re.IGNORECASE):
                    return model
        return models[0] if models and not quant else ""

    def _flat_file(self, repo: str, file: str) -> Path:
        return self.flat / f"{repo}_{file}".replace("/", "_")

    def _find_flat(self, repo: str, quant: str, file: str) -> Cached | None:
        if file:
            path = self._flat_file(repo, file)
            return Cached(path) if path.is_file() else None
        manifests = self._manifests(repo)
        projectors = dict(manifests.values())
        best = self._best_model(sorted(projectors), quant)
        model, projector = manifests.get(quant.lower() or "latest", (best, projectors.get(best)))
        if not model:
            return None
        return Cached(
            self._flat_file(repo, model), self._flat_file(repo, projector) if projector else None
        )

    def _manifests(self, repo: str) -> dict[str, tuple[str, str]]:
        """Return the model and projector that the Hub named for each quant in the flat cache."""
        pattern = "manifest={}[=_]{}=(.+).json".format(*map(re.escape, repo.split("/")))
        manifests = {}
        for path in sorted(self.flat.iterdir()) if self.flat.is_dir() else ():
            if not (named := re.fullmatch(pattern, path.name)):
                continue
            try:
                reply = json.loads(read_text(path, MIB))
                model = reply["ggufFile"]["rfilename"]
                projector = reply.get("mmprojFile", {}).get("rfilename", "")
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise BadInput(
                    f"{path} does not name a model.",
                    f"Delete it, and run llama-server -hf {repo}:{named[1]} to fetch it again.",
                ) from error
            if self._flat_file(repo, model).is_file():
                manifests[named[1].lower()] = (str(model), str(projector))
        return manifests


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    """Turn an OSError in the block into BadInput that names the file."""
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"Cannot read {error.filename}: {error.strerror}.",
            "Check the path, and that this user may read it.",
        ) from error


def listing(names: Sequence[str]) -> str:
    """Return names for a sentence, with a count in place of the rest of a long list."""
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest


def url_file_name(url: str) -> str:
    """Return the name under which llama.cpp saves a URL. The rest of a URL can hold a secret."""
    path = re.sub(r"^\w+:/+[^/]*", "", re.split("[?#]", url)[0])
    return SHARD.sub(lambda shard: "-00001" + shard[0][6:], path.rpartition("/")[2])


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the relative paths of a folder's files at any depth, in the file system's order."""
    for path in folder.iterdir():
        if path.is_file():
            yield path.name
        elif path.is_dir() and not path.is_symlink():
            yield from (f"{path.name}/{inner}" for inner in _files_in(path))


def _best_side_file(files: Sequence[str], model: str, mark: str, quant: str) -> str:
    """Return the marked file nearest to the model: by folder, then by quant, then by bits."""
    bits = _bits(quant or _quant_of(model))

    def distance(file: str) -> tuple[int, bool, int]:
        has_quant = bool(quant) and f"-{quant}.".upper() in file.upper()
        return -file.count("/"), not has_quant, abs(_bits(_quant_of(file)) - bits)

    folders = PurePosixPath(model or "model").parents
    marked = [file for file in files if mark in file and file.endswith(".gguf")]
    return min((f for f in marked if PurePosixPath(f).parent in folders), key=distance, default="")


def _quant_of(file: str) -> str:
    named = re.search(r"[-.](\w+)\.gguf$", SHARD.sub("", file))
    return named[1] if named else ""


def _bits(quant: str) -> int:
    number = re.search(r"\d+", quant)
    return int(number[0]) if number else 0
