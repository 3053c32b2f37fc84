"""The small transformer that the norm lab trains from scratch."""
