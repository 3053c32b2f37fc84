"""Load checkpoints with and without LayerNorm, read text, and open saved results.

Only these names are public. Submodules are internal, and may change.
"""

import lazy_loader

# Names import on first use, so that `--help` and saved results never wait for torch. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
