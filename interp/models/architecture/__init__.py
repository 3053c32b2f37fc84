"""The one description of a model: its family, norms, blocks and readout. Nothing here uses TransformerLens."""
