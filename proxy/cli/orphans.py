"""Finding what a command started outside its process group. Only Linux can; elsewhere it finds nothing."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes a child of this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    found, own = set(), os.getpid()
    for stat in Path("/proc").glob("[0-9]*/stat") if _has_children() else ():
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == own:
                found.add(int(stat.parent.name))
    return found


def _has_children() -> bool:
    """Spares the walk through /proc after nearly every run."""
    if sys.platform != "linux":
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
