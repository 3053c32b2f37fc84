"""What a checkpoint's own tokenizer does about the BOS, which a bridge's tokenizer no longer shows.

TransformerLens makes a tokenizer put its BOS before every text, and gives one that has no BOS its EOS for one. So a
bridge's tokenizer is marked with what it did before, and `bos_use` reads that mark.
"""

import copy
from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer

from interp.data.encoder import BOS_MARK, BosUse, bos_use


def mark(tokenizer: Any, use: BosUse) -> None:
    vars(tokenizer)[BOS_MARK] = use


def mark_if_edited(tokenizer: Any) -> None:
    """Recognise a tokenizer that went through a bridge: no family's own puts its padding before every text."""
    if tokenizer.bos_token == tokenizer.eos_token == tokenizer.pad_token and bos_use(tokenizer) == "adds":
        mark(tokenizer, "has")


def mark_from_files(tokenizer: Any) -> None:
    """Mark the tokenizer of a bridge that the user booted, by reading it again. One built in memory has no files."""
    if BOS_MARK in vars(tokenizer):
        return
    mark_if_edited(tokenizer)
    with suppress(OSError, ValueError):
        own = AutoTokenizer.from_pretrained(tokenizer.name_or_path, local_files_only=True, trust_remote_code=False)
        mark(tokenizer, bos_use(own))


def unedited(tokenizer: Any) -> Any:
    """A bridge's tokenizer as its checkpoint has it, to save or to boot again. Any other is returned as it is."""
    if (use := vars(tokenizer).get(BOS_MARK, "adds")) == "adds":
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    del vars(tokenizer)[BOS_MARK]
    tokenizer.add_bos_token = tokenizer.init_kwargs["add_bos_token"] = False
    if use == "none":
        tokenizer.bos_token = tokenizer.init_kwargs["bos_token"] = None
    return tokenizer
