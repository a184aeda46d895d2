"""An OpenAI endpoint with known speeds, and the habits of servers that are not llama.cpp."""

import contextlib
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

TEMPLATE_TOKENS = 20
HABITS = {
    "models": ["fake"],
    "key": None,
    "prefill_tps": 10**5,
    "decode_tps": 10**4,
    "tokens_per_chunk": 1,
    "field": "content",
    "context": 10**6,
    "stops_after": 10**6,
    "cached_share": 0,
    "gives_usage": True,
    "strict": False,
    "trouble": None,
}
"""`trouble` strikes the requests for more than 16 tokens: a status, `cut`, `error` or `hang`."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.is_allowed("/v1/models"):
            self.answer(200, {"data": [{"id": name} for name in self.server.habits["models"]]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        habits, text = self.server.habits, request["messages"][0]["content"]
        self.server.prompts.append(text)
        prompt_tokens = TEMPLATE_TOKENS + len(text) // 4
        trouble = habits["trouble"] if request["max_tokens"] > 16 else None
        if not self.is_allowed("/v1/chat/completions"):
            return
        if habits["strict"] and "ignore_eos" in request:
            self.answer(400, {"detail": "extra inputs are not permitted"})
        elif prompt_tokens > habits["context"]:
            self.answer(400, {"object": "error", "message": "The maximum context length is less."})
        elif isinstance(trouble, int):
            self.answer(trouble, {"error": {"message": "Slow down"}})
        else:
            self.stream(prompt_tokens, min(request["max_tokens"], habits["stops_after"]), trouble)

    def stream(self, prompt_tokens, tokens, trouble):
        habits, step = self.server.habits, self.server.habits["tokens_per_chunk"]
        cached = int(habits["cached_share"] * prompt_tokens)
        self.send_response(200)
        self.end_headers()
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep((prompt_tokens - cached) / habits["prefill_tps"])
        started = time.monotonic()
        for sent in range(0, tokens, step):
            time.sleep(max(0, started + sent / habits["decode_tps"] - time.monotonic()))
            self.event({"choices": [{"delta": {habits["field"]: "a\u2028b " * step}}]})
            if trouble:
                time.sleep(2 * (trouble == "hang"))
                self.event({"error": {"message": "out of memory"}} if trouble == "error" else {})
                return
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        self.event({"choices": [], "usage": usage if habits["gives_usage"] else None})
        self.wfile.write(b"data: [DONE]\n\n")

    def is_allowed(self, path):
        key = self.server.habits["key"]
        if self.path != path:
            self.answer(404, {"detail": "Not Found"})
        elif key and self.headers["Authorization"] != f"Bearer {key}":
            self.answer(401, {"error": "Unauthorized"})
        else:
            return True
        return False

    def event(self, fields):
        with contextlib.suppress(OSError):
            self.wfile.write(f"data: {json.dumps(fields, ensure_ascii=False)}\r\n\r\n".encode())

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def openai_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.habits, server.prompts = dict(HABITS), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
