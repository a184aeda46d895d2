"""A Hugging Face checkpoint: its files, and the shape that its config.json gives."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.base import short_hash
from tuner.units import MIB, format_mib

CONFIG_FILE = "config.json"
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
"""The first of these that matches anything is the weights. A folder can hold them twice."""
_SAMPLE_BYTES = 64 * 1024
_USUAL_STATE_MIB = 3
"""One recurrent layer's state for one sequence. The first trial's log corrects it."""
_USUAL_CONTEXT, _USUAL_HEADS = 128 * 1024, 16
"""For a config that leaves out its architecture's defaults. vLLM refuses what is too many."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder."""

    path: Path
    config: dict[str, Any]
    """config.json, with the language model's part of it at the top."""
    weights: list[Path]

    @property
    def name(self) -> str:
        is_snapshot = self.path.parent.name == "snapshots"
        return self.path.parents[1].name.rpartition("--")[2] if is_snapshot else self.path.name

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config, and of the size and both ends of each file of weights."""
        return short_hash([json.dumps(self.config), *map(_sampled, self.weights)])

    @property
    def description(self) -> str:
        kind = self.config.get("quantization_config", {}).get("quant_method") or self._dtype
        size = format_mib(self.size_bytes / MIB)
        return f"{self._architecture}, {self.layers} layers, {kind}, {size}"

    @cached_property
    def vocabulary_digest(self) -> str:
        vocabulary = _json_in(self.path / "tokenizer.json").get("model", {}).get("vocab")
        return short_hash([json.dumps(vocabulary or self.config.get("vocab_size"), sort_keys=True)])

    @property
    def shape(self) -> tuple[object, ...]:
        return self._architecture, self.layers, self.width, self.heads, self.experts

    @property
    def context_length(self) -> int:
        trained = self._number("max_position_embeddings", "n_positions", "seq_length")
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        stretched = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 0)
        is_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
        return int(stretched) if is_yarn and stretched else trained or _USUAL_CONTEXT

    @cached_property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weights)

    @property
    def loaded_mib(self) -> float:
        """The size of the weights in memory, where 32-bit ones are halved."""
        return self.size_bytes / MIB / (2 if self._dtype == "float32" else 1)

    @property
    def largest_tensor_mib(self) -> float:
        return 2 * self._number("vocab_size") * self.width / MIB

    @property
    def layers(self) -> int:
        return self._number("num_hidden_layers", "n_layer", "num_layers")

    @property
    def width(self) -> int:
        return self._number("hidden_size", "n_embd", "d_model")

    @property
    def heads(self) -> int:
        return self._number("num_attention_heads", "n_head") or _USUAL_HEADS

    @property
    def kv_heads(self) -> int:
        """How many ways the cache can be divided. Latent attention's is whole on every GPU."""
        is_latent = self._number("kv_lora_rank")
        return 1 if is_latent else self._number("num_key_value_heads") or self.heads

    @property
    def experts(self) -> int:
        return self._number("num_experts", "num_local_experts", "n_routed_experts")

    @property
    def has_mtp(self) -> bool:
        return bool(self._number("num_nextn_predict_layers", "mtp_num_hidden_layers"))

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.config

    @property
    def is_quantized(self) -> bool:
        return "quantization_config" in self.config

    @property
    def is_pooling(self) -> bool:
        """Whether it gives vectors or scores, and no text."""
        by_name = re.search("Classification|Bert|Roberta|Reward", self._architecture)
        return bool(by_name) or (self.path / "modules.json").exists()

    @property
    def has_chat_template(self) -> bool:
        in_tokenizer = _json_in(self.path / "tokenizer_config.json").get("chat_template")
        return bool(in_tokenizer or any(self.path.glob("chat_template.*")))

    @property
    def draft_method(self) -> str:
        """vLLM's name for the way in which this model drafts for another."""
        kind = re.search("eagle3|eagle|dflash|medusa", f"{self._architecture} {self.name}".lower())
        return kind[0] if kind else "draft_model"

    def cache_mib(self, ctx: int, bits: float) -> float:
        """Return the size of the cache that one request needs at this context."""
        head = self._number("head_dim") or self.width // self.heads
        latent = self._number("kv_lora_rank") + self._number("qk_rope_head_dim")
        token_mib = (latent or 2 * self.kv_heads * head) * bits / 8 / MIB
        window = min(ctx, self._number("sliding_window") or ctx)
        sizes = {"sliding_attention": window * token_mib}
        sizes |= dict.fromkeys(("linear_attention", "mamba", "conv"), _USUAL_STATE_MIB)
        kinds = self.config.get("layer_types") or [""] * self.layers
        return sum(sizes.get(kind, ctx * token_mib) for kind in kinds)

    @property
    def _architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type")])[0])

    @property
    def _dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "unquantized")

    def _number(self, *keys: str) -> int:
        """Return the first of the keys that holds a whole number, or 0."""
        return next((n for key in keys if isinstance(n := self.config.get(key), int)), 0)


def read_model(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise BadInput(
            f"{path} is not a folder, and tune gives vLLM only Hugging Face checkpoints.",
            "Give --model the folder that holds config.json. Tune a GGUF with llama-server.",
        )
    whole = _json_in(path / CONFIG_FILE)
    found = (sorted(filter(system.is_readable_file, path.glob(each))) for each in _WEIGHTS)
    config = {key: value for key, value in whole.items() if value is not None}
    text = config.get("text_config") or config.get("llm_config") or {}
    config |= {k: v for k, v in text.items() if v is not None and k != "architectures"}
    model = Checkpoint(path, config, next(filter(None, found), []))
    if not (model.layers and model.width):
        raise BadInput(
            f"{path} has no {CONFIG_FILE} that gives a language model's layers and width.",
            "Give --model the folder of a Hugging Face checkpoint.",
        )
    shards = {int(n[1]) for file in model.weights if (n := re.search(r"-of-(\d+)", file.name))}
    if len(model.weights) < max(shards, default=1):
        raise BadInput(f"{path} lacks some or all of its weights.", "Finish downloading it.")
    return model


def _json_in(path: Path) -> dict[str, Any]:
    """Return the object in a file, which is empty if there is no such file."""
    try:
        return dict(json.loads(system.read_or_empty(path) or "{}"))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path} is not a JSON object.", "Download it again.") from error


def _sampled(file: Path) -> str:
    size = file.stat().st_size
    with file.open("rb") as weights:
        start = weights.read(_SAMPLE_BYTES)
        weights.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size} {hashlib.sha256(start + weights.read()).hexdigest()}"
