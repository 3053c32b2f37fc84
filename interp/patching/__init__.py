"""Activation patching: passes that compute only what a patch can change, and estimates of a patch's effect."""
