"""The TransformerLens bridge as the analyses use it, with every workaround that it needs."""
