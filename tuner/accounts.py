"""Users, for the commands that root runs on another's behalf. POSIX only."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import BadInput


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: list[int]


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def account_of(name_or_uid: str) -> Account:
    import pwd

    try:
        numeric = name_or_uid.isdecimal()
        entry = pwd.getpwuid(int(name_or_uid)) if numeric else pwd.getpwnam(name_or_uid)
    except KeyError as error:
        if not name_or_uid.isdecimal():
            raise BadInput(f"There is no user {name_or_uid}.", "Create it first.") from error
        return Account(name_or_uid, int(name_or_uid), int(name_or_uid), [])
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups)


def owner_of(path: Path) -> Account:
    return account_of(str(path.stat().st_uid))


def lesser_owner(path: Path) -> Account | None:
    """The path's owner, if we are root and it is not. What they wrote must not run as root."""
    return owner_of(path) if is_root() and path.stat().st_uid else None


@contextlib.contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Touch files with that user's rights, so that a link of theirs leads nowhere privileged."""
    if account is None:
        yield
        return
    gid, groups = os.getegid(), os.getgroups()
    os.setgroups(account.groups)
    os.setegid(account.gid)
    os.seteuid(account.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)
