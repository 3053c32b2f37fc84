"""Documents that are not plain text: token ids, chats and sentence pairs. Also extra columns and token labels."""

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from tiny import END, TEXTS, value

import analyses
import interp
from interp.data.batches import Batch
from interp.data.corpus import Corpus
from interp.data.encoder import Encoder
from interp.data.pairs import Prompts
from interp.data.texts import load_documents
from interp.models.lens.model import Model, Tap

CHAT = [
    {"role": "user", "content": "Who met John?"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "Mary"},
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}[SEP]{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
SENTENCES = "The river rose overnight.", "The town woke to flooded streets."


def encoder_of(tokenizer):
    return Encoder(tokenizer, 512, len(tokenizer), causal=True)


def tokenised(source, encoder, max_tokens=512, pack=False, bos=False):
    return Corpus(load_documents(source), max_tokens, None, pack, bos).tokenise(encoder)


@pytest.fixture(scope="module")
def chatting(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    return interp.load(folder(), tokenizer=tokenizer, dtype="float64")


def test_token_ids_are_used_as_they_are(bridge, tmp_path):
    ids = [[5, 300, 7, 7], [399, 40]]  # No text is tokenised this way.
    frame = pd.DataFrame({"input_ids": ids})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.rename(columns={"input_ids": "Tokens"}).to_csv(tmp_path / "a.csv")
    padded = [{"input_ids": [0, 0, *row], "attention_mask": [0, 0] + [1] * len(row)} for row in ids]
    dataset = datasets.Dataset.from_pandas(frame)
    for source in (ids, padded, dataset, dataset.with_format("torch"), *tmp_path.iterdir()):
        assert [unit.tokens.tolist() for unit in tokenised(source, Model(bridge()).encoder).units] == ids
    row = torch.tensor(ids[:1])
    assert value(analyses.confidence(bridge(), row), "loss") == pytest.approx(tiny.plain()(row, labels=row).loss.item())


def test_an_id_outside_the_vocabulary_is_refused_with_its_row(bridge):
    with pytest.raises(interp.NormscopeError, match=r"(?s)2 documents.*Document 1 has the id 400.*Document 2"):
        analyses.confidence(bridge(), [[1, 2], [1, 400], [1] * 100 + [9999]])
    with pytest.raises(interp.NormscopeError, match=r"Document 0: .* not -100"):
        analyses.confidence(bridge(), [[1, -100]])


@pytest.mark.parametrize("bos", [False, True])
def test_a_chat_is_read_through_its_template_with_one_bos(chatting, bos):
    expected = chatting.tokenizer.apply_chat_template(CHAT)["input_ids"]
    for source in ([{"messages": CHAT}], [CHAT], CHAT, pd.DataFrame({"messages": [str(CHAT)]})):
        (unit,) = tokenised(source, Model(chatting).encoder, bos=bos).units
        assert unit.tokens.tolist() == expected
    assert expected.count(0) == 1


def test_a_chat_prompt_ends_where_the_assistant_goes_on(chatting):
    rows = interp.read_pairs([{"clean": CHAT[:1], "answer": "Mary"}, {"clean": CHAT, "answer": " John"}])
    asked, begun = Prompts(rows, 64, None, True).needing("a test").tokenise(Model(chatting).encoder).units
    assert chatting.tokenizer.decode(asked.tokens) == f"{END}user\nWho met John?[SEP]assistant\n"
    assert chatting.tokenizer.decode(begun.tokens).endswith("assistant\nMary")
    assert (asked.answer, begun.answer) == (tiny.ids("Mary").item(), tiny.ids(" John").item())


def test_only_the_assistants_turns_are_scored_on_request(chatting, bridge):
    chats = interp.read_texts([CHAT, CHAT[:2]], assistant_only=True)
    unit = tokenised(chats, Model(chatting).encoder).units[0]
    assert chatting.tokenizer.decode(unit.tokens[unit.scored]) == "a[SEP]Mary[SEP]"
    row = torch.tensor(unit.tokens[None]).long()
    expected = tiny.plain()(row, labels=row.where(torch.tensor(unit.scored), -100)).loss.item()
    result = analyses.confidence([chatting, chatting], chats)
    assert result.tables["documents"]["loss"][0] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(interp.NormscopeError, match="nothing to score"):
        analyses.confidence(chatting, chats, max_tokens=4)
    with pytest.raises(interp.NormscopeError, match="has no chat template"):
        analyses.confidence(bridge(), chats)


@pytest.mark.slow
def test_the_chat_template_of_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    encoder = encoder_of(tokenizer)
    (unit,) = tokenised(interp.read_texts([CHAT], assistant_only=True), encoder, bos=True).units
    assert unit.tokens.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode(unit.tokens[unit.scored]) == "a<|im_end|>Mary<|im_end|>"
    assert encoder.labels(unit.tokens[:2]) == ["<|im_start|>", "system"]


def test_a_packed_row_starts_with_one_bos(bridge):
    texts = [END + "a" * size for size in range(1, 12)]  # Some rows would start at a separator, too.
    rows = np.stack([unit.tokens for unit in tokenised(texts, Model(bridge()).encoder, 5, pack=True, bos=True).units])
    assert (rows[:, 0] == 0).all() and (rows[:, 1] != 0).all()
    assert (rows != 0).sum() > len("".join(texts).replace(END, "")) - 4


@pytest.mark.parametrize(
    "document",
    [
        SENTENCES,
        " [SEP] ".join(SENTENCES),
        "[CLS] {} [SEP] {} [SEP]".format(*SENTENCES),
        {"text": SENTENCES[0], "text_pair": SENTENCES[1]},
    ],
)
@pytest.mark.parametrize("max_tokens", [64, 12])
def test_a_bert_sentence_pair_runs_as_transformers_encodes_it(bridge, document, max_tokens):
    model = Model(bridge("bert"))
    options = {"truncation": True, "max_length": max_tokens, "return_token_type_ids": True, "return_tensors": "pt"}
    encoded = tiny.tokenizer(masked=True)(*SENTENCES, **options)
    found = tokenised([document, "One."], model.encoder, max_tokens)
    batch = Batch.of(found.units, model.device)
    assert batch.tokens[0].tolist() == encoded["input_ids"][0].tolist()
    assert found.record["documents_cut"] == (max_tokens == 12)
    with model.evaluating():
        final = model.capture(batch, [{"x": Tap("resid_post")}])[0]["x"][-1]
        torch.testing.assert_close(final[:1], tiny.plain("bert").double().bert(**encoded).last_hidden_state)


def test_sentence_pairs_for_models_without_token_types(bridge):
    assert tokenised([SENTENCES], Model(bridge("roberta")).encoder).units[0].token_types is None
    with pytest.raises(interp.NormscopeError, match="only a masked model"):
        analyses.confidence(bridge(), [SENTENCES])


def test_extra_columns_are_the_same_from_any_format(bridge, tmp_path):
    frame = pd.DataFrame({"text": TEXTS[:2], "size": [2, 10], "code": ["007", "1"], "real": [True, False]})
    frame = frame.assign(note=["x", None], group=[1, 1])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.json", orient="records")
    expected = frame.drop(columns=["text", "group"]).rename_axis("unit")
    for source in (frame, *tmp_path.iterdir(), interp.read_texts(frame, keep_columns=True)):
        found = tokenised(source, Model(bridge()).encoder)
        pd.testing.assert_frame_equal(found.extras(), expected)
        assert [unit.group for unit in found.units] == ["1", "1"]
    nested = [{"text": "a", "meta": {"set": "web"}, "tags": ["x"]}]
    assert interp.read_texts(nested, keep_columns=True) == [{"text": "a", "meta.set": "web"}]


def test_a_token_that_is_part_of_a_character_is_labelled_with_its_bytes():
    encoder = encoder_of(tiny.tokenizer())
    assert encoder.pieces(encoder.encode("中🙂a")) == [*(f"\\x{byte:x}" for byte in "中🙂".encode()), "a"]


def test_only_a_plain_bos_is_labelled_bos():
    tokenizer = tiny.tokenizer()
    assert encoder_of(tokenizer).labels([0]) == ["BOS"]
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>"})
    assert encoder_of(tokenizer).labels([tokenizer.bos_token_id]) == ["<|im_start|>"]
