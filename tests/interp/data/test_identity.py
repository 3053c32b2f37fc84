"""An input's digest covers all of it, and what releases saved is still recognised."""

import hashlib

import pytest
import tiny

import interp
from interp.data.corpus import Corpus
from interp.data.encoder import Encoder
from interp.data.pairs import Prompts
from interp.data.texts import load_documents

PAIR = {"clean": "John met Mary", "corrupt": "Mary met John", "answer": " Mary", "wrong": " John"}
SYSTEM = "You are a helpful assistant. " * 8


def encoder():
    return Encoder(tiny.tokenizer(), 512, tiny.VOCAB, causal=True)


def pairs(*rows, bos=True):
    return Prompts(interp.read_pairs(rows), 512, None, bos).needing("a test").tokenise(encoder()).units


def documents(texts, max_tokens=512, pack=False, bos=False):
    return Corpus(load_documents(texts), max_tokens, None, pack, bos).tokenise(encoder()).units


@pytest.mark.parametrize(
    "change",
    [{"corrupt": "Mary met Mary"}, {"answer": " a"}, {"wrong": " a"}, {"roles": {"END": -1}}, {"group": 1}, {"x": 1}],
)
def test_every_part_of_a_pair_is_in_its_identity(change):
    first, again, changed = (pair.identity for pair in pairs(PAIR, PAIR, PAIR | change))
    assert first == again != changed
    assert first.text == changed.text


def test_a_prompt_is_known_under_any_bos_and_in_its_mirror():
    (pair,), (mirror,) = pairs(PAIR), pairs(PAIR | {"clean": PAIR["corrupt"], "corrupt": PAIR["clean"]}, bos=False)
    assert (pair.identity.text, pair.identity.corrupt) == (mirror.identity.corrupt, mirror.identity.text)


def test_documents_that_share_their_start_are_different_inputs():
    first, second = documents([SYSTEM + "One.", SYSTEM + "Two."])
    assert first.identity.text != second.identity.text
    assert documents([SYSTEM + "One."], max_tokens=9, bos=True)[0].identity.text == first.identity.text
    rows = [documents([SYSTEM + end * 200], max_tokens=300, pack=True)[0] for end in "!?"]
    assert rows[0].text == rows[1].text and rows[0].identity.text != rows[1].identity.text


def test_what_releases_saved_is_recognised():
    (pair,), (named,), (document,) = pairs(PAIR), pairs(PAIR | {"roles": {"END": -1}}), documents([SYSTEM])
    assert named.digest == pair.digest
    assert hashlib.sha256(PAIR["clean"].encode()).hexdigest()[:16] == pair.identity.text
    assert hashlib.sha256(SYSTEM[:200].encode()).hexdigest()[:16] in document.known_as
