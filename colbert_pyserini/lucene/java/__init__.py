"""Finding and installing a Java runtime."""

from colbert_pyserini.lucene.java.installation import find_java, install_java

__all__ = ["find_java", "install_java"]
