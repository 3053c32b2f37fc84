"""The graph of a model's edges, circuits in it, and the passes that patch edges and paths."""
