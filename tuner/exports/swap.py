"""FINAL as a model in llama-swap's config.yaml."""

import yaml

from tuner import system
from tuner.exports.served import Export, Served, commented, provenance
from tuner.llamacpp.client import LOOPBACK
from tuner.llamacpp.reserved import ALIAS
from tuner.records import Final

_ITS_OWN = (
    *("--host", "--port", "--api-key-file", "--api-prefix"),
    *("--ssl-key-file", "--ssl-cert-file"),
)


def llama_swap(final: Final, launch: Served) -> Export:
    behind = launch.without(*_ITS_OWN)
    # Its env list cannot unset a variable, or keep ${...} from being taken for a macro.
    listed = not launch.unset and not any("${" in text for text in launch.env.values())
    line = system.shell_line(behind.argv) if listed else behind.shell_line()
    # Empty quotes hide from it what looks like a macro, a comment line or a continued line.
    line = line.replace("${", "$''{").replace("\n", "''\n''")
    model: dict[str, object] = {
        "cmd": f"{line} --host {LOOPBACK} --port ${{PORT}}",
        "proxy": f"http://{LOOPBACK}:${{PORT}}",
    }
    if listed and launch.env:
        model["env"] = [f"{name}={text}" for name, text in launch.env.items()]
    name = launch.value_of(*ALIAS) or final.model
    text = yaml.safe_dump({"models": {name: model}}, sort_keys=False, width=float("inf"))
    left_out = ", ".join(flag for flag in _ITS_OWN if launch.value_of(flag) is not None)
    notes = [f"Left out: {left_out}. Clients reach llama-swap, so set that there."] * bool(left_out)
    return Export(commented("\n".join([provenance(final), *notes])) + text, notes)
