"""Tasks as people bring them: other column names, ids, sets and phrases. Also the built-in tasks."""

import json
import warnings

import pandas as pd
import pytest
import tiny
import transformers
from tiny import PAIRS, P
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import interp
from interp.data.encoder import Encoder
from interp.data.pairs import Prompts

WAR = "The war lasted from the year 1732 to the year 17"
YEARS = [f"{year:02}" for year in range(100)]


def units(pairs, tokenizer=None, bos=True, **needs):
    tokenizer = tokenizer or tiny.tokenizer()
    prompts = Prompts(interp.read_pairs(pairs), 64, None, bos).needing("the method", **needs)
    return prompts.tokenise(Encoder(tokenizer, 64, len(tokenizer), causal=True)).units


def ids(text):
    return tuple(tiny.ids(text)[0].tolist())


@pytest.fixture
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: it marks the start of a text as the start of a word, and falls back on bytes."""
    merges = [("▁", "w"), ("▁w", "a"), ("▁wa", "l"), ("▁wal", "k"), ("i", "n"), ("in", "g"), ("▁", "ing"), ("▁", ".")]
    merges.append(("▁walk", "ing"))
    pieces = ["<s>", *"▁Hewaslking5.0", *map("".join, merges), *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(dict.fromkeys(pieces))}, merges, byte_fallback=True)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def test_other_column_names_are_mapped_and_the_error_shows_how(tmp_path):
    path = tmp_path / "task.csv"
    path.write_text("My task\nprompt,corrupted,correct_idx,incorrect_idx\nA man said,A girl said,339,373\n")
    columns = {"clean": "prompt", "corrupt": "corrupted", "answer_id": "correct_idx", "wrong_id": "incorrect_idx"}
    with pytest.raises(interp.NormscopeError, match="Columns found: 'prompt', 'corrupted', 'correct_idx'") as error:
        interp.read_pairs(path)
    assert f"columns={columns}" in str(error.value) and "--columns clean=prompt" in str(error.value)
    (pair,) = units(interp.read_pairs(path, columns=columns))
    assert (pair.answer, pair.wrong, pair.extras) == (339, 373, {})
    with pytest.raises(interp.NormscopeError, match=r"no 'corrupt' prompt.*columns=\{'corrupt': 'corrupted'\}"):
        units(interp.read_pairs(path, columns={"clean": "prompt"}), corrupt=True)


def test_a_task_as_typed_by_hand(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\nClean,Answer ID,kind\nA,7.0, cafe\u0301 \n```\n", encoding="utf-8")
    assert interp.read_pairs(tmp_path / "a.csv") == [{"clean": "A", "answer_id": 7, "kind": "caf\xe9"}]


def test_a_field_of_a_nested_object_can_be_mapped(tmp_path):
    rows = [{"case": 1, "rewrite": {"prompt": "Paris is in", "target": {"str": " France", "id": "Q142"}}}]
    (tmp_path / "facts.json").write_text(json.dumps(rows))
    found = interp.read_pairs(
        tmp_path / "facts.json", columns={"clean": "rewrite.prompt", "answer": "rewrite.target.str"}
    )
    assert found == [{"clean": "Paris is in", "answer": " France", "case": 1, "rewrite.target.id": "Q142"}]


def test_an_integer_answer_stays_text_with_a_warning_that_names_answer_id():
    with pytest.warns(UserWarning, match="'answer_id'"):
        assert interp.read_pairs([{"clean": P, "answer": 339}]) == [{"clean": P, "answer": "339"}]
    with pytest.warns(UserWarning, match="'answer_id'"):  # As a CSV file gives it.
        assert units([{"clean": P, "answer": "339"}])[0].answers == (ids("339"),)


def test_sets_phrases_and_ids_survive_each_kind_of_file(tmp_path, no_warning):
    for pairs in (interp.greater_than(2), interp.induction(2)):
        frame = pd.DataFrame(pairs).drop(columns=["roles", "year"], errors="ignore")
        frame.to_csv(tmp_path / "a.csv")
        frame.to_excel(tmp_path / "a.xlsx")
        frame.to_parquet(tmp_path / "a.parquet")
        frame.to_json(tmp_path / "a.json", orient="records")
        assert all(interp.read_pairs(path) == frame.to_dict("records") for path in tmp_path.iterdir())


def test_digits_that_continue_a_number_get_no_warning(no_warning):
    (pair,) = units([{"clean": WAR, "answer": YEARS[33:], "wrong": YEARS[:33]}])
    assert (pair.answers, pair.wrongs) == (tuple(map(ids, YEARS[33:])), tuple(map(ids, YEARS[:33])))


def test_a_phrase_is_kept_whole_and_nothing_in_a_set_counts_twice():
    (pair,) = units([{"clean": P, "answer": " Anastasia", "wrong": [" John", " John", " John Smith", " Mary"]}])
    assert (pair.answers, pair.wrongs) == ((ids(" Anastasia"),), (ids(" John"), ids(" Mary")))
    with pytest.raises(interp.NormscopeError, match=r"must be one token here, but is \[' "):
        _ = pair.answer
    with pytest.raises(interp.NormscopeError, match="a set of 2"):
        _ = pair.wrong


@pytest.mark.filterwarnings("ignore:.*no leading space")
@pytest.mark.parametrize(
    ("answer", "pieces"), [("ing", ["ing"]), ("5", ["5"]), (".", ["."]), (" walk", ["▁walk"]), (" 5", ["▁", "5"])]
)
def test_a_sentencepiece_answer_gains_no_word_start_mark(sentencepiece, answer, pieces):
    (pair,) = units([{"clean": "He was walk", "answer": answer}], sentencepiece)
    assert sentencepiece.convert_ids_to_tokens(list(pair.answers[0])) == pieces


def test_sentencepiece_labels_keep_their_spaces_and_bytes(sentencepiece):
    encoder = Encoder(sentencepiece, 64, len(sentencepiece), causal=True)
    assert encoder.pieces(encoder.encode("walking é")) == [" walking", " ", "\\xc3", "\\xa9"]


def test_a_prompt_that_ends_in_a_space_is_used_as_typed_with_a_warning():
    with pytest.warns(UserWarning, match="ends in a space.*as 'I gave it to'"):
        (pair,) = units([{"clean": "I gave it to ", "answer": "Mary"}], bos=False)
    assert (tuple(pair.tokens), pair.answers) == (ids("I gave it to "), (ids("Mary"),))


def test_a_pair_needs_only_what_the_method_reads():
    fact, unaligned = {"clean": P, "answer": " Mary"}, {"clean": P, "corrupt": "Hi"}
    assert [(pair.answers, pair.wrongs) for pair in units([fact, unaligned])] == [((ids(" Mary"),), ()), ((), ())]
    assert units([fact | {"wrong": " Anastasia"}], answer=True, single_tokens=True)[0].answer == ids(" Mary")[0]


def test_all_bad_pairs_are_reported_at_once_with_counts_by_cause():
    good = PAIRS[0]
    pairs = [*[good | {"corrupt": "Hi"}] * 5, good, good | {"answer": " Anastasia"}, good | {"wrong": None}]
    with pytest.raises(interp.NormscopeError) as error:
        units(pairs, corrupt=True, answer=True, wrong=True, single_tokens=True)
    lines = str(error.value).splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "The pairs have 7 problems.",
        "Prompts of different lengths: 5 pairs, such as",
        "More than one token under 'answer': 1 pair",
        "No 'wrong' answer: 1 pair",
        "interp.usable_pairs(pairs, model) leaves out pairs of unequal length.",
    ]
    assert [line.split()[1].strip(":") for line in lines if line.startswith("  Pair")] == list("01267")
    with pytest.warns(UserWarning, match="6 of 8 pairs were left out. Prompts of different lengths: 5"):
        assert interp.usable_pairs(pairs, tiny.tokenizer(), single_tokens=True) == interp.read_pairs([good, pairs[-1]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer_id": " he"}, "must hold token ids"),
        ({"answer_id": "20.000"}, "must hold token ids"),
        ({"answer_id": 400}, "answer has the id 400"),
        ({"answer_id": 3, "answer": " a"}, "not both"),
        ({"answer": [" a", ""]}, "has an empty answer"),
        ({"answer": [" a", " b"], "wrong": [" b"]}, "are the same token"),
        ({"answer": " a" * 10_000}, "longer than the model's context"),
        ({"clean": [5, 6], "roles": {"S": " John"}}, "the prompt is token ids"),
    ],
)
def test_a_bad_cell_is_named(row, message):
    with pytest.raises(interp.NormscopeError, match=f"Pair 0.*{message}"):
        units([{"clean": P} | row])


def test_the_four_pairs_of_a_scene_share_a_group_and_a_user_can_name_theirs():
    assert pd.factorize(pd.Series([pair.group for pair in units(interp.ioi(8))]))[0].tolist() == [0] * 4 + [1] * 4
    rows = interp.read_pairs([{"clean": P, "item": 3.0}, {"clean": P, "item": None}], columns={"group": "item"})
    assert [pair.group for pair in units(rows)] == ["3", None]


def test_three_unrelated_names_change_only_the_corrupt_prompt():
    pairs = interp.ioi(16, corruption="abc")
    assert interp.ioi(3, corruption="abc") == pairs[:3]
    for pair, swapped in zip(pairs, interp.ioi(16), strict=True):
        assert pair | {"corrupt": swapped["corrupt"]} == swapped
        changed = {new for old, new in zip(pair["clean"].split(), pair["corrupt"].split(), strict=True) if old != new}
        assert len(changed - set(pair["clean"].split())) == 3


@pytest.mark.parametrize("bos", [False, True])
def test_induction_differs_only_after_the_earlier_copy(bos):
    pairs = interp.induction(8, length=7, tokenizer=tiny.tokenizer())
    assert interp.induction(2, length=7, tokenizer=tiny.tokenizer()) == pairs[:2]
    for pair in units(pairs, bos=bos, corrupt=True):
        at = {role: position for position, role in pair.roles.items()}
        assert pair.differences == [at["NEXT"]] == [at["MATCH"] + 1]
        assert pair.tokens[at["MATCH"]] == pair.tokens[-1] and pair.tokens[bos:].min() > 4
        assert (pair.answer, pair.wrong) == (pair.tokens[at["NEXT"]], pair.corrupt[at["NEXT"]])


@pytest.mark.slow
def test_greater_than_years_are_two_tokens_for_gpt2(no_warning):
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    pairs = interp.greater_than(40)
    assert pairs == interp.greater_than(40, tokenizer=tokenizer)
    for pair in units(pairs, tokenizer, corrupt=True, answer=True, wrong=True, single_tokens=True):
        assert (len(pair.tokens), pair.differences, pair.roles) == (13, [8], {8: "YY", 12: "END"})
        assert pair.wrongs[-1] == (pair.tokens[8],) and len(pair.answers) == 99 - pair.extras["year"]


def test_greater_than_is_refused_where_digits_are_taken_three_at_a_time():
    words = ["?", "year", *(f"{n:0{size}}" for size in (1, 2, 3) for n in range(10**size))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    in_threes = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), in_threes])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    with pytest.raises(interp.NormscopeError, match=r"writes 'year 1732' as \['year', '173', '2'\]"):
        interp.greater_than(1, tokenizer=tokenizer)
    with pytest.raises(interp.NormscopeError, match=r"so the model never sees '\d\d' after ' 1\d'"):
        Prompts(interp.greater_than(1), 64, None, True).needing("a test").tokenise(Encoder(tokenizer, 64, 2000, True))
