"""The compressed vector store: the codec, segments on disk, the manifest and docid tables."""
