"""Random-weight GGUF files, small enough that a real llama-server boots them at once."""

import gguf
import numpy as np

WIDTH = 128
HEADS = 4
FEED_FORWARD = 256
CONTROL_TOKENS = ["<unk>", "<s>", "</s>"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
TEXT_TOKENS = ["▁", *(chr(code) for code in range(33, 127))]


def write_tiny_model(path, *, layers=6, context=4096, experts=0, shard_tensors=0, extra_tokens=0):
    """Write a model that answers in printable text. `shard_tensors` splits it over files."""
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=shard_tensors)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    _add_vocabulary(writer, extra_tokens)
    for name, tensor in _tensors(layers, experts):
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer, extra_tokens):
    words = TEXT_TOKENS + [f"word{number}" for number in range(extra_tokens)]
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
    kinds += [gguf.TokenType.BYTE] * len(BYTE_TOKENS) + [gguf.TokenType.NORMAL] * len(words)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(CONTROL_TOKENS + BYTE_TOKENS + words)
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_token_types(kinds)
    if extra_tokens:
        writer.add_token_merges([f"word {number}" for number in range(extra_tokens)])


def _tensors(layers, experts):
    random = np.random.default_rng(0)

    def matrix(*dimensions):
        return random.normal(0, 0.05, dimensions).astype(np.float16)

    norm = np.ones(WIDTH, np.float32)
    unprintable = len(CONTROL_TOKENS) + len(BYTE_TOKENS)
    output = matrix(unprintable + len(TEXT_TOKENS), WIDTH)
    output[:unprintable] = 0  # Stray bytes would make the answer invalid UTF-8.
    yield "token_embd.weight", matrix(*output.shape)
    yield "output_norm.weight", norm
    yield "output.weight", output
    for layer in range(layers):
        yield f"blk.{layer}.attn_norm.weight", norm
        for part in ("q", "k", "v", "output"):
            yield f"blk.{layer}.attn_{part}.weight", matrix(WIDTH, WIDTH)
        yield f"blk.{layer}.ffn_norm.weight", norm
        stack, suffix = ((experts,), "_exps") if experts else ((), "")
        yield f"blk.{layer}.ffn_gate{suffix}.weight", matrix(*stack, FEED_FORWARD, WIDTH)
        yield f"blk.{layer}.ffn_up{suffix}.weight", matrix(*stack, FEED_FORWARD, WIDTH)
        yield f"blk.{layer}.ffn_down{suffix}.weight", matrix(*stack, WIDTH, FEED_FORWARD)
        if experts:
            yield f"blk.{layer}.ffn_gate_inp.weight", matrix(experts, WIDTH).astype(np.float32)
