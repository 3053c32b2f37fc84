"""One question of several checkpoints, in one call. Each function returns an `interp.Result`.

Only these names are public. Submodules are internal, and may change.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
