"""Input size limits. Each is far above the sizes in real collections and topics."""

MAX_DOCID_BYTES = 1_024
MAX_PASSAGE_CHARACTERS = 10_000_000
MAX_QUERY_CHARACTERS = 100_000
MAX_HITS = 10_000_000
MAX_QUERY_VECTORS = 8_192
