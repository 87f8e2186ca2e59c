"""The searchers, and the pipeline that they share."""
