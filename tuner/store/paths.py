"""Where a new run goes, and a trial's log."""

import re
from datetime import datetime
from itertools import count
from pathlib import Path


def default_path(name: str) -> Path:
    plain = re.sub(r"[^\w.+-]+", "-", name)[:100]
    stem = f"{plain}-{datetime.now().astimezone():%Y%m%d-%H%M%S}"
    paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in count(1))
    return next(path for path in paths if not path.exists())


def log_of(logs: Path, trial_id: int) -> Path:
    return logs / f"{trial_id:04}.log"
