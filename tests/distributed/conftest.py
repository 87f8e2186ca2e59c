from lifecycle import small_chunks, small_index  # noqa: F401
