"""Terrier and Lucene in one process. A process has one JVM, and its class path is fixed when it starts."""

import sys
from typing import Any, override

import pyterrier as pt

from colbert_pyserini.errors import SetupError

_HINT = "Call colbert_pyserini.pyterrier.share_java() before anything uses Java."


class LuceneInitializer(pt.java.JavaInitializer):
    """PyTerrier finds this through an entry point. It does nothing unless `share_java` has enabled it."""

    is_enabled = False

    @override
    def condition(self) -> bool:
        return self.is_enabled

    @override
    def priority(self) -> int:
        return sys.maxsize  # Last, since it starts the JVM. Terrier's jars thus come first, and keep their logger.

    @override
    def pre_init(self, jnius_config: Any) -> None:
        from colbert_pyserini.lucene.jvm import start_jvm

        start_jvm()


def share_java() -> None:
    """Start Java with both Terrier and Lucene. Re-ranking and dense retrieval use no Java, and do not need this.

    Raises:
        SetupError: Java has already started without one of them.
    """
    if pt.java.started() and _has_lucene():
        return
    if _is_jvm_running():
        raise SetupError(f"Java has already started, without {'Terrier' if _has_lucene() else 'Lucene'}. {_HINT}")
    LuceneInitializer.is_enabled = True
    pt.java.init()


def check_java() -> None:
    """Raise `SetupError` if PyTerrier has started Java without Lucene."""
    if pt.java.started() and not _has_lucene():
        raise SetupError(f"This needs Lucene, and PyTerrier has started Java without it. {_HINT}")


def _is_jvm_running() -> bool:
    return getattr(sys.modules.get("jnius_config"), "vm_running", False)


def _has_lucene() -> bool:
    return _is_jvm_running() and any("anserini" in jar for jar in sys.modules["jnius_config"].get_classpath())
