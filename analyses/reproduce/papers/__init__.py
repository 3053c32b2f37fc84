"""One file for each paper. Published values are quoted, and never enter a computation."""

from analyses.reproduce.papers import circuits, dyt, ff_maps, layer_order, ln_free, norm_placement, sinks

_MODULES = (ln_free, sinks, ff_maps, layer_order, dyt, norm_placement, circuits)
PAPERS = {module.PAPER.name: module.PAPER for module in _MODULES}
