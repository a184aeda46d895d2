"""A stand-in for `vllm serve`. Its help and its log lines are the real ones, in tests/data/vllm.

Like the real one, it has a process of its own for the engine, a cache of whole blocks that a salt
divides, and counters. It needs only the standard library, so that it starts at once.
"""

import json
import math
import os
import random
import re
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DATA = Path(__file__).parents[1] / "data" / "vllm"
BLOCK, TOKEN_BYTES, MIB = 16, 23040, 2**20
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 18,
    "num_key_value_heads": 6,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
    "vocab_size": 256,
}
"""SmolLM2-135M's shape, and so its cache, but with heads that two GPUs can share."""
_TORCH = """
from types import SimpleNamespace as Of
version, xpu = Of(hip=None), Of(is_available=lambda: False)
cuda = Of(device_count=lambda: {gpus}, mem_get_info=lambda _: (8 << 30, 8 << 30),
          get_device_properties=lambda _: Of(name="Stand-in", total_memory=8 << 30))
"""


class FakeVllm:
    """An environment with the stand-in installed in it, as pip would leave one."""

    def __init__(self, home, gpus=0, **settings):
        self.home, self.server = home, home / "bin" / "vllm"
        packages = home / "lib" / "python3.11" / "site-packages"
        self._record = packages / "vllm-0.32.0.dist-info" / "RECORD"
        self._record.parent.mkdir(parents=True)
        self._record.write_text("vllm/__init__.py\n")
        version = "0.32.0" if gpus else "0.32.0+cpu"
        self._record.with_name("METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        (packages / "torch.py").write_text(_TORCH.format(gpus=gpus))
        self.server.parent.mkdir()
        start = f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nimport fake_vllm\n"
        scripts = {
            "vllm": f"#!{sys.executable} -S\n{start}fake_vllm.main({str(home)!r})\n",
            "python3": f'#!/bin/sh\nPYTHONPATH="{packages}" exec "{sys.executable}" -S "$@"\n',
        }
        for name, text in scripts.items():
            (home / "bin" / name).write_text(text)
            (home / "bin" / name).chmod(0o755)
        self._settings = {"gpus": gpus}
        self.configure(**settings)

    def configure(self, **settings):
        """`garbage` and `preempts` are patterns for the commands that have those faults."""
        self._settings |= settings
        (self.home / "settings.json").write_text(json.dumps(self._settings))

    def upgrade(self):
        self._record.write_text(f"{self._record.read_text()}vllm/new.py\n")

    @property
    def launches(self):
        """The arguments, variables and processes of each server so far."""
        path = self.home / "launches.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def write_checkpoint(folder, size_mib=1, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(size_mib * MIB)
    return folder


class _Server(ThreadingHTTPServer):
    def __init__(self, words, settings):
        self.words, self.settings = words, settings
        self.ctx, self.held = int(self.value("--max-model-len", 8192)), {}
        self.counters = dict.fromkeys(("generation_tokens", "num_preemptions"), 0)
        super().__init__((self.value("--host", ""), int(self.value("--port", 8000))), _Handler)

    def value(self, flag, default=None):
        places = [index for index, word in enumerate(self.words) if word == flag]
        return self.words[places[-1] + 1] if places else default

    def has_fault(self, name):
        return name in self.settings and re.search(self.settings[name], " ".join(self.words))

    def load(self):
        """Log the size of the cache, and exit if it cannot hold one context."""
        left_mib = float(self.value("--gpu-memory-utilization", 0.92)) * 8192 - 1200
        size = int(self.value("--kv-cache-memory-bytes", left_mib * MIB))
        tokens = size // (TOKEN_BYTES * BLOCK) * BLOCK
        figures = {
            r"(?<=set \()[\d.]+|(?<=cache memory \()[\d.]+": round(size / 1024 / MIB, 2),
            r"[\d.]+(?= GiB KV)": round(self.ctx * TOKEN_BYTES / 1024 / MIB, 2),
            r"(?<=model length is )\d+": tokens - BLOCK,
            r"(?<=size: )[\d,]+": f"{tokens:,}",
            r"[\d.]+(?=x\n)": f"{tokens / self.ctx:.2f}",
            r"2,?048|8192": self.ctx,
        }
        fits = tokens - BLOCK >= self.ctx
        log = (DATA / ("started.txt" if fits else "cache-too-small.txt")).read_text()
        for pattern, figure in reversed(figures.items()):
            log = re.sub(pattern, str(figure), log)
        print(log, flush=True)
        if not fits:
            sys.exit(1)

    def cached_tokens(self, prompt, salt):
        shared = os.path.commonprefix([self.held.get(salt, []), prompt[:-1]])  # noqa: RUF071
        self.held[salt] = prompt
        return len(shared) // BLOCK * BLOCK


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        name = server.value("--served-model-name", server.words[0])
        counters = (f'vllm:{k}_total{{engine="0"}} {v}.0\n' for k, v in server.counters.items())
        card = {"id": name, "root": server.words[0], "max_model_len": server.ctx}
        answers = {"/health": "", "/metrics": "".join(counters), "/v1/models": {"data": [card]}}
        self._send(200 if self.path in answers else 404, answers.get(self.path, ""))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            return self._send(200, {"prompt": bytes(body["tokens"]).decode()})
        turns = (f"<{each['role']}>{each['content']}" for each in body.get("messages", ()))
        prompt = body.get("prompt", "".join(turns) + "<assistant>")
        prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
        if self.path == "/tokenize":
            return self._send(200, {"tokens": prompt})
        if len(prompt) + body["max_tokens"] > self.server.ctx:
            return self._send(400, {"error": {"message": "This model's maximum context length"}})
        if body.get("logprobs", 0) > int(self.server.value("--max-logprobs", 20)):
            return self._send(400, {"error": {"message": "greater than max allowed"}})
        return self._complete(body, prompt)

    def _complete(self, body, prompt):
        server, count = self.server, body["max_tokens"]
        cached = server.cached_tokens(prompt, body.get("cache_salt"))
        details = {"cached_tokens": cached}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        if "--enable-prompt-tokens-details" in server.words:
            usage["prompt_tokens_details"] = details
        server.counters["generation_tokens"] += count
        server.counters["num_preemptions"] += bool(server.has_fault("preempts") and count > 32)
        if not body.get("stream"):
            return self._send(200, {"usage": usage})
        self._send(200, "")
        time.sleep((len(prompt) - cached) * 1e-5)
        draw, is_stuck = random.Random(body["seed"]), server.has_fault("garbage")
        token_s = (0.004 if "--enforce-eager" in server.words else 0.001) * (count <= 32)
        for _ in range(count):
            choice = {"token_ids": [33 if is_stuck else draw.choice(prompt)], "logprobs": None}
            if top := body.get("logprobs"):
                ranks = range(min(top, 64))
                likeliest = {f"token_id:{prompt[-1] + n}": math.log(0.5) * (n + 1) for n in ranks}
                choice["logprobs"] = {"top_logprobs": [likeliest]}
            self._event({"choices": [choice]})
            time.sleep(token_s)
        self._event({"choices": [], "usage": usage})
        return self.wfile.write(b"data: [DONE]\n\n")

    def _event(self, data):
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

    def _send(self, status, answer):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())


def main(home):
    if "--help=all" in sys.argv:
        print((DATA / "help.txt").read_text())
        return
    engine = subprocess.Popen(["/bin/sleep", "600"])  # It does not watch its parent.
    launch = {"argv": sys.argv[1:], "env": dict(os.environ), "pids": [os.getpid(), engine.pid]}
    with Path(home, "launches.jsonl").open("a") as launches:
        launches.write(f"{json.dumps(launch)}\n")
    server = _Server(sys.argv[2:], json.loads(Path(home, "settings.json").read_text()))
    server.load()
    server.serve_forever()
