"""The BOS follows the checkpoint's own tokenizer, although TransformerLens changes that tokenizer."""

import functools

import pytest
import tiny
import tiny_tasks
import torch
import transformers
from tiny import END, PAIRS, P, value
from tokenizers import processors
from transformer_lens.model_bridge import TransformerBridge

import analyses
import interp
from interp.data.corpus import Corpus
from interp.data.encoder import bos_use
from interp.models.lens.model import Model

START = 2  # The id of [CLS], which stands for <s>.
FIRST = {"adds": [START], "has": [], "none": []}  # What text starts with by default.


def tokenizer(use):
    """As Llama's, GPT-2's or Qwen's."""
    core = tiny.tokenizer().backend_tokenizer
    if use == "adds":
        core.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", START)])
    special = {"adds": {"bos_token": "[CLS]"}, "has": {"bos_token": END}, "none": {"eos_token": "<|im_end|>"}}[use]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{"eos_token": END} | special)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(use):
        path = tiny.save(tiny.plain(vocab_size=tiny.VOCAB + 1), tmp_path_factory.mktemp(use), with_tokenizer=False)
        tokenizer(use).save_pretrained(path)
        return path

    return folder


def expected(first):
    row = torch.tensor([first + tiny.ids(P)[0].tolist()])
    return tiny.plain(vocab_size=tiny.VOCAB + 1)(row, labels=row)


@pytest.mark.parametrize("use", FIRST)
def test_text_starts_as_the_tokenizer_starts_it_however_the_model_is_given(saved, use):
    bridge, own = interp.load(saved(use)), TransformerBridge.boot_transformers(str(saved(use)))
    again = interp.load(saved(use), tokenizer=bridge.tokenizer)
    result = analyses.confidence({"name": saved(use), "bridge": bridge, "own": own, "again": again}, [P])
    loss = expected(FIRST[use]).loss.item()
    assert [value(result, "loss", label) for label in result.provenance] == pytest.approx([loss] * 4, rel=1e-5)
    torch.testing.assert_close(interp.Plan([0, 1, 2]).logits(bridge, P), expected(FIRST[use]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("use", "first"), [("adds", [START]), ("has", [0]), ("none", [])])
def test_a_prompt_gets_a_bos_only_if_there_is_one(saved, use, first):
    result, logits = analyses.score(interp.load(saved(use)), PAIRS[:1]), expected(first).logits[0, -1]
    difference = logits[tiny.ids(" Mary")] - logits[tiny.ids(" John")]
    assert value(result, "clean") == pytest.approx(difference.item(), abs=1e-4)


def test_benchmarks_and_fine_tuning_follow_it_too(saved):
    examples = {"train": tiny_tasks.TRAIN[:8], "validation": tiny_tasks.VALIDATION[:4], "head_only": True, "epochs": 1}
    tasks, model = {"tasks": {"lambada": tiny_tasks.BENCHMARKS["lambada"]}}, interp.load(saved("adds"))
    for analysis, options, metric in (
        (analyses.benchmarks, tasks, "lambada_perplexity"),
        (analyses.layer_finetuning, examples, "loss"),
    ):
        default, on, off = (analysis({"m": model}, bos=bos, **options) for bos in (None, True, False))
        assert value(default, metric) == value(on, metric) != value(off, metric)
        assert default.provenance["m"]["bos"] is True


def test_a_chats_marker_never_joins_packed_documents(saved):
    corpus = Corpus({0: "Mary", 1: "Mary"}, 4, None, pack=True, bos=True)
    (row,) = corpus.tokenise(Model(interp.load(saved("none"))).encoder).units
    assert row.tokens.tolist() == [tiny.ids("Mary").item(), 0] * 2


@pytest.mark.parametrize("use", FIRST)
def test_a_bridges_tokenizer_is_saved_as_the_checkpoint_had_it(saved, use, tmp_path):
    model = interp.to_dyt(tiny.plain(vocab_size=tiny.VOCAB + 1))
    out = interp.save_converted(model, interp.load(saved(use)).tokenizer, tmp_path / "out")
    assert bos_use(interp.load(out).tokenizer) == use
