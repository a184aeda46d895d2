"""A llama-server for what the real one will not do on demand: GPUs, OOMs, hangs and lies.

It is run as a program from a rig's folder, whose rig.json says how to behave.
"""

import json
import math
import operator
import os
import pickle
import random
import re
import signal
import socket
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

from support.nvml.pynvml import born

KNOBS = {"-t": "t", "-ub": "ub", "-ctk": "ctk", "-ctv": "ctv", "-fa": "flashAttn", "-ngl": "ngl"}
KNOBS |= {"-sm": "splitMode", "-ts": "tensorSplit", "--n-cpu-moe": "nCpuMoe", "--poll": "poll"}
KNOBS |= {"--n-cpu-ffn": "nCpuFfn", "--spec-type": "specType", "-c": "ctx", "-ot": "overrideTensor"}
VOCABULARY = 200
TURN = VOCABULARY
"""The token that opens a turn of a conversation."""


def log(text):
    print(text, file=sys.stderr, flush=True)


def token_of(word):
    return TURN if word == b"<turn>" else zlib.crc32(word) % VOCABULARY


def visible_cards(rig):
    """By CUDA's numbering, which here is the reverse of nvidia-smi's."""
    cuda_order = [i for i, card in reversed(list(enumerate(rig["cards"]))) if "rpc" not in card]
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cuda_order
    uuids = {card["uuid"]: index for index, card in enumerate(rig["cards"])}
    named = [word for word in mask.split(",") if word in uuids or word.isdigit()]
    return [uuids[word] if word in uuids else cuda_order[int(word)] for word in named]


def device_names(rig, flags):
    """By card. As in llama.cpp, an RPC server that is down is passed over."""
    names = {card: f"CUDA{index}" for index, card in enumerate(visible_cards(rig))}
    endpoints = filter(reaches, flags["--rpc"].split(",") if "--rpc" in flags else [])
    lent = (i for e in endpoints for i, card in enumerate(rig["cards"]) if card.get("rpc") == e)
    return names | {card: f"RPC{index}" for index, card in enumerate(lent)}


def reaches(endpoint):
    try:
        socket.create_connection(endpoint.split(":")).close()
    except OSError:
        log(f"Failed to connect to {endpoint}")
        return False
    return True


class Server:
    def __init__(self, folder, rig, flags):
        self.folder, self.rig, self.flags = folder, rig, flags
        self.names = device_names(rig, flags)
        by_name = {name: card for card, name in self.names.items()}
        chosen = flags.get("--device", ",".join(by_name)).split(",")
        self.cards = [by_name[name] for name in chosen if name in by_name]
        self.params = {knob: flags[flag] for flag, knob in KNOBS.items() if flag in flags}
        self.params["devices"] = ",".join(map(str, self.cards))
        self.machine = pickle.loads((folder / "machine.pickle").read_bytes())
        self.depth = 0
        self.held = []
        self.has_compiled = False

    def has(self, fault):
        """A fault applies to the launches whose arguments include its trigger, or to the nth."""
        trigger = self.rig["faults"].get(fault)
        if isinstance(trigger, int):
            return trigger == len((self.folder / "launches.jsonl").read_text().splitlines())
        return trigger is not None and trigger in " ".join(sys.argv)

    def load(self):
        for card in self.cards:
            about = self.rig["cards"][card]
            log(f"using device {self.names[card]} ({about['name']}) ({about['pci']}) - 1 MiB free")
        if self.flags["-m"].endswith("empty.gguf"):
            sys.exit("error loading model: key not found in model")
        launch = {"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)}
        with (self.folder / "launches.jsonl").open("a") as launches:
            launches.write(json.dumps(launch) + "\n")
        self._misbehave_at_load()
        self._log_settings()
        if (card := self.allocate(0)) is not None or self.has("oom_at_load"):
            name = self.buffer_name(self.cards[-1] if card is None else card)
            if name.startswith("CUDA"):
                log(f"allocating 990 MiB on device {name[4:]}: cudaMalloc failed: out of memory")
            log(f"ggml_gallocr_reserve_n_impl: failed to allocate {name} buffer of size 1038090240")
            sys.exit("failed to allocate compute pp buffers\nexiting due to model loading error")
        for card, sizes in self.machine.buffers_mib(self.params).items():
            name = "CPU" if self.has("lands_on_cpu") else self.buffer_name(card)
            for kind, mib in zip(("model", "KV", "compute"), sizes, strict=True):
                log(f"load: {name:>10} {kind} buffer size = {mib:8.2f} MiB")
        splits = 80 if self.has("attention_on_cpu") else len(self.cards) + 1
        log(f"sched_reserve: graph: nodes = 999, splits = {splits}, input objects = 1")

    def _log_settings(self):
        """As llama.cpp 1.0.0 words them."""
        given = {"-t": 8, "-b": 2048, "-ub": 512, "-ctk": "f16", "-ctv": "f16"} | self.flags
        batch = min(int(given["-b"]), int(given.get("-c", 4096)))
        attention = {"on": "enabled", "off": "disabled"}.get(given.get("-fa"), "auto")
        threads = f"{given['-t']} (n_threads_batch = {given.get('-tb', given['-t'])})"
        log(f"system_info: n_threads = {threads} / 16 | CPU : AVX2 = 1 |")
        if self.cards:
            layers = len(self.machine.weights.fixed_mib)
            offloaded = min(int(given.get("-ngl", layers)), layers)
            log(f"load_tensors: offloaded {offloaded}/{layers} layers to GPU")
        log(f"llama_context: n_batch               = {batch}")
        log(f"llama_context: n_ubatch              = {min(batch, int(given['-ub']))}")
        log(f"llama_context: flash_attn            = {attention}")
        types = f"K ({given['-ctk']}):    1.00 MiB, V ({given['-ctv']}):    1.00 MiB"
        log(f"llama_kv_cache: size =    2.00 MiB (  256 cells,  32 layers,  1/1 seqs), {types}")

    def buffer_name(self, card):
        endpoints = [each.get("rpc") for each in self.rig["cards"][: card + 1]]
        if endpoint := endpoints.pop():
            return f"RPC{endpoints.count(endpoint)}[{endpoint}]"
        return self.names[card]

    def _misbehave_at_load(self):
        if self.has("kills_rpc"):
            endpoint = self.flags["--rpc"].split(",")[-1]
            with socket.create_connection(endpoint.split(":")) as connection:
                connection.sendall(b"die")
                connection.recv(1)
            sys.exit(f"failed to allocate RPC0[{endpoint}] buffer of size 1038090240")
        if self.has("loses_rpc_once") and not (self.folder / "lost-rpc").exists():
            (self.folder / "lost-rpc").touch()
            log("ggml-rpc.cpp:696: Remote RPC server crashed or returned malformed response")
            os.abort()
        if self.has("ignores_sigterm"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.has("refuses_row"):
            sys.exit("error loading model: device CUDA0 does not support split buffers")
        if self.has("crashes_at_load"):
            log("GGML_ASSERT(n_layer > 0) failed")
            os.abort()
        if self.has("built_for_another_cpu"):
            os.kill(os.getpid(), signal.SIGILL)
        if self.has("loses_port_once") and not (self.folder / "lost-port").exists():
            (self.folder / "lost-port").touch()
            sys.exit("couldn't bind HTTP server socket")
        time.sleep(600 if self.has("hangs_at_load") else self.rig.get("load_s", 0))

    def allocate(self, depth):
        """Returns the card that overflows, if one does."""
        self.depth = max(self.depth, depth)
        held = self.machine.vram_mib(self.params, self.depth)
        for card, mib in held.items():
            if mib > self.rig["cards"][card]["total_mib"]:
                return card
        partial = self.folder / f"partial-{os.getpid()}"
        partial.write_text(json.dumps({"born": born(os.getpid()), **held}))
        partial.replace(self.folder / f"vram-{os.getpid()}.json")
        return None

    def completion(self, request):
        """The events of one streamed answer."""
        depth, tokens = len(request["prompt"]), request["n_predict"]
        is_timed = depth == 512 and tokens > 1
        card = self.allocate(depth)
        if card is not None or (is_timed and self.has("oom_mid_prompt")):
            index = self.names[self.cards[0] if card is None else card][4:]
            log(f"CUDA error: out of memory\n  current device: {index}, in function alloc")
            os.abort()
        if is_timed and self.has("killed_mid_prompt"):
            os.kill(os.getpid(), signal.SIGKILL)
        held, self.held = self.held, request["prompt"]
        prompt_tokens = depth
        if request["cache_prompt"] and not self.has("forgets"):
            same = takewhile(bool, map(operator.eq, held, self.held))
            prompt_tokens = max(1, depth - sum(same))
        prompt_s = prompt_tokens / self.machine.prefill_tps(self.params)
        prompt_s *= 10**4 if is_timed and self.has("slow_prefill") else 1
        # A full context takes minutes to read, and nothing checks a timer that claims too little.
        prompt_s = min(prompt_s, 0.2) if depth > 8192 else prompt_s / self.rig["speed_up"]
        if self.has("compiles_first_batch") and depth >= 256 and not self.has_compiled:
            prompt_s, self.has_compiled = prompt_s + 0.2, True
        token_s = 1 / self.machine.decode_tps(self.params, depth) / self.rig["speed_up"]
        token_s /= 1.1 if self.rig.get("boosted", "nothing") in " ".join(sys.argv) else 1
        if depth > 512 and not self.rig.get("times_every_depth"):
            token_s = min(token_s, 0.001)
        tokens -= is_timed and self.has("stops_early")
        time.sleep(prompt_s)
        started = time.monotonic()
        for count, token in enumerate(self.text(request, tokens), start=1):
            time.sleep(max(0, started + (count - 1) * token_s - time.monotonic()))
            event = {"stop": False, "tokens_predicted": count}
            event |= {} if self.has("gives_no_ids") else {"tokens": [token]}
            yield event | ({"completion_probabilities": self.odds()} if request["n_probs"] else {})
            if is_timed and self.has("hangs_mid_decode"):
                time.sleep(600)
            if is_timed and self.has("stopped_mid_decode"):
                os.kill(os.getpid(), signal.SIGSTOP)
        drafts = "-md" in self.flags or ("specType" in self.params and self.machine.ngram_gain > 1)
        drafted = tokens if drafts and not self.has("never_drafts") else 0
        timings = {
            "prompt_n": prompt_tokens,
            "prompt_ms": 1000 * prompt_s,
            "predicted_n": tokens,
            "predicted_ms": 1000 * token_s * (tokens - 1) / (10 if self.has("lies") else 1),
            "predicted_per_second": 123456,
            "draft_n": drafted,
            "draft_n_accepted": drafted // 2,
        }
        yield {"content": "", "stop": True, "tokens_predicted": tokens, "timings": timings}

    def text(self, request, count):
        choose = random.Random(request["seed"]).choices
        sound = choose(range(VOCABULARY), k=count)
        if self.has("sticks") or (self.has("sticks_on_raw_text") and TURN not in request["prompt"]):
            return [sound[0]] * count
        if self.has("loops"):
            return (sound[:10] * count)[:count]
        if self.has("garbage_late") or (self.has("garbage_deep") and len(request["prompt"]) > 3000):
            return sound[:150] + choose(range(10**4, 10**5), k=max(0, count - 150))
        return sound

    def odds(self):
        """Two tokens, as far from even as gives the machine's KL divergence."""
        kl = 0.3 if self.has("drifts") else self.machine.kl(self.params)
        if self.params.get("ub", 512) != 512 or self.params.get("ctk", "f16") != "f16":
            kl += self.rig.get("kl_floor", 0)
        tilt = math.sqrt(1 - math.exp(-2 * kl)) / 2
        tops = [{"id": i, "logprob": math.log(p)} for i, p in enumerate([0.5 + tilt, 0.5 - tilt])]
        return [{"top_logprobs": tops}]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fake = self.server.fake
        slots = 1 if "--kv-unified" in fake.flags else int(fake.flags.get("-np", 1))
        slot_ctx = 256 if fake.has("cuts_context") else int(fake.flags["-c"]) // slots
        props = {"model_path": fake.flags["-m"], "default_generation_settings": {"n_ctx": slot_ctx}}
        if self.path == "/slots":
            self.answer(200, [{"is_processing": (fake.folder / "busy").exists(), "id_task": 1}])
            return
        self.answer(200, props if self.path == "/props" else {"status": "ok"})

    def do_POST(self):
        fake = self.server.fake
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = fake.flags.get("--api-key", os.environ.get("LLAMA_API_KEY"))
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self.answer(401, {"error": {"code": 401, "message": "Invalid API Key"}})
        elif self.path == "/tokenize":
            words = request["content"].encode().split()
            self.answer(200, {"tokens": [token_of(word) for word in words]})
        elif self.path == "/apply-template":
            turns = (f"<turn> {turn['content']} " for turn in request["messages"])
            self.answer(200, {"prompt": "".join(turns) + "<turn>"})
        elif fake.has("fails_requests"):
            self.answer(500, {"error": {"code": 500, "message": "Compute error."}})
        elif not request.get("stream"):
            self.answer(200, {"content": "fake", "tokens_predicted": request["n_predict"]})
        else:
            self.send_response(200)
            self.end_headers()
            for event in fake.completion(request):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def main(folder):
    rig, words = json.loads((folder / "rig.json").read_text()), sys.argv[1:]
    flags = dict(zip(words, [*words[1:], ""], strict=True))
    if "--help" in words:
        print(rig["help"])
    elif "--version" in words:
        log(f"version: 1.0.0-dev (build {rig.get('build', 1)}, commit fake)")
    elif "--list-devices" in words:
        print("Available devices:")
        for index, name in device_names(rig, flags).items():
            card = rig["cards"][index]
            size = card["total_mib"]
            free = size - rig.get("held_mib", 200)
            print(f"  {name}: {card.get('rpc', card['name'])} ({size} MiB, {free} MiB free)")
    else:
        known = re.findall(r"-[\w-]+", rig["help"])
        if unknown := [w for w in words if re.match(r"--?[a-z]", w) and w not in known]:
            sys.exit(f"error: invalid argument: {unknown[0]}")
        fake = Server(folder, rig, flags)
        fake.load()
        http = ThreadingHTTPServer(("127.0.0.1", int(flags["--port"])), Handler)
        http.fake = fake
        http.serve_forever()
