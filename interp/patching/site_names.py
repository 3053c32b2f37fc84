"""The keys of `sites.SITES`, for signatures, which must not import torch."""

from typing import Literal

SiteName = Literal["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z", "q", "k", "v", "neurons"]
