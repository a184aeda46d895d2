"""Quantities and addresses, as people type and read them."""

import re

MIB = 1024 * 1024
GIB = 1024 * MIB

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = re.compile(
    r"(\d{1,12}(?:\.\d+)?)\s*(ms|h(?:ours?|rs?)?|m(?:in\w*)?|s(?:ec\w*)?)\s*"
)
_DIGIT_GROUPS = re.compile(r"(?<![\d.])(?=([1-9]\d{0,2}),(\d{3})(?![\w.]))")


def parse_count(text: str) -> int:
    """Parse a whole number, where a trailing k means 1024."""
    match = re.fullmatch(r"(-?\d{1,12})\s*(k?)", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a whole number such as 512 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def grouped_number(text: str) -> str | None:
    """Return the first number in a list that was plainly typed with a thousands separator.

    `1,024` and `8,192` are such numbers. `64,128` is far more likely to be two.
    """
    for thousands, rest in _DIGIT_GROUPS.findall(text):
        if rest.startswith("0") or int(thousands + rest).bit_count() == 1:
            return f"{thousands},{rest}"
    return None


def format_count(count: int) -> str:
    return f"{count // 1024}k" if count and count % 1024 == 0 else str(count)


def parse_mib(text: str) -> int:
    """Parse an amount of memory into MiB, the default unit. GB means GiB, as card makers use it."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(?:([mg])(?:i?b)?)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not an amount of memory such as 512 (MiB) or 11.5G")
    return int(float(match[1]) * (1024 if match[2] == "g" else 1))


def format_mib(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def parse_duration_s(text: str) -> float:
    """Parse `90s`, `20m` or `1h30m` into seconds. A bare number is ambiguous, so it is refused."""
    lowered = text.strip().lower()
    parts = _DURATION_PART.findall(lowered)
    seconds = sum(float(amount) * _SECONDS.get(unit, _SECONDS[unit[0]]) for amount, unit in parts)
    if _DURATION_PART.sub("", lowered) or seconds <= 0:
        raise ValueError(f"{text!r} is not a duration with a unit, such as 90s, 20m or 1h30m")
    return seconds


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def split_address(text: str) -> tuple[str, int]:
    """Return the host and port of HOST:PORT or [IPv6]:PORT."""
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)]|(\w[\w.-]*)):(\d{1,5})", text, re.ASCII)
    if not found or not 0 < int(found[3]) < 2**16:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return found[1] or found[2], int(found[3])


def parse_endpoints(text: str) -> list[str]:
    """Parse a list of RPC servers. Raise ValueError for a repeat or an IPv6 address."""
    endpoints = [word for word in re.split(r"[\s,;]+", text) if word]
    for endpoint in endpoints or [text]:
        if ":" in split_address(endpoint)[0]:
            raise ValueError(f"llama.cpp cannot reach {endpoint}, which is an IPv6 address")
        if endpoints.count(endpoint) > 1:
            raise ValueError(f"{endpoint} is given twice")
    return endpoints
