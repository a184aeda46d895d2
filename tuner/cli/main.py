"""Parse, run one command, and turn its ending into an exit status."""

import sys
from collections.abc import Sequence
from importlib import import_module

from tuner.cli import exits
from tuner.cli.arguments import parse, split_at_dashes
from tuner.cli.output import complain, forgive_encoding
from tuner.errors import BadInput, TuneError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in split_at_dashes(words)[0]
    forgive_encoding()
    try:
        with exits.signals_as_interrupts():
            command, arguments = parse(words)
            status: int = import_module(f"tuner.cli.{command}").run(arguments)
            return status
    except TuneError as error:
        complain(error, as_json=as_json)
        return exits.BAD_INPUT if isinstance(error, BadInput) else exits.FAILED
    except OSError as error:
        complain(TuneError(f"{error}.", "Mend that, and run the command again."), as_json=as_json)
        return exits.FAILED
    except KeyboardInterrupt as interrupt:
        remedy = str(interrupt) or "No trial had started."
        complain(TuneError("Interrupted.", remedy), as_json=as_json)
        return exits.INTERRUPTED
