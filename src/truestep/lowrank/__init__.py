"""Replace dense matrices by low-rank factors."""
