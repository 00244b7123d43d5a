"""Score following, and comparison of a performance with its score."""
