"""Load checkpoints with and without LayerNorm, read text, and open saved results.

Only these names are public. Submodules are internal, and may change.
"""

import warnings

import lazy_loader

# transformers imports a progress bar that asks for ipywidgets in a notebook. Ours need none.
warnings.filterwarnings("ignore", "IProgress not found")

# Names import on first use, so that `--help` and saved results never wait for torch. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
