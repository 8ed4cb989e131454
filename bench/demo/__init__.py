"""`make demo`: a small fleet meets a herd, a pause and an eviction."""
