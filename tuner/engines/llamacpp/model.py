"""A GGUF model as llama-server will see it: the header of each shard, and the shards together.

The gguf package's reader builds an object for every vocabulary entry, which takes seconds.
This one steps over long arrays.
"""

import hashlib
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from tuner.errors import BadInput, did_you_mean, path_hint
from tuner.units import MIB

MAX_HEADER_BYTES = 256 * MIB
MAX_LAYERS = 1024
MAX_ENTRIES = 65_536
"""The most metadata keys in a header, and the most tensors."""
MAX_STRINGS = 4_000_000
"""The most strings in all of a header's arrays together."""

_LONGEST_KEPT_ARRAY = 1024  # Enough for a value per layer.
_STRING, _ARRAY = 8, 9
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TOKENS = "tokenizer.ggml.tokens"
_DOWNLOAD_AGAIN = "Download or copy it again."

Metadata = dict[str, object]


@dataclass(frozen=True)
class Tensor:
    """A tensor's shape and its size in the file."""

    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True)
class Header:
    """The header of one GGUF file, with a digest that identifies the file."""

    metadata: Metadata
    tensors: dict[str, Tensor]
    digest: str


def read_header(path: Path) -> Header:
    """Return a GGUF file's header. Raise BadInput if the file is unreadable or malformed."""
    try:
        if not path.is_file():
            path.stat()
            raise BadInput(f"{path} is not a file.", "Give the path of a .gguf file.")
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(path, data).header()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not a GGUF file.", "Run git lfs pull.")
    if not start or start.lstrip().startswith(b"<"):
        kind = "a web page" if start else "empty"
        raise BadInput(f"{path} is {kind}, not a GGUF file.", _DOWNLOAD_AGAIN)
    raise BadInput(
        f"{path} is not a GGUF file.",
        "Download a GGUF of the model, or make one with llama.cpp's convert_hf_to_gguf.py.",
    )


class _Reader:
    """A parser that reads one GGUF header from start to end."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(b"GGUF")
        self._strings = 0

    def header(self) -> Header:
        if (version := self._integer("I")) not in (2, 3):
            raise BadInput(
                f"{self._path} is GGUF version {version}; tune reads little-endian 2 and 3.",
                "Convert or download the model again.",
            )
        tensor_count, key_count = self._integer("Q"), self._integer("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._over_limit(f"{MAX_ENTRIES} tensors or keys")
        metadata = dict(self._entry() for _ in range(key_count))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._corrupt(f"an alignment of {alignment}")
        data_start = math.ceil(self._position / alignment) * alignment
        tensors = self._sized_tensors(entries, data_start)
        # Fine-tunes can share a header, so a little of the weights goes into the digest too.
        digest = hashlib.sha256(self._data[: data_start + MIB])
        digest.update(self._data[-MIB:] + str(len(self._data)).encode())
        return Header(metadata, tensors, digest.hexdigest())

    def _entry(self) -> tuple[str, object]:
        """Read one metadata key and its value. A digest stands for the list of tokens."""
        key, start = self._string(), self._position
        value = self._value(self._integer("I"))
        if key == _TOKENS:
            value = hashlib.sha256(self._data[start : self._position]).hexdigest()[:16]
        return key, value

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...], int]:
        """Read one tensor's entry, and return its offset, name, shape and type."""
        name = self._string()
        if (rank := self._integer("I")) > 4:
            raise self._corrupt(f"a tensor of {rank} dimensions")
        shape = tuple(self._integer("Q") for _ in range(rank))
        kind, offset = self._integer("I"), self._integer("Q")
        return offset, name, shape, kind

    def _sized_tensors(
        self, entries: list[tuple[int, str, tuple[int, ...], int]], data_start: int
    ) -> dict[str, Tensor]:
        """Return the tensors with their sizes. Raise BadInput if the file is too short for them."""
        entries = sorted(entries)
        ends = [offset for offset, *_ in entries[1:]] + [len(self._data) - data_start]
        tensors = {}
        needed = 0
        for (offset, name, shape, kind), end in zip(entries, ends, strict=False):
            try:
                block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
                size = math.prod(shape) // block * block_bytes
            except (ValueError, KeyError):  # An unknown type is sized up to the next tensor.
                size = max(1, end - offset)
            tensors[name] = Tensor(shape, size)
            needed = max(needed, data_start + offset + size)
        if needed > len(self._data):
            raise BadInput(
                f"{self._path} is truncated: it has {len(self._data):,} of {needed:,} bytes.",
                _DOWNLOAD_AGAIN,
            )
        return tensors

    def _value(self, kind: int) -> object:
        """Read one metadata value. A long array, or one of strings, is skipped and gives None."""
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self._integer("I"), self._integer("Q")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT_ARRAY:
            return self._numbers(kind, count)
        else:
            self._advance(count * struct.calcsize(self._format(kind)))
        return None

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise self._over_limit(f"{MAX_STRINGS:,} strings")
        length_at, data, position = struct.Struct("<Q").unpack_from, self._data, self._position
        try:
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
        except (struct.error, OverflowError):
            position += 8
        self._advance(position - self._position)

    def _string(self) -> str:
        length = self._integer("Q")
        start = self._advance(length)
        return self._data[start : start + length].decode(errors="replace")

    def _integer(self, code: str) -> int:
        return int(
            struct.unpack_from(f"<{code}", self._data, self._advance(struct.calcsize(code)))[0]
        )

    def _numbers(self, kind: int, count: int) -> list[float]:
        layout = f"<{count}{self._format(kind)}"
        return list(struct.unpack_from(layout, self._data, self._advance(struct.calcsize(layout))))

    def _format(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._corrupt(f"a value of unknown type {kind}")
        return _SCALARS[kind]

    def _advance(self, size: int) -> int:
        """Move past `size` bytes, and return the position at which they start."""
        start, self._position = self._position, self._position + size
        if self._position > MAX_HEADER_BYTES:
            raise self._over_limit(f"{MAX_HEADER_BYTES // MIB} MiB")
        if self._position > len(self._data):
            raise BadInput(f"{self._path} is truncated inside its header.", _DOWNLOAD_AGAIN)
        return start

    def _over_limit(self, limit: str) -> BadInput:
        return self._corrupt(f"more than the limit of {limit}")

    def _corrupt(self, finding: str) -> BadInput:
        return BadInput(f"{self._path} is corrupt: its header claims {finding}.", _DOWNLOAD_AGAIN)


@dataclass(frozen=True, eq=False)
class GgufModel:
    """A language model in one GGUF file or several shards."""

    path: Path
    """The first shard, which is the one that llama-server wants."""
    name: str
    metadata: Metadata
    tensors: dict[str, Tensor]
    fingerprint: str

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def layers(self) -> int:
        return self.number("block_count")

    @property
    def mtp_layers(self) -> int:
        """How many of the last layers are for multi-token prediction, and run only to draft."""
        return min(self.layers, self.number("nextn_predict_layers"))

    @property
    def vocabulary(self) -> int:
        embeddings = self.tensors.get("token_embd.weight")
        return embeddings.shape[-1] if embeddings else 0

    @property
    def vocabulary_digest(self) -> str:
        return str(self.metadata.get(_TOKENS, self.vocabulary))

    @property
    def shape(self) -> tuple[object, ...]:
        widths = map(self.number, ("embedding_length", "feed_forward_length", "expert_count"))
        return self.architecture, self.layers - self.mtp_layers, *widths

    @property
    def context_length(self) -> int:
        return self.number("context_length")

    @property
    def has_experts(self) -> bool:
        return self.number("expert_count") > 1

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors.values())

    @property
    def largest_tensor_mib(self) -> float:
        return max(tensor.size_bytes for tensor in self.tensors.values()) / MIB

    @property
    def description(self) -> str:
        experts = f", {self.number('expert_count')} experts" if self.has_experts else ""
        return (
            f"{self.architecture}, {self.layers} layers{experts}, "
            f"{self.size_bytes / MIB:,.0f} MiB, trained for {self.context_length} tokens"
        )

    def lookup(self, key: str) -> object:
        """Return the metadata value of `key` under the architecture's prefix, or None."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, layer: int | None = None) -> int:
        """Return an integer setting of the architecture, or 0 if it is absent.

        For a setting with a value per layer, return that of `layer`, or else the largest.
        """
        value = self.lookup(key)
        if isinstance(value, list) and value:
            value = max(value) if layer is None or layer >= len(value) else value[layer]
        return int(value) if isinstance(value, int) else 0


def read_model(path: Path) -> GgufModel:
    """Return the model that a GGUF file, or any one of its shards, belongs to."""
    if not path.exists():
        raise _missing_model_error(path)
    shard = _SHARD.fullmatch(path.name)
    paths = _shards(path, shard) if shard else [path]
    headers = [read_header(each) for each in paths]
    expected = headers[0].metadata.get("split.count") or 1
    if expected != len(paths) and expected != 1:
        raise BadInput(
            f"{path} is one shard of {expected}, but its name does not lead to the others.",
            "Give the shards their original names, as in model-00001-of-00003.gguf.",
        )
    model = GgufModel(
        path=paths[0],
        name=shard["stem"] if shard else re.sub(r"(?i)\.gguf$", "", path.name),
        metadata=headers[0].metadata,
        tensors={name: tensor for header in headers for name, tensor in header.tensors.items()},
        fingerprint=hashlib.sha256("".join(h.digest for h in headers).encode()).hexdigest()[:16],
    )
    if not (0 < model.layers <= MAX_LAYERS and model.context_length > 0 and model.tensors):
        raise BadInput(
            f"{path} is a GGUF file, but not a language model "
            f"(architecture: {model.architecture or 'none'}).",
            "Give the main model to --model. A projector or adapter goes after --, "
            "with --mmproj or --lora.",
        )
    return model


def _shards(path: Path, shard: re.Match[str]) -> list[Path]:
    count = int(shard["count"])
    paths = [
        path.with_name(f"{shard['stem']}-{number:05}-of-{count:05}{shard['suffix']}")
        for number in range(1, count + 1)
    ]
    if missing := [each.name for each in paths if not each.exists()]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise BadInput(
            f"The split model is missing the shard {missing[0]}{others}.",
            f"Put all {count} shards in {path.parent}.",
        )
    return paths or [path]


def _missing_model_error(path: Path) -> BadInput:
    if path.is_symlink():
        return BadInput(f"The model {path} is a link to nothing.", "Mend the link.")
    neighbours = [each.name for each in path.parent.glob("*.gguf")]
    hint = path_hint(str(path)) or did_you_mean(path.name, neighbours)
    return BadInput(f"The model {path} does not exist.", f"{hint}Give the path of a .gguf file.")
