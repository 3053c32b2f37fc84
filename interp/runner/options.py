"""The arguments of one call to an analysis, and the input that they describe."""

from types import SimpleNamespace

from interp.data.corpus import Corpus
from interp.data.pairs import Pairs, Prompts, read_pairs
from interp.data.texts import SAMPLE, load_documents
from interp.errors import NormscopeError


class Options(SimpleNamespace):
    """Each parameter of the analysis's declaration is an attribute, with its value already validated."""

    def corpus(self) -> Corpus:
        documents = load_documents(SAMPLE if self.texts is None else self.texts, limit=self.max_docs)
        return Corpus(documents, self.max_tokens, self.max_docs, self.pack, self.bos, self.texts is None)

    def prompts(self, pairs: Pairs) -> Prompts:
        self.refuse_packing("pairs")
        return Prompts(read_pairs(pairs, max_docs=self.max_docs), self.max_tokens, self.max_docs, self.bos is not False)

    def refuse_packing(self, kind: str) -> None:
        if self.pack:
            raise NormscopeError(f"pack=True joins documents, and has no meaning for {kind}.")
