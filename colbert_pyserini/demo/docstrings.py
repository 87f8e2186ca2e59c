"""A collection that needs no download: the standard library's docstrings."""

import builtins
import importlib
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

# A fixed list, because importing some modules opens a window or a browser, or changes the terminal.
MODULES = """
    argparse array ast asyncio atexit base64 binascii bisect builtins bz2 calendar cmath cmd collections
    compileall concurrent.futures configparser contextlib contextvars copy csv dataclasses datetime
    difflib dis email email.message email.utils enum filecmp fileinput fnmatch fractions functools gc
    getopt getpass glob graphlib gzip hashlib heapq hmac html html.parser http.client http.cookies http.server
    importlib inspect io ipaddress itertools json keyword linecache locale logging logging.handlers lzma math
    mimetypes operator os os.path pathlib pickle pkgutil platform pprint queue random re runpy sched secrets
    selectors shelve shlex shutil signal socket socketserver sqlite3 ssl statistics string struct subprocess
    sys sysconfig tarfile tempfile textwrap threading time timeit tokenize tomllib traceback tracemalloc
    unicodedata unittest urllib.parse urllib.request uuid warnings weakref webbrowser xml.etree.ElementTree
    zipfile zlib
""".split()  # noqa: SIM905 (one name on each line would fill two screens)

MIN_WORDS = 7
MAX_WORDS = 50


def load_docstring_passages() -> list[tuple[str, str]]:
    """Return deterministic pairs such as `("shutil.copytree", "shutil.copytree: Recursively copy ...")`."""
    # In an isolated interpreter, because torch, transformers and notebooks patch this one's standard library.
    process = subprocess.run([sys.executable, "-I", "-S", "-B", __file__], stdout=subprocess.PIPE, check=True)
    return [(docid, text) for docid, text in json.loads(process.stdout)]


def _read_passages() -> list[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for module_name in MODULES:
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            continue  # Python can be built without ssl, sqlite3 or a compression library.
        for name, docstring in _iter_docstrings(module):
            docid = name if module is builtins else f"{module_name}.{name}"
            text = _extract_first_sentences(docstring)
            if len(text.split()) >= MIN_WORDS:
                names.setdefault(text, []).append(docid)
    # Of aliases, such as `random.shuffle` and `random.Random.shuffle`, keep the shortest.
    docids = {text: min(aliases, key=len) for text, aliases in names.items()}
    return sorted((docid, f"{docid}: {text}") for text, docid in docids.items())


def _iter_docstrings(module: Any) -> Iterator[tuple[str, str]]:
    """Yield the names and docstrings of a module's public functions and classes, and of their methods."""
    for name in sorted(getattr(module, "__all__", vars(module))):
        value = vars(module).get(name)  # Unlike getattr, this triggers no deprecation warning.
        if name.startswith("_") or not (inspect.isroutine(value) or inspect.isclass(value)):
            continue
        if inspect.isclass(value) and value.__name__ != name:
            continue  # Such as `sqlite3.Date`, which is `datetime.date`.
        yield name, value.__doc__ or ""
        if inspect.isclass(value):
            for method_name, method in sorted(vars(value).items()):
                if not method_name.startswith("_") and inspect.isroutine(method):
                    yield f"{name}.{method_name}", getattr(value, method_name).__doc__ or ""


def _extract_first_sentences(docstring: str) -> str:
    """Return the first sentences, up to about `MAX_WORDS` words, without examples or leading signatures."""
    prose = inspect.cleandoc(docstring).partition(">>>")[0]
    prose = re.sub(r"\A(?:[\w.]+\(.*\)(?: *-+>.*)?\n+)+(?=\s*\S)", "", prose)
    words: list[str] = []
    for sentence in re.split(r"(?<=\.)\s+", prose):
        if len(words) >= MIN_WORDS and len(words) + len(sentence.split()) > MAX_WORDS:
            break
        words += sentence.split()
    return " ".join(words[: 2 * MAX_WORDS])


if __name__ == "__main__":
    print(json.dumps(_read_passages()))
