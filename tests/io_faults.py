"""Injection of I/O errors into single file system calls, for the fault tests and crash_recovery.py."""

import builtins
import errno
import io
import os
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import lifecycle

import colbert_pyserini
from colbert_pyserini import ColBERTError, verify_index
from colbert_pyserini.store.manifest import read_manifest

QUERY_FUNCTIONS = ("stat", "lstat", "scandir", "listdir")
_OS_FUNCTIONS = (*QUERY_FUNCTIONS, "open", "mkdir", "rename", "replace", "unlink", "rmdir", "fsync")
_PACKAGE_DIRECTORY = str(Path(colbert_pyserini.__file__).parent)


def _get_call_stack():
    """Return the package's frames on the current stack, innermost first."""
    frame, stack = sys._getframe(), []
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            stack.append((frame.f_code.co_filename, frame.f_lineno))
    return tuple(stack)


@contextmanager
def fail_call(root, call_site=None):
    """Raise ESTALE at the first call from `call_site`. Yields the call sites that access `root`, as they are reached.

    A call site is a function's name and the package's call stack.
    """
    call_sites, lock = {}, threading.Lock()

    def wrap_function(name, function):
        def call_function(*arguments, **options):
            path = arguments[0] if arguments else ""
            is_relative = isinstance(path, int) or options.get("dir_fd") is not None
            if (is_relative or str(path).startswith(str(root))) and (stack := _get_call_stack()):
                with lock:  # Lucene's thread makes calls too.
                    is_first = (name, stack) not in call_sites
                    call_sites[name, stack] = None
                if is_first and (name, stack) == call_site:
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
            return function(*arguments, **options)

        return call_function

    with ExitStack() as patches:
        for module, name in [*((os, name) for name in _OS_FUNCTIONS), (io, "open"), (builtins, "open")]:
            patches.enter_context(patch.object(module, name, wrap_function(name, getattr(module, name))))
        yield call_sites


def _read_contents(index):
    """Return the checksums of a verified index's passages, or None if it has no manifest."""
    if not (index / "manifest.json").exists():
        return None
    verify_index(index)
    manifest = read_manifest(index)
    return lifecycle.read_segment_checksums(index), [manifest.snapshot.arrays[name] for name in ("deleted", "digests")]


def check_io_errors(original, index, change, select=list):
    """Run `change` on a copy of `original` at `index`, once for each call site that `select` keeps, failing that call.

    The index must be unchanged or fully changed, and fully changed if no error was raised. Returns the number of runs.
    """
    before = _read_contents(lifecycle.copy_index(original, index))
    with fail_call(index.parent) as call_sites:
        change()
    after, selected = _read_contents(index), select(call_sites)
    for call_site in selected:
        lifecycle.copy_index(original, index)
        expected = [before, after]
        with fail_call(index.parent, call_site), suppress(ColBERTError, OSError):
            change()
            expected = [after]
        assert _read_contents(index) in expected, call_site
    return len(selected)
