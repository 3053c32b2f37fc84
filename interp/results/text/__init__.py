"""Results as sentences and printed tables."""
