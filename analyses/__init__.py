"""One question of several checkpoints, in one call. Each function returns an `interp.Result`.

The names in `__all__` are the public interface. Submodules are internal, and may change.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
