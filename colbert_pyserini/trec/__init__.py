"""What a retrieval experiment reads and writes: collections, topics, judgments, runs and their provenance."""
