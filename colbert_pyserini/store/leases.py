"""Leases, which prevent a writer from deleting a commit that a reader still needs.

Mapped files remain readable after deletion, but Lucene is opened lazily. Until then a reader holds a shared lock on
its snapshot's directory, which needs no write access and ends with the process. Windows has no such locks, but does
not delete mapped files either.
"""

import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class Lease:
    """A shared lock on `directory`, held until `release` or garbage collection."""

    def __init__(self, directory: Path) -> None:
        self._close = None
        if sys.platform != "win32":
            descriptor = os.open(directory, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            with suppress(OSError):  # Some cluster file systems do not support locks. An index must still open.
                fcntl.flock(descriptor, fcntl.LOCK_SH)

    def release(self) -> None:
        """Release the lock. Further calls do nothing."""
        if self._close:
            self._close()


def is_leased(directory: Path) -> bool:
    """Return whether any process holds a lease on `directory`."""
    if sys.platform == "win32":
        return False
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
