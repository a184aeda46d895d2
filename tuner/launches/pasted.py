"""Turning a command as people copy it, from a terminal, a web page or Windows, into plain shell.

Every line keeps its number, so that a refusal can point at it.
"""

import re
from functools import partial

_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
_FENCE = re.compile(r"\s*(```|~~~)[\w-]*\s*")
_WINDOWS_PROMPT = r"PS [^>]*> ?|[A-Z]:\\[^>\s]*> ?"
_PROMPT = re.compile(
    r"\s*(?:> )?(?:\([\w.-]+\) )?"  # A Markdown quote, and a Python environment's name.
    rf"(?:(?:[\w.-]+@[\w.-]+[: ][^$#%]*|\[[^\]]*@[^\]]*\]|~[\w/.-]* ?)[$#%] "
    rf"|[$%>\u276f\u03bb] |{_WINDOWS_PROMPT}"
    r"|[\w.-]+@[\w.-]+ [~/][^>]*> "  # fish
    r"|\u279c +\S+ +(?:git:\(\S*\) +)?(?:\u2717 )?"  # Oh My Zsh
    r"|!(?=[\w./]))"  # A notebook
)
_CONTINUATION = re.compile(r"(?:(?<!\\)\\|(?<!\S)[`^]|(?<=\w)\^)[ \t]*$|(?<!\S)[\\`^][ \t]+#.*")
_STARTS_A_SERVER = re.compile(
    r"""(llama-server[\w.-]*|llama serve|/server)["']?\s+[-\\^`]|vllm serve """
)
_LOOKS_LIKE_A_COMMAND = re.compile(r"""(cd|export|source) \S+$|\w+=\S*$|[./~]\S*( -.*)?$""")
_LOG_LINE = re.compile(r"[A-Za-z_][\w.-]*: |srv  |\d+\.\d\d\.\d{3}\.\d{3} [IWED] ")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*"""
_RESPELT = {
    r"(?<=\s)\\ +(?=-)": "",  # A continuation whose line end a web page has dropped.
    r"(?<=[\s=/])(<[A-Za-z][\w./ -]*(?<! )>)": r"'\2'",  # A placeholder is not two redirections.
    r"(?<=\s)[\u2013\u2014](?=[a-z]+-|[a-z]{5}|host|port|temp)": "--",  # Typeset dashes.
    r"(?<=\s)[\u2013\u2014](?=[a-z])": "-",
    r"""(?:(?<=\s-ot )|(?<=-tensor ))([^\s"'$`]*\([^\s"'$`]*=[\w,]+)(?!\S)""": r"'\2'",
}
"""What no shell would pass on as it was meant, outside quotations."""
_IS_WINDOWS = re.compile(
    rf"""(?m)\.exe\b|(^|[\s"=])([A-Z]:|\.\.?)\\\w|^{_WINDOWS_PROMPT}"""
    r"|\w\\(llama-server|\w[\w.-]*\.gguf)"
)
_FROM_WINDOWS = {
    r"(?i)^\s*(@?echo off|rem\b.*|::.*|pause)\s*$": "",
    r"(?i)^\s*cd /d ": "cd ",
    r"^\s*& ": "",
    r'(?i)^\s*start "[^"]*" (/(b|min|wait) )*': "",
    r'(?i)^\s*set "?(\w+)=([^"]*?)"?\s*$': r'export \1="\2"',
    r"(?i)^\s*\$env:(\w+)\s*=\s*": r"export \1=",
    r"(?i)\$env:(\w+)|%([a-z_]\w*)%": r"${\1\2}",
}


def as_shell(pasted: str) -> str:
    """Return the text without fences, prompts or typography, and with bash's continuations."""
    text = re.sub(r"\r\n?", "\n", pasted).lstrip("\ufeff").replace("\xa0", " ")
    if not re.search("[\"']", text):  # Beside straight quotes, curly ones are literal text.
        text = text.translate(_TYPOGRAPHY)
    if inline := re.fullmatch(r"\s*(`+)([^`\n]+)\1\s*", text):
        text = inline[2]
    lines = _without_root_prompts(_without_prompts(_fenced(text.split("\n"))))
    if _IS_WINDOWS.search(text):
        lines = [_from_windows(line) for line in lines]
    return _continued([_respelt(line) for line in lines])


def _respelt(line: str) -> str:
    for pattern, new in _RESPELT.items():
        line = re.sub(rf"({_QUOTED})|{pattern}", partial(_unless_quoted, new), line)
    return line


def _unless_quoted(replacement: str, match: re.Match[str]) -> str:
    return match[1] or match.expand(replacement)


def _fenced(lines: list[str]) -> list[str]:
    """Return the lines with all but the inside of code fences blanked, if there are any."""
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line)]
    return [
        "" if index in fences or (fences[1:] and sum(f < index for f in fences) % 2 == 0) else line
        for index, line in enumerate(lines)
    ]


def _without_prompts(lines: list[str]) -> list[str]:
    """Return the lines without their prompts, and without what the server then printed."""
    result, continued, in_output, has_started = [], False, False, False
    for line in lines:
        prompt = _PROMPT.match(line)
        if continued:  # Only an unindented > is a prompt here. Before a file, it redirects.
            result.append(re.sub(r"^>>? +(?=-)", "", line))
        elif prompt:
            result.append(line[prompt.end() :])
            in_output = bool(_STARTS_A_SERVER.search(line))
        else:
            in_output |= has_started and bool(_LOG_LINE.match(line))
            result.append("" if in_output and not line.lstrip().startswith("-") else line)
        continued = bool(_CONTINUATION.search(result[-1]))
        has_started |= bool(_STARTS_A_SERVER.search(result[-1]))
    return result


def _without_root_prompts(lines: list[str]) -> list[str]:
    """Return the lines with each leading "# " taken for a prompt, if only that gives a command."""
    commands = [
        line
        for before, line in zip(["", *lines], lines, strict=False)
        if line.strip()[:1] not in ("", "#") and not _CONTINUATION.search(before)
    ]
    if commands:
        return lines
    bare = [re.sub(r"^\s*# ", "", line) for line in lines]
    return [
        new if _STARTS_A_SERVER.search(new) or _LOOKS_LIKE_A_COMMAND.match(new) else line
        for line, new in zip(lines, bare, strict=True)
    ]


def _from_windows(line: str) -> str:
    for pattern, replacement in _FROM_WINDOWS.items():
        line = re.sub(pattern, replacement, line)
    return re.sub(r"""('[^']*')|\\(?!"|\s*$)""", lambda match: match[1] or "\\\\", line)


def _continued(lines: list[str]) -> str:
    """Join each line to the next by a backslash, if it asks for that or the next one is a flag."""
    result: list[str] = []
    last, asks = None, False
    for index, line in enumerate(lines):
        if line.strip()[:1] in ("", "#"):
            asks = asks and bool(line.strip())
            result.append(line)
            continue
        is_flag = line.lstrip().startswith("-")
        is_open = (asks or is_flag) and _is_open("\n".join(result))
        if last is not None and (asks or (is_flag and not is_open)):
            head = re.sub(r"""\s#[^"']*$""", "", result[last])
            result[last:] = [head + ("\\" if is_open else " \\"), *["\\"] * (index - last - 1)]
        last, asks = index, bool(_CONTINUATION.search(line))
        result.append(_CONTINUATION.sub("", line))
    return "\n".join(result)


def _is_open(text: str) -> bool:
    """Return True if the text ends inside a quotation."""
    rest = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", "", text, flags=re.DOTALL)
    return bool(re.search("[\"']", rest))
