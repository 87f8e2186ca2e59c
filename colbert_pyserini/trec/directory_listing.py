"""The listing of a collection directory: the files to read, and the entries that are skipped with the reason."""

import errno
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from colbert_pyserini.trec.destinations import is_colbert_index, is_lucene_index
from colbert_pyserini.trec.documents import path_to_docid
from colbert_pyserini.utils.files import is_directory, is_regular_file, resolve_path
from colbert_pyserini.utils.terminal import to_printable

# Reasons for skipping an entry.
NO_FIELDS = "no id and text columns"
NO_TEXT = "no text"
EXTERNAL_LINK = "a link that leads out of the directory"
UNSUPPORTED_TYPE = "unsupported file type"
_INVALID_LINK = "a link to a directory, or a broken link"

_MAX_NAMES_PER_REASON = 50
log = logging.getLogger(__name__)


@dataclass
class DirectoryListing:
    """A directory's entries. Their names are paths relative to `root`, separated by slashes."""

    root: str
    files: dict[str, bool] = field(default_factory=dict)
    """The files to read, in order. The value is True for a document and False for a record file."""
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The skipped entries by reason. A directory's name ends in a slash."""
    prefix: str = ""
    """The path from an index's document directory to `root`, which precedes a name in a document's id."""

    def get_path(self, name: str) -> str:
        """Return the file system path of the entry `name`."""
        return f"{self.root}{os.sep}{name}"

    def make_skipped_predicate(self) -> Callable[[str], bool]:
        """Return a predicate for whether a name or a document id is a skipped entry, or is below one."""
        names = {name.rstrip("/") for names in self.skipped.values() for name in names}
        names |= set(map(path_to_docid, names))
        return lambda name: name in names or any(name[: slash.start()] in names for slash in re.finditer("/", name))

    def walk_files(self, external_links: set[str], directory: str = "") -> Iterator[str]:
        """Yield the visible files below `directory` in path order, and record all other entries as skipped.

        Links to files outside `root` are yielded too, and are added to `external_links`.
        """
        with os.scandir(self.get_path(directory)) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        for entry in entries:
            name, reason = directory + entry.name, None
            if entry.name.startswith((".", "~$")):  # `~$` marks Word's lock file for an open document.
                reason = "hidden"
            elif entry.is_symlink():
                root, target = resolve_path(Path(self.root)), _resolve_link(Path(entry.path))
                if target is None:
                    reason = _INVALID_LINK
                elif not target.is_relative_to(root):
                    external_links.add(name)
                    reason = EXTERNAL_LINK if is_directory(target) else None
                elif any(part.startswith(".") for part in target.relative_to(root).parts):
                    reason = "hidden"
                elif not is_regular_file(target):
                    reason = _INVALID_LINK
            elif entry.is_dir():
                if not is_colbert_index(Path(entry.path)) and not is_lucene_index(Path(entry.path)):
                    yield from self.walk_files(external_links, f"{name}/")
                    continue
                reason = "an index"
            elif not entry.is_file():
                reason = UNSUPPORTED_TYPE
            if reason:
                self.skipped[reason].append(name + "/" * entry.is_dir(follow_symlinks=False))
            else:
                yield name


def describe_files(names_by_reason: Mapping[str, list[str]], directory: str) -> str:
    """Return the total count of entries, followed by one line of names for each reason."""
    count = sum(map(len, names_by_reason.values()))
    noun = "file" if count == 1 else "files"
    if any(name.endswith("/") for names in names_by_reason.values() for name in names):
        noun = "directory" if count == 1 else "files and directories"
    lines = [f"{count:,} {noun} in {directory}:"]
    for reason, names in names_by_reason.items():
        summary = ", ".join(names[:_MAX_NAMES_PER_REASON])
        if len(names) > _MAX_NAMES_PER_REASON:
            summary += f", and {len(names) - _MAX_NAMES_PER_REASON:,} more"
        lines.append("  " + to_printable(f"{summary} ({reason})".replace("\n", " ")))
        log.debug("Full list (%s): %s", reason, names)
    return "\n".join(lines).encode(errors="replace").decode()


def _resolve_link(link: Path) -> Path | None:
    """Return the target of a symbolic link, or None if the link is circular."""
    try:
        return resolve_path(link)
    except OSError as error:
        if error.errno == errno.ELOOP:
            return None
        raise
