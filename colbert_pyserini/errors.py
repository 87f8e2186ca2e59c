"""Errors that a user can cause. Each message states the cause and how to fix it."""


class ColBERTError(Exception):
    """The base class of this package's errors. The command line prints its message without a traceback."""


class InputError(ColBERTError, ValueError):
    """A file, text or setting is invalid."""


class MissingPassageError(InputError):
    """A docid is not in the index."""


class UnreadableDocumentsError(InputError):
    """A sync was committed without the documents `docids`, which could not be read."""

    docids: tuple[str, ...] = ()


class InvalidIndexError(ColBERTError):
    """A directory is not an index, or is corrupt, too new, or built from another checkpoint or Lucene index."""


class IndexBusyError(ColBERTError):
    """Another process is writing to the index."""


class DiskFullError(ColBERTError, OSError):
    """A write failed because the disk is full."""


class ClusterError(ColBERTError):
    """A Ray worker failed to search its shard. A retry may succeed."""


class SearchTimeoutError(ColBERTError):
    """A search ran past the deadline that the service set for it."""


class SetupError(ColBERTError):
    """A dependency is missing: Java, a GPU, a checkpoint or an extra."""
