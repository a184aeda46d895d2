"""The guest's end of the second serial port: it runs each line's shell script, and replies."""

import json
import os
import subprocess
import tempfile
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with os.fdopen(port, "rb") as requests, os.fdopen(port, "wb", closefd=False) as replies:
    replies.write(b'\n"ready"\n')
    replies.flush()
    for line in requests:
        with tempfile.TemporaryFile() as output:  # A pipe would wait for what is left running.
            done = subprocess.run(
                ["sh", "-c", json.loads(line)], stdout=output, stderr=output, check=False
            )
            output.seek(0)
            reply = [done.returncode, output.read().decode(errors="replace")]
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()
