"""User accounts, for the commands that root runs on behalf of another user. POSIX only."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.errors import BadInput


@dataclass(frozen=True)
class Account:
    """A user's name, ids and groups."""

    name: str
    uid: int
    gid: int
    groups: list[int]


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def account_of(name_or_uid: str) -> Account:
    """Return the account with this name or uid. A uid need not be in the password database."""
    import pwd

    numeric = name_or_uid.isdecimal()
    try:
        entry = pwd.getpwuid(int(name_or_uid)) if numeric else pwd.getpwnam(name_or_uid)
    except KeyError as error:
        if not numeric:
            raise BadInput(f"There is no user {name_or_uid}.", "Create it first.") from error
        return Account(name_or_uid, int(name_or_uid), int(name_or_uid), [])
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups)


def owner_of(path: Path) -> Account:
    return account_of(str(path.stat().st_uid))


def unprivileged_owner(path: Path) -> Account | None:
    """Return the path's owner if tune runs as root and the owner is another user.

    What that user wrote must not run as root.
    """
    return owner_of(path) if is_root() and path.stat().st_uid else None


def as_user(account: Account | None) -> dict[str, Any]:
    """Return the arguments with which subprocess starts a program as the account."""
    if account is None:
        return {}
    return {"user": account.uid, "group": account.gid, "extra_groups": account.groups}


@contextlib.contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Run the block with the account's rights, so that its links lead nowhere privileged."""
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
