"""A real collection of short passages, extracted from two Debian packages: a dictionary and the Linux manual."""

import gzip
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PASSAGE_COUNT, MIN_WORDS, MAX_WORDS = 200_000, 8, 30
DICTIONARY_MARKUP = re.compile(r"\\[^\\]*\\|\[[^][]*(?:\[[^][]*\][^][]*)*\]|--[A-Z][\w. ]*|[{}]|^\s*\d+\. ", re.M)
PROSE = re.compile(r"[A-Z][\w\s,.;:'\"()/-]+[.:]")


def _iter_paragraphs(root: Path) -> Iterator[str]:
    """Yield each dictionary sense, note or quotation after its headword, then the manual's English prose."""
    headword, dictionary = "", gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes())
    for paragraph in dictionary.decode("latin-1").split("\n\n"):
        if match := re.match(r"(\S[^\\\n]*) \\", paragraph):
            headword = match[1]
        yield ("" if match else f"{headword}: ") + DICTIONARY_MARKUP.sub("", paragraph)
    for path in sorted(root.glob("usr/share/doc/*/Documentation/**/*.rst.gz")):
        paragraphs = gzip.decompress(path.read_bytes()).decode().split("\n\n")
        yield from (paragraph for paragraph in paragraphs if paragraph.isascii() and PROSE.fullmatch(paragraph.strip()))


def extract_passages() -> dict[str, str]:
    """Return an evenly spaced sample of the paragraphs. This needs `apt-get` and `dpkg-deb`, but installs nothing."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["apt-get", "download", "dict-gcide", "linux-doc-6.1"], cwd=directory, check=True)
        for package in Path(directory).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
        word_lists = (re.sub(r"\s+([,.])", r"\1", text).split() for text in _iter_paragraphs(Path(directory)))
        texts = list(dict.fromkeys(" ".join(words[:MAX_WORDS]) for words in word_lists if len(words) >= MIN_WORDS))
    return {f"d{row}": texts[row * len(texts) // PASSAGE_COUNT] for row in range(PASSAGE_COUNT)}
