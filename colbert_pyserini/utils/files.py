"""File system access: atomic replacement, the cache directory, and queries that do not hide I/O errors.

`Path.exists`, `is_file`, `is_dir`, `glob` and `resolve` treat any OSError, such as ESTALE or EIO, as an absent file.
Code that deletes or overwrites on the basis of such a query must use the functions here, which raise the error.
"""

import fnmatch
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

type PathLike = str | os.PathLike[str]

_ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError)  # The second means that a parent is a regular file.


def _get_file_type(path: Path, *, follow_symlinks: bool = True) -> int | None:
    """Return the `stat.S_IF*` constant of `path`, or None if it is absent."""
    try:
        return stat.S_IFMT(path.stat(follow_symlinks=follow_symlinks).st_mode)
    except _ABSENT_ERRORS:
        return None


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Raises OSError if that cannot be determined."""
    return _get_file_type(path) is not None


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory. Raises OSError if that cannot be determined."""
    return _get_file_type(path) == stat.S_IFDIR


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Raises OSError if that cannot be determined."""
    return _get_file_type(path) == stat.S_IFREG


def list_directory(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the entries whose names match the glob `pattern`, or none if `directory` is absent.

    Raises OSError if the directory exists but cannot be listed.
    """
    try:
        return [path for path in directory.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]
    except _ABSENT_ERRORS:
        return []


def resolve_path(path: Path) -> Path:
    """Return `path`, which need not exist, without symbolic links. Raises OSError if a component is unreadable."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except _ABSENT_ERRORS:
        return path.resolve()


def to_absolute_path(path: PathLike) -> Path:
    """Return `path` as an absolute path with `~` expanded. Symbolic links are not resolved."""
    return Path(path).expanduser().absolute()


def get_cache_directory() -> Path:
    """Return `COLBERT_PYSERINI_CACHE`, or by default the platform's cache directory for this package."""
    return Path(os.environ.get("COLBERT_PYSERINI_CACHE") or platformdirs.user_cache_dir("colbert-pyserini"))


def sync_to_disk(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a link such as /dev/stdout, which must never be replaced."""
    is_special = _get_file_type(path) not in (None, stat.S_IFREG, stat.S_IFDIR)
    return is_special or (
        path.parent.as_posix() in ("/dev", "/dev/fd", "/proc/self/fd")
        and _get_file_type(path, follow_symlinks=False) == stat.S_IFLNK
    )


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` on success, and is removed if the block raises.

    If `path` is a stream, it is yielded itself.
    """
    target = to_absolute_path(path)
    if is_stream(target):
        yield target
        return
    target = resolve_path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield temp_path
        sync_to_disk(temp_path)
        temp_path.replace(target)
        sync_to_disk(target.parent)
    finally:
        temp_path.unlink(missing_ok=True)
