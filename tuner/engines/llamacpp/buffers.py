"""The sizes of llama.cpp's caches, compute buffers and projectors, worked out from headers."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from tuner.engines.llamacpp.footprint import Attention, Scratch
from tuner.engines.llamacpp.model import GgufModel, read_header
from tuner.engines.llamacpp.pooling import is_encoder
from tuner.units import MIB

_F16, _F32 = 2, 4
_CELL_PADDING = 256
_BATCHES_IN_FLIGHT = 4
"""Batches that a pipeline runs at once. Each has its own copy of every input on every device."""
# Architectures whose header gives a sliding window but no pattern: every nth layer has no window.
_FULL_ATTENTION_EVERY = {
    **dict.fromkeys(["gemma2", "gpt-oss"], 2),
    **dict.fromkeys(["afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "olmo2"], 4),
    **{"gemma3n": 5, "gemma3": 6, "plamo3": 8},
}
_WARM_UP_PATCHES = {"qwen": 4 * 46 * 46, "gemma4v": 9 * 256, "pixtral": 4 * 256}
"""Patches in the warm-up image of encoders that take any image size, by projector type prefix."""
_FALLBACK_COMPUTE_SHARE = 0.35
"""A projector's compute buffer as a share of its weights, if its header has no vision encoder."""


@dataclass(frozen=True)
class Context:
    """The settings that size a context's buffers."""

    tokens: int
    """The context size of all slots together."""
    slots: int
    shared: bool
    ubatch: int
    key_bits: float
    value_bits: float
    flash_attention: bool
    full_size_window: bool
    outputs: int
    """How many tokens of a batch have room for their logits."""
    limits_outputs: bool
    """Whether the build can limit its outputs. Such builds also pass the attention mask as f16."""
    rollback: int = 0
    """Earlier recurrent states that each slot keeps, to take back a rejected draft."""
    can_pipeline: bool = False
    dequantizes: bool = False
    """Whether attention reads a quantized cache through an f16 copy, as CUDA and ROCm do."""
    dry: bool = False
    """Whether this is a dry load: --fit's load without weights, whose graph splits differently."""

    @property
    def streams(self) -> int:
        """The number of separate KV caches: one for each slot, unless the slots share one."""
        return 1 if self.shared else self.slots

    @property
    def cells(self) -> int:
        """The number of KV cache cells in each stream."""
        return _padded(self.tokens // self.streams)


@lru_cache(maxsize=2**14)
def cache_mib(model: GgufModel, layer: int, context: Context) -> float:
    """Return the size of one layer's KV cache and recurrent state."""
    state_bytes = _state_floats(model, layer) * _F32 * context.slots * (1 + context.rollback)
    if is_encoder(model) or not has_kv_cache(model, layer):
        return state_bytes / MIB
    keys, values = _cell_widths(model, layer)
    cell_bytes = (keys * context.key_bits + values * context.value_bits) / 8
    return (state_bytes + cell_bytes * _cells(model, layer, context) * context.streams) / MIB


def has_window(model: GgufModel) -> bool:
    return any(_is_windowed(model, layer) for layer in range(model.layers))


def needs_checkpoints(model: GgufModel) -> bool:
    """Return True if the model forgets as it reads, and so goes back only to a checkpoint."""
    return has_window(model) or any(_state_floats(model, each) for each in range(model.layers))


def checkpoint_mib(model: GgufModel, context: Context) -> float:
    """Return the size of one slot's recurrent states and windows, which a checkpoint copies."""
    window = min(context.cells, model.number("attention.sliding_window"))
    total_bytes = 0.0
    for layer in range(model.layers - model.mtp_layers):
        total_bytes += _state_floats(model, layer) * _F32
        if (
            has_kv_cache(model, layer)
            and _is_windowed(model, layer)
            and not context.full_size_window
        ):
            keys, values = _cell_widths(model, layer)
            total_bytes += window * (keys * context.key_bits + values * context.value_bits) / 8
    return total_bytes / MIB


def has_kv_cache(model: GgufModel, layer: int) -> bool:
    """Return True if a layer has a KV cache of its own. Most layers of a hybrid model do not."""
    shares_cache = layer >= model.layers - model.number("attention.shared_kv_layers")
    return not shares_cache and _has_attention(model, layer)


@lru_cache(maxsize=2**8)
def scratch(model: GgufModel, blocks: range, context: Context, staging_mib: float = 0) -> Scratch:
    """Return the compute buffers of a context that runs `blocks`.

    They hold a batch's inputs, and the most activations that are alive at once.
    """
    if not context.limits_outputs:
        return _older_scratch(model, blocks, context, staging_mib)
    alone = _newer_scratch(model, blocks, context, staging_mib, copies=1)
    if not context.can_pipeline:
        return alone
    return replace(alone, pipelined=_newer_scratch(model, blocks, context, 0, _BATCHES_IN_FLIGHT))


def _newer_scratch(
    model: GgufModel, blocks: range, context: Context, staging_mib: float, copies: int
) -> Scratch:
    """Return the compute buffers of a build that can limit its outputs."""
    width, float_mib = model.number("embedding_length"), _F32 * _batch_tokens(context) / MIB
    activations = _activation_floats(model, blocks) + width
    # The inputs are counted in hidden states, as measured. A pipeline copies each state that
    # enters a device: one usually, two in a dry load, and three (embeddings) on the first device.
    if copies > 1:
        states, first_states = 2 + copies * (2 if context.dry else 1), 3 + copies * 3
    else:
        states, first_states = 1 if context.dry else 2, 3
    inputs, first_inputs = states * width, first_states * width
    copied_mib = copies * width * float_mib
    per_output = _logits(model) + (2 + copies if copies > 1 else 2) * width
    attending = [layer for layer in blocks if _has_attention(model, layer)]
    attention = [
        _attention(model, layers, context, copies, inputs)
        for windowed in (False, True)
        if (layers := [layer for layer in attending if _is_windowed(model, layer) == windowed])
    ]
    return Scratch(
        layer=(activations + inputs) * float_mib,
        first_layer=(activations + first_inputs) * float_mib,
        output=_F32 * per_output * context.outputs / MIB,
        staging=staging_mib,
        host=3 * copied_mib + sum(kind.mask_mib for kind in attention),
        attention=attention,
        kept_inputs=copied_mib if copies > 1 else 0,
        blocks=blocks,
    )


def _attention(
    model: GgufModel, layers: list[int], context: Context, copies: int, inputs: int
) -> Attention:
    """Return the mask and peak sizes for layers of one attention kind, which share a mask."""
    cells, batch = _cells(model, layers[0], context), _batch_tokens(context)
    head = _head_width(model, "key", _is_windowed(model, layers[0]))
    queries = model.number("attention.head_count") * head
    peak_bytes = _F32 * (inputs + 2 * model.number("embedding_length") + 2 * queries) * batch
    if not context.flash_attention:
        peak_bytes += _F32 * model.number("attention.head_count") * cells * batch
    elif context.dequantizes:
        sizes = zip(
            _cell_widths(model, layers[0]), (context.key_bits, context.value_bits), strict=True
        )
        peak_bytes += (
            _F16 * sum(width for width, bits in sizes if bits < 16) * cells * context.streams
        )
    mask_bytes = (_F16 if context.flash_attention else _F32) * cells * batch
    return Attention(layers, copies * mask_bytes / MIB, peak_bytes / MIB)


def _older_scratch(
    model: GgufModel, blocks: range, context: Context, staging_mib: float
) -> Scratch:
    """Return the compute buffers of a build that reserves logits for a whole batch."""
    width = model.number("embedding_length")
    activations = _activation_floats(model, blocks) + 2 * width
    if context.flash_attention:
        # The mask arrives as f32, and the first layer's device makes the f16 copy.
        layer = _F32 * activations + _F16 * context.cells
        first_layer = max(layer, (_F32 + _F16) * context.cells + 4 * _F32 * width)
    else:
        scores = model.number("attention.head_count") * context.cells
        layer = first_layer = _F32 * (context.cells + max(activations, scores + 4 * width))
    batch_mib = _batch_tokens(context) / MIB
    return Scratch(
        layer=layer * batch_mib,
        first_layer=first_layer * batch_mib,
        output=_F32 * (_logits(model) + 2 * width) * batch_mib,
        staging=staging_mib,
        host=_F32 * (context.cells + 2 * width) * batch_mib,
        blocks=blocks,
    )


def _logits(model: GgufModel) -> int:
    """Return the logits for each token. An encoder has no output layer to compute any."""
    return 0 if is_encoder(model) else model.vocabulary


def _batch_tokens(context: Context) -> int:
    return min(context.ubatch, context.tokens)


def _activation_floats(model: GgufModel, blocks: range) -> int:
    """Return the floats that a token needs in the widest step: feed-forward or recurrent."""
    feed_forward = model.number("feed_forward_length")
    if model.has_experts:
        per_expert = model.number("expert_feed_forward_length") or feed_forward
        per_token = 3 * per_expert + model.number("embedding_length")
        widest = model.number("expert_used_count") * per_token
    else:
        widest = 3 * feed_forward
    recurrent = next((layer for layer in blocks if _state_floats(model, layer)), None)
    if recurrent is None:
        return widest
    projection = model.tensors.get(f"blk.{recurrent}.ssm_in.weight")  # Only Mamba has one.
    projected = projection.shape[-1] if projection else 0
    return max(widest, 2 * (_conv_channels(model) + model.number("ssm.inner_size")) + projected)


def _has_attention(model: GgufModel, layer: int) -> bool:
    if _state_floats(model, layer):
        return f"blk.{layer}.attn_k.weight" in model.tensors
    return bool(model.number("attention.head_count", layer) and _kv_heads(model, layer))


def _kv_heads(model: GgufModel, layer: int) -> int:
    """Return a layer's number of KV heads, 0 if it has no attention.

    A header that gives no count means one for each query head.
    """
    stated = model.lookup("attention.head_count_kv") is not None
    return model.number("attention.head_count_kv" if stated else "attention.head_count", layer)


def _cell_widths(model: GgufModel, layer: int) -> tuple[int, int]:
    """Return how many values a layer caches for one token, in K and in V."""
    heads, windowed = _kv_heads(model, layer), _is_windowed(model, layer)
    keys, values = (heads * _head_width(model, part, windowed) for part in ("key", "value"))
    # Latent attention derives V from the cached K.
    return keys, 0 if model.number("attention.key_length_mla") else values


def _cells(model: GgufModel, layer: int, context: Context) -> int:
    """Return a layer's KV cache cells in each stream. A sliding window needs fewer."""
    if context.full_size_window or not _is_windowed(model, layer):
        return context.cells
    windows = model.number("attention.sliding_window") * (context.slots if context.shared else 1)
    return _padded(min(context.cells, windows + context.ubatch))


def _state_floats(model: GgufModel, layer: int) -> int:
    """Return the number of floats in a layer's recurrent state, 0 if it has none."""
    if f"blk.{layer}.ssm_conv1d.weight" not in model.tensors:
        return 0
    convolution = max(0, model.number("ssm.conv_kernel") - 1) * _conv_channels(model)
    return convolution + model.number("ssm.state_size") * model.number("ssm.inner_size")


def _conv_channels(model: GgufModel) -> int:
    groups = model.number("ssm.group_count")
    return model.number("ssm.inner_size") + 2 * groups * model.number("ssm.state_size")


def _head_width(model: GgufModel, part: str, windowed: bool) -> int:
    if windowed and (width := model.number(f"attention.{part}_length_swa")):
        return width
    heads = max(1, model.number("attention.head_count"))
    return model.number(f"attention.{part}_length") or model.number("embedding_length") // heads


def _is_windowed(model: GgufModel, layer: int) -> bool:
    if not model.number("attention.sliding_window"):
        return False
    pattern = model.lookup("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return layer < len(pattern) and bool(pattern[layer])
    every = (
        pattern if isinstance(pattern, int) else _FULL_ATTENTION_EVERY.get(model.architecture, 1)
    )
    return not every or (layer + 1) % every != 0


def _padded(cells: int) -> int:
    return math.ceil(cells / _CELL_PADDING) * _CELL_PADDING


@dataclass(frozen=True)
class Projector:
    """The dimensions of a multimodal projector (--mmproj) that decide its memory use."""

    weights_mib: float
    patches: int
    """The number of patches in the image that the server reserves its compute buffer for."""
    width: int
    feed_forward: int
    """The values that a patch needs at once in the feed-forward step."""
    heads: int

    def mib(self, *, flash_attention: bool) -> float:
        """Return the size of the weights and the compute buffer."""
        if not self.patches:
            return self.weights_mib * (1 + _FALLBACK_COMPUTE_SHARE)
        floats = self.feed_forward + 3 * self.width
        if not flash_attention:
            floats = max(floats, self.heads * self.patches + 6 * self.width)
        return self.weights_mib + _F32 * floats * self.patches / MIB


def read_projector(path: Path) -> Projector:
    header = read_header(path)

    def number(key: str) -> int:
        value = header.metadata.get(f"clip.vision.{key}")
        return value if isinstance(value, int) else 0

    kind = header.metadata.get("clip.projector_type") or header.metadata.get(
        "clip.vision.projector_type"
    )
    side = number("image_size") // max(1, number("patch_size"))
    known = (count for start, count in _WARM_UP_PATCHES.items() if str(kind).startswith(start))
    is_gated = "v.blk.0.ffn_gate.weight" in header.tensors
    return Projector(
        weights_mib=sum(tensor.size_bytes for tensor in header.tensors.values()) / MIB,
        patches=next(known, side * side) if side else 0,
        width=number("embedding_length"),
        feed_forward=number("feed_forward_length") * (3 if is_gated else 1),
        heads=number("attention.head_count"),
    )
