"""Each command's options."""

from pathlib import Path

from tuner import __version__
from tuner.cli.arguments import (
    Add,
    Context,
    LastOnly,
    Parser,
    Servers,
    add_format_option,
    add_json_option,
    add_ray_option,
    add_running_options,
    checked,
    count,
    counts,
    limits,
    or_max,
    path,
    positive,
    run_parser,
    seconds,
)
from tuner.exports import FORMATS
from tuner.preparation.request import HardwareOptions, SearchOptions
from tuner.search import DEFAULT_MAX_KL
from tuner.units import parse_duration_s, parse_endpoints, parse_mib

_MODEL = ("--model", "-m", "-hf")
_USAGE = """tune --model X.gguf [options] [-- fixed llama-server flags]
       tune --baseline running [options]   start from the server that is up
       tune demo [options]   try it on a small model, with nothing installed
       tune list             the runs so far
       tune show [RUN]       a run's result again; without RUN, the latest
       tune resume [RUN]     carry on with a stopped run, or search further
       tune export [RUN]     FINAL as a unit, script or preset, or the trials
       tune retune [RUN]     after an upgrade, find what is best now
       tune deploy RUN       put FINAL into a systemd service; keep it tuned
       tune rollback RUN     undo the last deploy
       tune ladder           speed at each context size
       tune bench --url URL  measure a server that is already running
       tune report [RUN...]  one HTML page of runs and logs
       tune completion SHELL Tab completion for bash, zsh or fish"""
_EPILOG = """Flags after -- go to every launch; a knob named there is pinned, not searched.
Exit status: 0 done, 1 nothing works or another failure, 2 bad input,
3 a regression that retuning could not win back, 130 interrupted."""
_VERDICTS = """Verdicts: unchanged, kept, improved or repaired (exit status 0); regressed (3);
failed (1), which leaves the last good result as it was."""


# fmt: off
def tune_parser() -> Parser:
    parser = Parser(
        "tune", _USAGE, "Find the fastest llama-server flags for a model on this machine.", _EPILOG
    )
    parser.add_argument("--version", action="version", version=f"tune {__version__}")
    parser.add_argument(
        *_MODEL,
        dest="models",
        metavar="MODEL",
        action="append",
        help="a GGUF file, a folder, a cached REPO:QUANT or an Ollama name; repeat it to compare",
    )
    add_tuning_options(parser)
    return parser


def demo_parser() -> Parser:
    parser = Parser(
        "tune demo",
        "tune demo [options] [-- fixed llama-server flags]",
        "Install llama.cpp from conda-forge, download SmolLM2-135M-Instruct, and tune it.\n"
        "Its defaults: --server conda-forge --ctx 2k --prompt-tokens 512 --gen-tokens 48\n"
        "--time 160s",
        _EPILOG,
    )
    add_tuning_options(parser)
    return parser


def resume_parser() -> Parser:
    parser = run_parser("resume", "[options]", "Carry on with a run, repeating no trial.")
    parser.add_argument("--trials", dest="more_trials", metavar="N", type=count(1),
                        help="search this many trials further, even if the run has finished")
    add_format_option(parser.add_argument, "how to print a ladder")
    add_ray_option(parser.add_argument)
    add_running_options(parser.add_argument)
    return parser


def show_parser() -> Parser:
    parser = run_parser("show", "[options]", "Print a run's result again.")
    add_format_option(parser.add_argument, "how to print a ladder")
    add_json_option(parser.add_argument)
    return parser


def list_parser() -> Parser:
    parser = Parser("tune list", "tune list [--json]",
                    "List your runs, and any others in ./runs. The latest comes last.")
    add_json_option(parser.add_argument)
    return parser


def completion_parser() -> Parser:
    parser = Parser("tune completion", "tune completion SHELL",
                    "Print the code that makes a shell complete tune's commands and options.",
                    'In ~/.bashrc or ~/.zshrc: eval "$(tune completion bash)", or zsh.\n'
                    "In config.fish: tune completion fish | source")
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    add_json_option(parser.add_argument)
    return parser


def add_tuning_options(parser: Parser) -> None:
    add_hardware_options(parser.add_argument_group("hardware").add_argument, compares=True)

    add = parser.add_argument_group("workload").add_argument
    add("--ctx", "-c", metavar="N", type=or_max(count(64)), action=Context,
        help="context per request; k is 1024 (default: the baseline's, or up to 16k); "
             "max finds the largest that stays on the GPUs")
    add("--min-tps", metavar="X", type=checked(positive),
        help="with --ctx max, find the largest that decodes this fast when full")
    add("--parallel", metavar="N", type=count(1, 256), help="slots to serve (default: 1)")
    add("--shared-ctx", action="store_true", help="let the slots share one pool of --ctx")
    add("--cached-tokens", metavar="N", type=count(128),
        help="time an agent's turns, on a prefix this long that the server already holds")
    add("--prompt-tokens", metavar="N", type=count(1),
        help="length of the timed prompt (default: half the context, up to 4096; 512 in a turn)")
    add("--gen-tokens", metavar="N", type=count(2), help="tokens to generate (default: 128)")
    add("--prompts", metavar="FILE", type=Path, help="your own text, JSON or CSV to time")

    add = parser.add_argument_group("goal").add_argument
    add("--objective", type=str.lower, choices=["decode", "prefill", "turn", "throughput"],
        help="what to make fastest (default: decode, or turn with --cached-tokens)")
    add("--baseline", metavar="WHAT",
        help="what to beat: running, pid:N, a unit, a script, a command, flags, or a config of "
        "llama-swap or presets (default: the build's defaults)")
    add("--only", metavar="NAME", action="append", help="tune one model of a config or a script")
    add("--reference", metavar="MODEL",
        help="a precise file of the same model, not tuned, to measure each one's divergence from")
    add("--max-ttft", dest="max_ttft_s", metavar="S", type=checked(seconds),
        help="the most seconds to the first token")
    add("--max-kl", dest="stated_max_kl", metavar="X", type=checked(positive),
        help="how far the output may drift from an f16 KV cache's "
        f"(default: {DEFAULT_MAX_KL}, or more if harmless changes move the model further)")
    add("--allow-slow-prefill", action="store_true",
        help="let a configuration win even if it more than halves the prefill speed")

    add = parser.add_argument_group("search").add_argument
    add("--draft", dest="drafts", metavar="MODEL", action="append",
        help="a draft model to try speculative decoding with; repeat it for other kinds")
    add("--space", metavar="NAME|FILE", help="a preset or a YAML file (default: chosen for you)")
    add("--trials", metavar="N", type=count(0),
        help=f"the most trials to spend searching; over {SearchOptions.trials}, the default, "
             "all are used")
    add("--sampler", type=str.lower, choices=["model", "tpe", "random"],
        help="what chooses the trials: a model of speed (the default), or Optuna's TPE or random")
    add("--time", dest="time_s", metavar="20m", type=checked(parse_duration_s),
        help="the most time to spend, confirmation included")
    add("--seed", metavar="N", type=count(0), help="make the sampler's choices repeatable")
    add("--no-validate", dest="validate_ctx", action="store_false",
        help="skip the check that FINAL survives a full context")

    add = parser.add_argument_group("running").add_argument
    add("--out", metavar="DIR", type=Path, help="the run folder (default: runs/<model>-<time>)")
    add("--dry-run", action="store_true", help="show the plan and start no server")
    add_running_options(add)


def add_hardware_options(add: Add, *, compares: bool = False) -> None:
    add("--gpus", metavar="LIST",
        help="numbers as in nvidia-smi, UUIDs, names like Vulkan0 or RPC0, all (default) or none")
    add("--server", metavar="PATH", action=Servers if compares else LastOnly,
        help="llama-server, its folder, vllm, docker:IMAGE, podman:IMAGE, or conda-forge[=BUILD] "
             "to install one (default: PATH)"
             + ("; repeat it to compare builds" if compares else ""))
    add("--headroom", dest="headroom_mib", metavar="MIB", type=checked(parse_mib),
        help=f"leave this much free on each GPU (default: {HardwareOptions.headroom_mib})")
    add("--vram-limit", dest="vram_limit_mib", metavar="MIB[,MIB]", type=checked(limits),
        help="use at most this much of each GPU")
    add("--rpc", metavar="HOST:PORT,...", type=checked(parse_endpoints), action="extend",
        help="also place the model on the devices of these llama.cpp RPC servers")
    add_ray_option(add)


def ladder_parser() -> Parser:
    parser = Parser("tune ladder",
                    "tune ladder --model X.gguf --ctx 2k,8k,32k [options] [-- fixed flags]",
                    "Measure each model at each context, with a prompt that nearly fills it.")
    add = parser.add_argument
    add(*_MODEL, dest="models", metavar="MODEL", action="append", required=True,
        help="a GGUF file or a model's name; repeat it to compare models")
    add("--ctx", "-c", dest="contexts", metavar="LIST", type=or_max(counts(64)), action=Context,
        required=True, help="the contexts (k is 1024), or max to find the largest")
    add("--min-tps", metavar="X", type=checked(positive),
        help="also find the largest context that decodes this fast")
    add("--parallel", metavar="N", type=count(1, 256),
        help="users who each fill a context, then take turns at once (default: 1)")
    add("--gen-tokens", metavar="N", type=count(2), help="tokens to generate (default: 128)")
    add("--trials", metavar="N", type=count(0), default=0,
        help="tune each rung with this many search trials (default: 0, only place it)")
    add("--prompt-tokens", metavar="N", type=count(1),
        help="the depth that --trials tunes at (default: half the context, up to 4096)")
    add("--space", metavar="NAME|FILE", help="a preset or a YAML file (default: chosen for you)")
    add_hardware_options(parser.add_argument_group("hardware").add_argument)
    add = parser.add_argument_group("running").add_argument
    add("--out", metavar="DIR", type=Path, help="the run folder (default: under runs/)")
    add("--dry-run", action="store_true", help="show each rung's plan and start no server")
    add_format_option(add)
    add_running_options(add)
    return parser


def bench_parser() -> Parser:
    parser = Parser("tune bench", "tune bench --url URL [options]",
                    "Measure a server that is already running, through its OpenAI API.")
    add = parser.add_argument
    add("--url", required=True, help="with or without /v1")
    add("--model", metavar="NAME", help="needed if the server lists several")
    add("--prompt-tokens", metavar="LIST", type=counts(1, 2**24), help="default: 512,2048")
    add("--cached-tokens", metavar="LIST", type=counts(0, 2**24),
        help="send each prompt after a prefix this long that the server holds (default: 0)")
    add("--gen-tokens", metavar="LIST", type=counts(2), help="default: 128")
    add("--parallel", metavar="LIST", type=counts(1, 1024), help="streams at once (default: 1)")
    add("--runs", metavar="N", type=count(1), help="of each combination (default: 3)")
    add("--key-env", metavar="NAME", help="the variable that holds the key "
        "(default: LLAMA_API_KEY, VLLM_API_KEY or OPENAI_API_KEY)")
    add("--timeout", dest="timeout_s", metavar="10m", type=checked(parse_duration_s),
        help="how long the server may go without progress (default: 10m)")
    add("--out", metavar="DIR", type=path, help="the run folder (default: under runs/)")
    add_format_option(add)
    add_json_option(add)
    return parser


def report_parser() -> Parser:
    parser = Parser("tune report", "tune report [RUN_OR_LOG...] [--output FILE]",
                    "Make one HTML page of runs, ladders, benchmarks and bare results.json logs.")
    add = parser.add_argument
    add("sources", metavar="RUN_OR_LOG", type=path, nargs="*",
        help="a run's folder, or a log (default: the latest run)")
    add("--output", metavar="FILE", type=path, default="report.html", help="default: report.html")
    add_json_option(add)
    return parser


def export_parser() -> Parser:
    parser = run_parser("export", "--format F [options]",
                        "Write FINAL for another program to start, or the trials for one to read.")
    add = parser.add_argument
    add("--format", required=True, metavar="F", type=str.lower, choices=FORMATS,
        help=", ".join(FORMATS))
    add("--output", metavar="FILE", type=path, help="default: standard output")
    add("--trial", metavar="N", type=count(1), help="export this trial's flags in FINAL's place")
    add("--drop-in", metavar="NAME",
        help="the existing unit, Compose file or Quadlet to write a drop-in or override for")
    _add_serving_options(add)
    return parser


def retune_parser() -> Parser:
    parser = run_parser("retune", "[options]",
                        "If anything has changed, find the settings that are best now.", _VERDICTS)
    add = parser.add_argument
    add("--server", metavar="PATH", action=LastOnly,
        help="move to this llama-server or image (default: the run's)")
    add("--force", action="store_true", help="retune even if nothing has changed")
    add("--time", dest="time_s", metavar="20m", type=checked(parse_duration_s),
        help="the most time to spend (default: the run's --time)")
    add("--new-reference", action="store_true",
        help="accept output that differs from the last good build's")
    add_running_options(add)
    return parser


def deploy_parser() -> Parser:
    parser = run_parser("deploy", "--unit NAME [options]",
                        "Install FINAL as a unit, or as a drop-in if the unit exists; restart it.\n"
                        "If it then gives no completion, what was there is restored.", named=True)
    add = parser.add_argument
    _add_unit_options(add)
    add("--dry-run", action="store_true", help="show the change, and make none")
    _add_serving_options(add)
    add = parser.add_argument_group("nightly").add_argument
    add("--nightly", action="store_true", help="also install a timer that retunes and deploys")
    add("--at", metavar="TIME", help="when, as systemd's OnCalendar (default: 03:00)")
    _add_nightly_options(add)
    return parser


def rollback_parser() -> Parser:
    parser = run_parser("rollback", "[--all] [--json]",
                        "Put back what the last deploy of this run replaced.", named=True)
    parser.add_argument("--all", action="store_true",
                        help="undo every deploy, and remove the nightly job")
    add_json_option(parser.add_argument)
    return parser


def nightly_parser() -> Parser:
    parser = Parser("tune nightly", "tune nightly STEP RUN --unit NAME [options]",
                    "One step of the job that tune deploy --nightly installs. Its unit runs these.")
    add = parser.add_argument
    add("step", choices=["pause", "retune", "finish"])
    add("run", metavar="RUN", type=path)
    add("--user", action="store_true")
    _add_unit_options(add)
    _add_nightly_options(add)
    return parser


def _add_unit_options(add: Add) -> None:
    add("--unit", required=True, metavar="NAME", help="the service")
    add("--unit-dir", metavar="DIR", type=path,
        help="where to write (default: /etc/systemd/system, or ~/.config/systemd/user)")


def _add_nightly_options(add: Add) -> None:
    add("--idle", dest="idle_s", metavar="1m", type=checked(parse_duration_s),
        help="how long the service must be quiet first; the job waits 30 times that")
    add("--time", dest="time_s", metavar="20m", type=checked(parse_duration_s),
        help="the most time to tune (default: twice the first tune's, and at least 10m)")


def _add_serving_options(add: Add) -> None:
    add("--model", metavar="NAME", help="which one, if the run has several")
    add("--ctx", metavar="N", type=count(1), help="which rung, if the run is a ladder")
    add("--host", help="the address to listen on (default: loopback)")
    add("--port", type=count(1, 65535), help="the port (default for a unit: 8080)")
    add("--api-key-file", metavar="FILE", type=path, help="require a key from this file")
    add("--user", action="store_true", help="systemd: a unit of your own user's manager")
    add("--run-as", metavar="USER", help="systemd: a system unit's user (default: the run's owner)")
    add_json_option(add)


# fmt: on
