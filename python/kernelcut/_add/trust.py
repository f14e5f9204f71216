"""Whether anyone but this user and root could have written a path."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from pathlib import Path

from kernelcut.codegen import UserError


class UntrustedError(UserError):
    def __init__(self, path: Path, fault: str, remedy: str) -> None:
        super().__init__(
            f"{path} {fault}, so no kernel is kept in it or loaded from it: {remedy}, or set "
            "KERNELCUT_CACHE to a folder of your own"
        )


def require_own(path: Path) -> os.stat_result:
    """For the cache and what it holds."""
    status = _require_owner(path)
    if stat.S_ISLNK(status.st_mode):
        raise UntrustedError(path, "is a link", "delete it")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UntrustedError(path, "can be written by other users", "delete it")
    return status


def require_safe_parents(path: Path) -> None:
    """Whoever can write to a folder above a resolved path can put another in its place."""
    for folder in filter(Path.exists, path.parents):
        status = _require_owner(folder)
        is_shared = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_private_group(status)
        )
        if is_shared and not status.st_mode & stat.S_ISVTX:  # as /tmp, which guards its entries
            raise UntrustedError(folder, "can be written by other users", "run `chmod go-w` on it")


def _require_owner(path: Path) -> os.stat_result:
    status = path.lstat()
    # In a user namespace, root's files have another number.
    if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
        raise UntrustedError(path, "belongs to another user", "run as that user")
    return status


def _is_private_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and let it write all that the user makes."""
    try:
        user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    # Container platforms put every user in root's group.
    is_named_for_user = group.gr_gid != 0 and group.gr_name == user.pw_name
    return is_named_for_user and set(group.gr_mem) <= {user.pw_name}
