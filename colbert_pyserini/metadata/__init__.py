"""Passage metadata: its types, its encoding in an index, and `where` conditions. Nothing here starts the JVM."""
