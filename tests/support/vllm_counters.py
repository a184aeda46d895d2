"""Start the vLLM of these arguments, make it draft and then preempt, and print what tune saw.

It is a program, so that it can run inside a test's network namespace.
"""

import json
import sys

from support import real_vllm
from support.endpoint_tour import serving
from tuner.engines import vllm
from tuner.workloads.endpoint import CompletionRequest

if __name__ == "__main__":
    with serving(vllm, sys.argv[1:], vllm.child_environment(real_vllm.ENV)) as (endpoint, _):
        prompt = endpoint.tokenize("one two three four five six " * 20, add_special=False)
        answers = (endpoint.generate(CompletionRequest(prompt, 24, True, seed=n)) for n in range(5))
        counts = [(a.timings.drafted, a.timings.accepted) for a in answers if a.done.wait()]
        crowd = [endpoint.generate(CompletionRequest(prompt, 120, slot=slot)) for slot in (1, 2)]
        errors = [each.done.wait() and each.error for each in crowd]
    print(json.dumps([*map(sum, zip(*counts, strict=True)), errors]))
