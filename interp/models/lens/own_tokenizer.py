"""What a checkpoint's own tokenizer does about the BOS, which a bridge's tokenizer no longer shows.

TransformerLens makes a tokenizer put its BOS before every text, and gives one that has no BOS its EOS for one.
"""

import copy
from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer

from interp.data.encoder import BosUse, bos_use

_ATTRIBUTE = "normscope_bos_use"


def remember_bos_use(bridge: Any, tokenizer: Any) -> None:
    vars(bridge)[_ATTRIBUTE] = bos_use(tokenizer)


def bos_use_of(bridge: Any) -> BosUse:
    """For a bridge that the user booted, the tokenizer is read again from its files, if it has any."""
    if _ATTRIBUTE not in vars(bridge):
        tokenizer = without_added_eos(bridge.tokenizer)
        with suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(
                tokenizer.name_or_path, local_files_only=True, trust_remote_code=False
            )
        remember_bos_use(bridge, tokenizer)
    return vars(bridge)[_ATTRIBUTE]


def with_bos_use(tokenizer: Any, use: BosUse) -> Any:
    """A tokenizer from a bridge with TransformerLens's changes undone. The one given is left as it is."""
    if bos_use(tokenizer) == use:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_bos_token = tokenizer.init_kwargs["add_bos_token"] = False
    if use == "none":
        tokenizer.bos_token = None
    return tokenizer


def without_added_eos(tokenizer: Any) -> Any:
    """For a tokenizer that may come from a bridge. No family's own puts its end-of-text token before every text."""
    is_edited = tokenizer.bos_token == tokenizer.eos_token and bos_use(tokenizer) == "adds"
    return with_bos_use(tokenizer, "has") if is_edited else tokenizer
