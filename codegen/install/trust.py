"""Whether anyone but this user and root could have written a path."""

from __future__ import annotations

import grp
import os
import pwd
import shlex
import stat
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError

_SHARED = "can be written by other users"


class UntrustedError(UserError):
    pass


@dataclass(frozen=True)
class Trust:
    variable: str  # of the environment, which names the cache

    def require_own(self, path: Path) -> os.stat_result:
        """For what the cache holds."""
        status = self._require_owner(path)
        if stat.S_ISLNK(status.st_mode):
            raise self._error(path, "is a link", "delete it")
        if _others_can_write(status):
            raise self._error(path, _SHARED, "delete it")
        return status

    def require_root(self, root: Path) -> None:
        """Whoever can write to a folder above a resolved path can put another in its place."""
        for folder in filter(Path.exists, root.parents):
            if _lets_others_replace(self._require_owner(folder)):
                raise self._error(folder, _SHARED, "run `chmod +t` or `chmod go-w` on it")
        if root.exists() and _others_can_write(status := self._require_owner(root)):
            # It may hold much else, such as models, so it must not be deleted.
            inside = shlex.quote(str(root / f"kernels-{os.geteuid()}"))
            guard = f"run `chmod +t {shlex.quote(str(root))}`, and " * _lets_others_replace(status)
            raise UntrustedError(
                f"{root} {_SHARED}, so no kernel is kept in it or loaded from it: {guard}name a "
                f"folder inside it, as with {self.variable}={inside}"
            )

    def _require_owner(self, path: Path) -> os.stat_result:
        status = path.lstat()
        # In a user namespace, root's files have another number.
        if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
            raise self._error(path, "belongs to another user", "run as that user")
        return status

    def _error(self, path: Path, fault: str, remedy: str) -> UntrustedError:
        return UntrustedError(
            f"{path} {fault}, so no kernel is kept in it or loaded from it: {remedy}, or set "
            f"{self.variable} to a folder of your own"
        )


def _others_can_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _lets_others_replace(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_ISVTX:  # as /tmp, which guards its entries
        return False
    return bool(
        status.st_mode & stat.S_IWOTH
        or (status.st_mode & stat.S_IWGRP and not _is_private_group(status))
    )


def _is_private_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and let it write all that the user makes."""
    try:
        user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    # Container platforms put every user in root's group.
    is_named_for_user = group.gr_gid != 0 and group.gr_name == user.pw_name
    return is_named_for_user and set(group.gr_mem) <= {user.pw_name}
