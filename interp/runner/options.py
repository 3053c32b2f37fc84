"""The arguments of one call to an analysis, and the input that they describe."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, dataclass_transform

from interp.data.corpus import Corpus
from interp.data.pairs import Pairs, Prompts, read_pairs
from interp.data.texts import SAMPLE, Texts, load_documents
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.loading.checkpoints import Device, DType


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)


class Options(_Frozen):
    """The options that analyses share, already validated. A subclass lists one analysis's own, by their names."""

    models: Any = None
    texts: Texts | None = None
    pairs: Pairs | None = None
    norms: Literal["live", "frozen", "restored", "both", "crossed"] | None = None  # None if nothing is changed.
    by: str | None = None
    resume: str | Path | None = None
    max_tokens: int = 512
    max_docs: int | None = None
    pack: bool = False
    bos: bool | None = None
    batch_size: int | None = None
    seed: int = 0
    device: "Device" = None
    dtype: "DType" = None
    tokenizer: Any = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """From a call's arguments. A subclass fills in here the defaults that depend on other options."""
        return cls(**given)

    def __post_init__(self) -> None:
        """Refuse options that conflict."""
        if self.pairs is not None and self.texts is not None:
            raise NormscopeError("Give pairs or texts, not both.")

    def corpus(self) -> Corpus:
        documents = load_documents(SAMPLE if self.texts is None else self.texts, limit=self.max_docs)
        return Corpus(documents, self.max_tokens, self.max_docs, self.pack, self.bos, self.texts is None)

    def prompts(self, pairs: Pairs) -> Prompts:
        self.refuse_packing("pairs")
        return Prompts(read_pairs(pairs, max_docs=self.max_docs), self.max_tokens, self.max_docs, self.bos is not False)

    def refuse_packing(self, kind: str) -> None:
        if self.pack:
            raise NormscopeError(f"pack=True joins documents, and has no meaning for {kind}.")
