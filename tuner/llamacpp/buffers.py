"""The sizes of llama.cpp's caches and compute buffers, worked out from a model's header."""

import math
from dataclasses import dataclass

from tuner.llamacpp.model import Model
from tuner.placement.footprint import Scratch
from tuner.units import MIB

_F16, _F32 = 2, 4
_CELL_PADDING = 256
# Architectures that have a sliding window without saying where: every nth layer sees everything.
_FULL_ATTENTION_EVERY = {
    **dict.fromkeys(["gemma2", "gpt-oss"], 2),
    **dict.fromkeys(["afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "olmo2"], 4),
    **{"gemma3n": 5, "gemma3": 6, "plamo3": 8},
}


@dataclass(frozen=True)
class Context:
    """The settings that size a context's buffers."""

    tokens: int
    """In all slots together."""
    slots: int
    shared: bool
    ubatch: int
    key_bits: float
    value_bits: float
    flash_attention: bool
    full_size_window: bool

    @property
    def streams(self) -> int:
        return 1 if self.shared else self.slots

    @property
    def cells(self) -> int:
        """In each stream."""
        return _padded(self.tokens // self.streams)


def cache_mib(model: Model, layer: int, context: Context) -> float:
    """One layer's KV cache and recurrent state."""
    state_bytes = _state_floats(model, layer) * _F32 * context.slots
    if not attends(model, layer):
        return state_bytes / MIB
    windowed = _is_windowed(model, layer)
    heads = model.number("attention.head_count_kv", layer) or model.number("attention.head_count")
    key_width, value_width = (_head_width(model, part, windowed) for part in ("key", "value"))
    if model.number("attention.key_length_mla"):  # Latent attention derives V from the cached K.
        value_width = 0
    cells = _window_cells(model, context) if windowed else context.cells
    cell_bytes = heads * (key_width * context.key_bits + value_width * context.value_bits) / 8
    return (state_bytes + cell_bytes * cells * context.streams) / MIB


def attends(model: Model, layer: int) -> bool:
    """Whether a layer has a KV cache of its own. Most layers of a hybrid model do not."""
    if layer >= model.layers - model.number("attention.shared_kv_layers"):
        return False
    if not _state_floats(model, layer):
        return bool(model.number("attention.head_count", layer))
    return f"blk.{layer}.attn_k.weight" in model.tensors


def scratch(model: Model, context: Context, staging_mib: float) -> Scratch:
    """The compute buffers: the most activations that are alive at once, for one batch."""
    width = model.number("embedding_length")
    experts = model.number("expert_used_count")
    feed_forward = model.number("feed_forward_length")
    if model.has_experts:
        per_expert = model.number("expert_feed_forward_length") or feed_forward
        activations = experts * (3 * per_expert + width) + 2 * width
    else:
        activations = 3 * feed_forward + 2 * width
    embeddings = model.tensors.get("token_embd.weight")
    vocabulary = embeddings.shape[-1] if embeddings else 0
    if context.flash_attention:
        # The mask arrives as f32, and the first layer's device makes the f16 copy.
        layer = _F32 * activations + _F16 * context.cells
        first_layer = max(layer, (_F32 + _F16) * context.cells + 4 * _F32 * width)
    else:
        scores = model.number("attention.head_count") * context.cells
        layer = first_layer = _F32 * (context.cells + max(activations, scores + 4 * width))
    batch_mib = min(context.ubatch, context.tokens) / MIB
    return Scratch(
        layer=layer * batch_mib,
        first_layer=first_layer * batch_mib,
        output=_F32 * (vocabulary + 2 * width) * batch_mib,
        staging=staging_mib,
        host=_F32 * (context.cells + 2 * width) * batch_mib,
    )


def _state_floats(model: Model, layer: int) -> int:
    if f"blk.{layer}.ssm_conv1d.weight" not in model.tensors:
        return 0
    inner, state = model.number("ssm.inner_size"), model.number("ssm.state_size")
    channels = inner + 2 * model.number("ssm.group_count") * state
    return max(0, model.number("ssm.conv_kernel") - 1) * channels + state * inner


def _head_width(model: Model, part: str, windowed: bool) -> int:
    heads = max(1, model.number("attention.head_count"))
    return (
        (windowed and model.number(f"attention.{part}_length_swa"))
        or model.number(f"attention.{part}_length")
        or model.number("embedding_length") // heads
    )


def _is_windowed(model: Model, layer: int) -> bool:
    if not model.number("attention.sliding_window"):
        return False
    pattern = model.setting("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return layer < len(pattern) and bool(pattern[layer])
    every = (
        pattern if isinstance(pattern, int) else _FULL_ATTENTION_EVERY.get(model.architecture, 1)
    )
    return not every or (layer + 1) % every != 0


def _window_cells(model: Model, context: Context) -> int:
    if context.full_size_window:
        return context.cells
    windows = model.number("attention.sliding_window") * (context.slots if context.shared else 1)
    return _padded(min(context.cells, windows + context.ubatch))


def _padded(cells: int) -> int:
    return math.ceil(cells / _CELL_PADDING) * _CELL_PADDING
