"""Reading GGUF files: whole, sharded and damaged."""

import struct

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models import write_tiny_model
from tuner.engines.llamacpp.model import read_header, read_model
from tuner.errors import BadInput


def test_the_header_agrees_with_the_gguf_package(tmp_path):
    path = write_tiny_model(tmp_path / "moe.gguf", experts=4, extra_tokens=2000)
    ours, theirs = read_header(path), gguf.GGUFReader(path)

    assert {name: (t.shape, t.size_bytes) for name, t in ours.tensors.items()} == {
        t.name: (tuple(t.shape), t.n_bytes) for t in theirs.tensors
    }
    fields = {name: field for name, field in theirs.fields.items() if "GGUF." not in name}
    assert ours.metadata | {"tokenizer.ggml.tokens": None} == {
        name: None if len(field.types) > 1 else field.contents() for name, field in fields.items()
    }


def test_any_shard_names_the_whole_model(tmp_path, tiny_model):
    write_tiny_model(tmp_path / "split.gguf", shard_tensors=20)
    first, second, third = sorted(tmp_path.glob("split-*"))

    model = read_model(third)
    assert (model.path, model.name) == (first, "split")
    assert model.tensors == read_model(tiny_model).tensors
    second.unlink()
    with pytest.raises(BadInput, match=f"missing the shard {second.name}"):
        read_model(third)
    with pytest.raises(BadInput, match="one shard of 3"):
        read_model(first.rename(tmp_path / "renamed.gguf"))


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(name, kind):
    return struct.pack("<Q", len(name)) + name + struct.pack("<I", kind)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF", "truncated inside its header"),
        (header(version=1), "GGUF version 1"),
        (header(), "not a language model"),
        (header(tensors=2**40), "limit of 65536 tensors or keys"),
        (header(keys=1) + struct.pack("<Q", 2**60), "limit of 256 MiB"),
        (header(keys=1) + key(b"a", 9) + struct.pack("<IQ", 8, 2**40), "4,000,000 strings"),
        (header(keys=1) + key(b"a", 9) + struct.pack("<IQ", 9, 1), "unknown type 9"),
    ],
)
def test_what_is_not_a_model_is_told_apart(tmp_path, content, message):
    (tmp_path / "x.gguf").write_bytes(content)

    with pytest.raises(BadInput, match=message):
        read_model(tmp_path / "x.gguf")


@given(share=st.floats(0, 1, exclude_max=True).map(lambda share: share**4))
def test_a_model_cut_anywhere_is_refused(tiny_model, tmp_path_factory, share):
    whole, cut = tiny_model.read_bytes(), tmp_path_factory.getbasetemp() / "cut.gguf"
    cut.write_bytes(whole[: 4 + int(share * (len(whole) - 5))])

    with pytest.raises(BadInput, match="truncated"):
        read_model(cut)


@given(position=st.integers(4, 12_000), byte=st.integers(0, 255))
def test_a_damaged_header_is_read_or_refused(tiny_model, tmp_path_factory, position, byte):
    content, damaged = bytearray(tiny_model.read_bytes()), tmp_path_factory.getbasetemp() / "d.gguf"
    content[position] = byte
    damaged.write_bytes(content)

    try:
        outcome = read_model(damaged).description
    except BadInput as refusal:
        outcome = refusal.cause
    assert "layers" in outcome or str(damaged) in outcome
