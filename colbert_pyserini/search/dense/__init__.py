"""Dense retrieval: candidates from the lists of the nearest centroids, and the rule for when to stop."""
