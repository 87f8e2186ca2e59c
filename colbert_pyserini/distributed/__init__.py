"""Building and searching on a Ray cluster. This package is imported only when `ray` is set.

`session` connects to Ray, and `build_runner` runs a build's tasks on it. In a search, the driver encodes the query,
runs BM25 and ranks (`engine`), while each worker (`pool`, `search_worker`) scores and searches one of the `shards`.
"""
