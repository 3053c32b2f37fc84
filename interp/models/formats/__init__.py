"""Checkpoint folders: transformers' own format, and normscope's two."""
