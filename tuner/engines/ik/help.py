"""The fork's --help, read as options. It is written by hand, and leaves much out."""

import re
from dataclasses import replace

from tuner.engines.ik.drafts import parse_kinds
from tuner.engines.ik.knobs import SPLIT_MODES
from tuner.launches.flags import FLAG, Option, Options

VARIABLES = {
    f"LLAMA_ARG_{name}": flag
    for name, flag in {
        "MODEL": "--model",
        "MODEL_URL": "--model-url",
        "MODEL_ALIAS": "--alias",
        "HF_REPO": "--hf-repo",
        "HF_FILE": "--hf-file",
        "THREADS": "--threads",
        "CTX_SIZE": "--ctx-size",
        "N_PARALLEL": "--parallel",
        "BATCH": "--batch-size",
        "UBATCH": "--ubatch-size",
        "N_GPU_LAYERS": "--gpu-layers",
        "THREADS_HTTP": "--threads-http",
        "CHAT_TEMPLATE": "--chat-template",
        "N_PREDICT": "--predict",
        "ENDPOINT_METRICS": "--metrics",
        "ENDPOINT_SLOTS": "--no-slots",
        "EMBEDDINGS": "--embedding",
        "FLASH_ATTN": "--flash-attn",
        "DEFRAG_THOLD": "--defrag-thold",
        "CONT_BATCHING": "--no-cont-batching",
        "HOST": "--host",
        "PORT": "--port",
        "CACHE_TYPE_K": "--cache-type-k",
        "CACHE_TYPE_V": "--cache-type-v",
        "MLOCK": "--mlock",
        "K_CACHE_HADAMARD": "--k-cache-hadamard",
        "V_CACHE_HADAMARD": "--v-cache-hadamard",
    }.items()
}
"""The flag that each variable overrides."""
_UNLISTED = f"""
-a, --alias NAME
-n, --predict, --n-predict N
-l, --logit-bias BIAS
--embedding, --embeddings
-ngl, --gpu-layers, --n-gpu-layers N
-ngld, --gpu-layers-draft, --n-gpu-layers-draft N
-sm, --split-mode {{{",".join(SPLIT_MODES)}}}
-ts, --tensor-split SPLIT
-mg, --main-gpu N
--max-gpu N
-op, --offload-policy POLICY
-no-ooae, --no-offload-only-active-experts
-ot, --override-tensor NAME
-cmoe, --cpu-moe
-ncmoe, --n-cpu-moe N
-rtr, --run-time-repack
-thp, --transparent-huge-pages
-rcache, --rope-cache
-fdn, --fused-delta-net N
-sas, --scheduler-async
-to, --timeout N
-spf, --system-prompt-file FNAME
--no-mmproj-offload
--dry-multiplier N
--dry-base N
--dry-allowed-length N
--dry-penalty-last-n N
--dry-sequence-breaker TEXT
--peg
""".strip().splitlines()
"""Options that the server takes, and that the help omits or lists only in part or only on a GPU.

--device is not among them, so a build for the CPU is never given it: `none` can crash one.
"""
_PLACEHOLDERS = {
    **dict.fromkeys(("-mla", "-amb", "-mea", "-dsatk", "--banned-n", "--embd-normalize"), "N"),
    **dict.fromkeys(("--adaptive-target", "--adaptive-decay", "--allowlist-keyword-delay"), "N"),
    **dict.fromkeys(("-ser", "-grt", "-gap", "-cuda", "-draft", "-rea"), "VALUE"),
    **dict.fromkeys(("--allowlist-unicode-rule", "--allowlist-pieces"), "VALUE"),
    **dict.fromkeys(("--allowlist-keyword", "--reasoning-budget-message"), "VALUE"),
    **dict.fromkeys(("--embd-output-format", "--embd-separator"), "VALUE"),
    **dict.fromkeys(("--banned-string-file", "--expiring-logit-bias-file"), "FNAME"),
    "--chat-template-file": "FNAME",
}
"""For the options whose help does not show that they take a value, or that it is a file."""
_ENTRY = re.compile(r"^ {2,12}(-[A-Za-z-].*)((?:\n {20}.*)*)", re.MULTILINE)
_TEXT_COLUMN = 34


def parse_help(text: str) -> Options:
    """Return the options that a build takes, by each spelling."""
    options: Options = {}
    for entry in _ENTRY.finditer(text.replace("\r\n", "\n")):
        line = entry[0].partition("\n")[0]
        has_text = line[_TEXT_COLUMN - 2 : _TEXT_COLUMN] == "  "
        head, rest = (line[:_TEXT_COLUMN], line[_TEXT_COLUMN:]) if has_text else (line, "")
        option = _option(head, rest + entry[2])
        # The other programs' options come later, and reuse some of the server's flags.
        options = dict.fromkeys(option.flags, option) | options
    for option in map(_option, _UNLISTED):
        listed = next((options[flag].text for flag in option.flags if flag in options), "")
        _put(options, replace(option, text=listed))
    for variable, flag in VARIABLES.items():
        if flag in options:
            _put(options, replace(options[flag], text=f"{options[flag].text} (env: {variable})"))
    _describe_drafting(options)
    return options


def _option(head: str, text: str = "") -> Option:
    """Return the option of an entry such as `-cram N, --cache-ram N`."""
    words = [word.rstrip(",") for word in head.split()]
    flags = tuple(word for word in words if FLAG.fullmatch(word))
    after_flags = words[words.index(flags[-1]) + 1 :] if flags else []
    stated = (_PLACEHOLDERS[flag] for flag in flags if flag in _PLACEHOLDERS)
    return Option(flags, next(stated, " ".join(after_flags)), text)


def _put(options: Options, option: Option) -> None:
    options.update(dict.fromkeys(option.flags, option))


def _describe_drafting(options: Options) -> None:
    """List the kinds of drafting as choices of --spec-type, and a stage's keys as options."""
    if not (option := options.get("--spec-type")):
        return
    listed = re.search(r"types: (.*)", option.text) or re.search(r"\[(.*)]", option.placeholder)
    names = re.split("[,|]", listed[1].replace(" ", "")) if listed else []
    if "-mtp" in options:
        names.append("mtp")
    _put(options, replace(option, placeholder=f"{{{parse_kinds(','.join(names))}}}"))
    if keys := re.search(r"keys: (\S+)", option.text):
        options |= {key: Option((key,), "N", "") for key in keys[1].split(",")}
