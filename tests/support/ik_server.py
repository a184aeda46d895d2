"""An ik_llama.cpp server with CUDA cards, for a rig. Its speeds are simulated.

Its answers and its CPU lines follow the real server. Its CUDA lines, and how it divides a model,
follow the fork's source and its users' logs.
"""

import json
import os
import re
import sys
import time
from http.server import ThreadingHTTPServer
from itertools import accumulate

from simulation import machine as simulated
from support import fake_server
from support.fake_server import log

UNLISTED = ["-ngl", "-ngld", "-sm", "-ts", "--max-gpu", "-rtr", "--alias"]
SECOND_END_TOKEN = 106
DRIVER_MIB = 350
simulated.KV_SHARE_OF_F16["q6_0"], simulated.KL["q6_0"] = 6.5 / 16, 0.008


class ForkMachine:
    """A simulated machine, on which a model is divided as the fork divides it."""

    def __init__(self, machine, graph_gain):
        self._machine, self._graph_gain = machine, graph_gain

    def __getattr__(self, name):
        return getattr(self._machine, name)

    def decode_tps(self, params, depth):
        gain = self._graph_gain if params.get("splitMode") == "graph" else 1
        return gain * self._machine.decode_tps(params, depth)

    def buffers_mib(self, params):
        weights, cards = self.weights, self.order(params)
        if not cards:
            return {}
        blocks, thinned = len(weights.fixed_mib) - 1, int(params.get("nCpuMoe", 0))
        share = simulated.KV_SHARE_OF_F16[params.get("ctk", "f16")]
        caches = [mib * int(params["ctx"]) * share for mib in weights.kv_mib_per_token]
        ubatch, ngl = int(params.get("ub", 512)), int(params["ngl"])
        compute = weights.activation_mib_per_token * ubatch
        logits = max(compute, weights.logits_mib_per_token * ubatch)
        layers = range(max(0, blocks - ngl), blocks + (ngl > blocks))
        shares = [float(each) for each in params.get("tensorSplit", "1").split(",")]

        def held(own, part=1):
            thin = [i for i in own if i < blocks][::-1]
            thin = thin[: round(len(thin) * thinned / blocks)]
            model = sum(
                weights.fixed_mib[i] + weights.movable_mib[i] * (i not in thin) for i in own
            )
            cache = sum(caches[i] for i in own)
            return [part * model, part * cache, logits if blocks in own else compute]

        if params.get("splitMode") == "graph":
            return {c: held(layers, s / sum(shares)) for c, s in zip(cards, shares, strict=True)}
        sizes = [weights.fixed_mib[i] + weights.movable_mib[i] + caches[i] for i in layers]
        sizes[-1] += logits - compute if blocks in layers else 0
        total, loaded, left = sum(sizes) + compute * len(cards), 0, list(layers)
        buffers = {}
        for card, cut in zip(cards, accumulate(shares), strict=True):
            own, loaded = [], loaded + compute
            while left and loaded + sizes[0] / 2 <= total * cut / sum(shares):
                own.append(left.pop(0))
                loaded += sizes.pop(0)
            buffers[card] = held(own)
        return buffers

    def vram_mib(self, params, _depth):
        return {card: sum(mib) + DRIVER_MIB for card, mib in self.buffers_mib(params).items()}


class Server(fake_server.Server):
    def __init__(self, folder, rig, flags):
        super().__init__(folder, rig, flags)
        self.machine = ForkMachine(self.machine, rig.get("graph_gain", 1.5))
        if self.has("loses_a_card"):
            self.cards.pop()

    def load(self):
        threads = f"n_threads={self.flags.get('-t', 8)} n_threads_batch={self.flags.get('-tb', -1)}"
        log(f'INFO [   main] system info | tid="1" timestamp=1 {threads} total_threads=16')
        self._log_devices()
        if self.flags["-m"].endswith("empty.gguf"):
            sys.exit("llama_model_load: error loading model: key not found in model")
        with (self.folder / "launches.jsonl").open("a") as launches:
            launches.write(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}) + "\n")
        for token in (2, SECOND_END_TOKEN):
            log(f"print_info: EOG token             = {token} '<end>'")
        if self.params.get("splitMode") == "graph" and self.has("has_no_graph"):
            log("Split mode 'graph' is not supported for this model")
            log("  => changing split mode to 'layer'")
            self.params["splitMode"] = "layer"
        if self.has("loses_a_card"):
            self.params |= {"devices": str(self.cards[0]), "tensorSplit": "1"}
        if (card := self.allocate(0)) is not None:
            index = self.names[card][4:]
            log(f"allocating 990.00 MiB on device {index}: cudaMalloc failed: out of memory")
            sys.exit("llama_model_load: error loading model: unable to allocate backend buffer")
        self._log_buffers()

    def _log_devices(self):
        log(f"ggml_cuda_init: found {len(self.names)} CUDA devices:")
        for card, name in self.names.items():
            about = self.rig["cards"][card]
            log(
                f"  Device {name[4:]}: {about['name']}, compute capability 8.6, VMM: yes, "
                f"VRAM: {about['total_mib']} MiB"
            )
        used = [self.names[card] for card in self.cards]
        for name in set(self.flags.get("--device", "").split(",")) - {"", *used}:
            log(f"{name} backend not available.")
        for card, name in zip(self.cards, used, strict=True):
            free = self.rig["cards"][card]["total_mib"] - 200
            log(f"{name}: using device {name} - {free} MiB free")

    def _log_buffers(self):
        buffers = self.machine.buffers_mib(self.params)
        is_graph = self.params.get("splitMode") == "graph"
        for column, (line, heading) in enumerate(
            [
                ("llm_load_tensors: {:>10} buffer size", "Estimated model buffer size"),
                (
                    "llama_kv_cache_init: {:>10} KV buffer size",
                    "llama_kv_cache_init: KV cache size",
                ),
            ]
        ):
            sizes = {self.names[card]: mib[column] for card, mib in buffers.items()}
            for name, mib in ({"CUDA_Split": sum(sizes.values())} if is_graph else sizes).items():
                log(f"{line.format(name)} = {mib:8.2f} MiB")
            if is_graph:
                log(f"{heading} per device:")
                for index, mib in enumerate(sizes.values()):
                    log(f"    Device {index}:  {mib:8.2f} MiB")
        key, value = (self.params.get(name, "f16") for name in ("ctk", "ctv"))
        types = f"K ({key}):    1.00 MiB, V ({value}):    1.00 MiB"
        log(f"llama_init_from_model: KV self size  =    2.00 MiB, {types}")
        for card, (*_, mib) in buffers.items():
            name = self.names[card]
            log(f"llama_init_from_model: {name:>10} compute buffer size = {mib:8.2f} MiB")
        log(f"llama_init_from_model: graph splits = {321 if is_graph else len(buffers) + 1}")

    def completion(self, request):
        """The events of /v1/completions, which have token ids only beside their probabilities."""
        if [SECOND_END_TOKEN, False] not in request.get("logit_bias", []):
            request["n_predict"] = min(request["n_predict"], 5)
        is_half_a_character = request["n_predict"] == 1 and len(request["prompt"]) % 16 == 0
        for event in super().completion(request):
            if is_half_a_character and not event["stop"]:
                continue
            logprobs = None
            if request["n_probs"] and not event["stop"]:
                odds = {"top_probs": []} if request.get("post_sampling_probs") else self.odds()[0]
                logprobs = {"content": [{"id": event["tokens"][0], **odds}]}
            answer = {"choices": [{"text": "", "logprobs": logprobs}], "object": "text_completion"}
            if event["stop"]:
                answer["usage"] = {"completion_tokens": event["tokens_predicted"]}
                answer["timings"] = event["timings"]
            yield answer
        time.sleep(600 if is_half_a_character else 0)


def main(folder):
    rig, words = json.loads((folder / "rig.json").read_text()), sys.argv[1:]
    flags = dict(zip(words, [*words[1:], ""], strict=True))
    known = [*re.findall(r"-[\w-]+", rig["ik_help"]), *UNLISTED]
    unknown = [word for word in words if re.match(r"--?[a-z]", word) and word not in known]
    if not flags.get("--fit", "-").startswith("-"):
        unknown.append(flags["--fit"])
    if unknown:
        log(f"error: unknown argument: {unknown[0]}")
    if unknown or "--help" in words:
        print(rig["ik_help"])
        sys.exit(1)
    if "--version" in words:
        log(f"version: {rig.get('build', 4800)} (fake)")
        return
    fake = Server(folder, rig, flags)
    fake.load()
    http = ThreadingHTTPServer(("127.0.0.1", int(flags["--port"])), fake_server.Handler)
    http.fake = fake
    http.serve_forever()
