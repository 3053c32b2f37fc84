"""`normscope reproduce`, on tiny models."""

import re
import shutil
import sys
from dataclasses import replace

import pytest
import tiny
from browser import needs_browser

import analyses
import interp
from analyses.cli import main
from analyses.reproduce.papers import PAPERS, circuits
from analyses.reproduce.sizes import SIZES
from interp.loading.names import PUBLISHED
from interp.results.text.tables import markdown_cell, rounded

pytestmark = pytest.mark.slow

READING = {"max_docs": 4, "max_tokens": 24}
SMALL = dict.fromkeys(["text", "divergence", "sinks", "order", "similarity", "curves"], READING) | {
    "maps": {"max_docs": 32, "max_tokens": 32},
    "pairs": 4,
    "cause_pairs": 2,
    "head_pairs": 2,
    "loops": (1, 2),
    "permutations": 2,
    "theory": {"width": 8, "depths": [1, 2], "seeds": 2},
}
TRAINING = {"steps": 10, "seeds": 1, "learning_rates": 0.01, "batch_size": 2, "held_out_tokens": 64}
TRAINING["architecture"] = {"width": 16, "depth": 2, "heads": 2, "context": 16}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(SIZES, "quick", replace(SIZES["quick"], **SMALL))
    monkeypatch.setitem(SIZES, "full", replace(SIZES["full"], **SMALL, training=TRAINING))
    # The tiny tokenizer keeps too few names whole for a corrupt prompt of three others.
    monkeypatch.setattr(circuits, "ioi", lambda n, seed, tokenizer, **_: interp.ioi(n, seed, tokenizer=tokenizer))


def reproduce(out, *arguments, figures="none"):
    return main(["reproduce", *map(str, arguments), "--out", str(out), "--figures", figures])


def rows(page):
    """Each claim's cells, from the published one to the note. A repeated title is a paired difference."""
    found = {}
    for line in page.read_text(encoding="utf-8").splitlines():
        if line.startswith("| "):
            title, *cells = line[2:-2].split(" | ")
            found.setdefault(title.rstrip(" †≡"), []).append(cells)
    return found


def printed(row, **style):
    return markdown_cell(rounded(*row[["value", "low", "high"]].iloc[0], **style))


def test_every_claim_gets_a_figure_and_it_is_the_analysis_own(folder, tmp_path, capsys):
    models = {"a": folder(), "free": folder("gpt2-ln-free")}
    assert reproduce(tmp_path, *(f"{label}={path}" for label, path in models.items())) == 0
    said = capsys.readouterr().out
    empty = set()
    for paper in PAPERS.values():
        found = rows(tmp_path / f"{paper.name}.md")
        assert all(what in said for what in paper.not_run)
        for section in paper.sections:
            if f"- {section.title}: it trains" in (tmp_path / f"{paper.name}.md").read_text(encoding="utf-8"):
                empty.add(section.title)
                continue
            for claim in section.claims:
                assert claim.what in said
                if found[markdown_cell(claim.what)][0][-2] == "–":
                    empty.add(claim.what)
            for part, views in section.figures.items():
                assert set(views) <= set(interp.load_result(tmp_path / paper.name / part).views)
    # The tiny LN-free model has no IOI gap to divide by. The test of --published covers those four claims.
    improvements = {what for what in empty if "improvement" in what.lower() or "SD over layers" in what}
    frozen = {what for what in empty if "frozen" in what}  # Only the original has norms to freeze.
    pages = rows(tmp_path / "ln-free.md") | rows(tmp_path / "sinks.md")
    assert len(frozen) == 4 and all(pages[markdown_cell(what)][0][1] != "–" for what in frozen)
    assert empty - improvements - frozen == {"AttnResLn-N (%)", "What can replace a norm", "DyT's α", "Warm-up"}

    found, direct = rows(tmp_path / "ln-free.md"), analyses.confidence(models, **READING)
    loss, gap = (table.query("metric == 'loss'") for table in (direct.summary, direct.differences))
    assert found["Loss (nats)"] == [
        ["2.96; 2.98; 3.05. Medium: 2.71; 2.74; 2.80", printed(loss[:1]), printed(loss[1:]), ""],
        [printed(gap, signed=True)],
    ]
    jsd = direct.summary.query("metric == 'jsd' and checkpoint == 'free'")
    assert found["JSD from the original (nats)"][0][1:3] == ["–", printed(jsd)]
    assert found["NMAE (%): next token, all positions"][0][2].startswith("0.00")
    last = analyses.layer_order(models["a"], plans=[0, 1], **READING).summary.query("metric == 'plan_1_loss_increase'")
    assert rows(tmp_path / "layer-order.md")["The last"][0][1] == printed(last)
    neurons = interp.load_result(tmp_path / "ln-free" / "neurons").tables["neurons"]
    assert ", ".join(map(str, neurons["neuron"][3:])) == found["Top three entropy neurons"][0][1]


def test_it_resumes_and_never_reuses_a_part_whose_inputs_changed(folder, tmp_path, capsys, monkeypatch):
    out, model, text = tmp_path / "out", shutil.copytree(folder(), tmp_path / "model"), tmp_path / "text.txt"

    def ran(*arguments):
        assert reproduce(out, f"a={model}", *arguments, "--paper", "dyt") == 0
        return re.findall(r"Running curves on (\w+)", capsys.readouterr().err)

    assert ran() == ["a"]
    page = (out / "dyt.md").read_bytes()
    assert ran() == []
    assert (out / "dyt.md").read_bytes() == page
    assert not (out / "ln-free.md").exists()
    next(out.glob("parts/*/0/summary.parquet")).write_text("damaged")
    assert ran() == ["a"]
    assert ran(f"b={folder('gpt2-ln-free')}") == ["b"]
    for line in tiny.TEXTS[:2]:
        text.write_text(line)
        assert ran("--text", text) == ["a"]
    tiny.save(tiny.plain(seed=1), model)
    (out / "dyt" / "mine.txt").write_text("mine")
    assert ran() == ["a"]
    assert (out / "dyt" / "mine.txt").exists()
    monkeypatch.setattr("interp.runner.store._code", lambda: "edited")
    assert ran() == ["a"]


def test_the_full_size_trains(folder, tmp_path):
    assert reproduce(tmp_path, folder(), "--full", "--paper", "dyt", "norm-placement") == 0
    for name in ("dyt", "norm-placement"):
        found = rows(tmp_path / f"{name}.md")
        for section in PAPERS[name].sections:
            assert all(found[markdown_cell(claim.what)][0][1] != "–" for claim in section.claims)
            for part, views in section.figures.items():
                assert set(views) <= set(interp.load_result(tmp_path / name / part).views)
    trained = interp.load_result(tmp_path / "dyt" / "replacements")
    gap = tiny.value(trained, "loss", "DyT") - tiny.value(trained, "loss", "LayerNorm")
    assert float(rows(tmp_path / "dyt.md")["Loss (nats): DyT − LayerNorm"][0][1]) == pytest.approx(gap, rel=0.01)


def test_the_published_patching_statistic_is_against_the_control(folder, tmp_path, monkeypatch):
    command = sys.modules["analyses.cli.reproduce"]
    assert set(command.THEIRS[1:]) <= PUBLISHED.keys()
    models = [str(folder(seed=seed)) for seed in range(3)]
    monkeypatch.setattr(command, "THEIRS", models)
    assert reproduce(tmp_path, "--published", f"bert={folder('bert')}", "--paper", "ln-free") == 0
    gain = analyses.patching(models[1:], max_docs=4).tables["improvement_summary"].set_index("averaging")
    found = rows(tmp_path / "ln-free.md")
    for averaging, mean, spread in [
        ("per_pair", "Improvement in a layer's error, averaged last", "Its SD over layers"),
        ("mean_first", "The improvement, averaged first", "That one's SD over layers"),
    ]:
        row = gain.loc[averaging]
        assert found[mean][0][3] == markdown_cell(rounded(row["mean"], row["mean_low"], row["mean_high"], signed=True))
        assert float(found[spread][0][3]) == pytest.approx(row["sd"], rel=0.01)
    page = (tmp_path / "ln-free.md").read_text(encoding="utf-8")
    assert "on bert: The paper compares versions of one model" in page
    assert "LN-free twin of" not in page


def test_other_families_and_depths_stand_side_by_side(folder, tmp_path):
    models = [f"bert={folder('bert')}", f"deep|neox={folder('neox', num_hidden_layers=6)}"]
    assert reproduce(tmp_path, *models, "--paper", "ff-maps", "layer-order") == 0
    bert, neox = rows(tmp_path / "ff-maps.md")["AttnResLn-N (%)"][0][1:3]
    assert re.match(r"\d", bert)
    assert neox == "–"
    assert rows(tmp_path / "layer-order.md")["Claim"][0][1:3] == ["bert", r"deep\|neox"]
    assert "Paired difference" not in rows(tmp_path / "layer-order.md")
    assert len([*tmp_path.glob("layer-order/order*")]) == 2


def test_a_twin_is_called_ours(folder, tmp_path, capsys):
    assert reproduce(tmp_path, folder(), f"{folder()}:ln-free", "--paper", "dyt") == 0
    for said in (capsys.readouterr().out, (tmp_path / "dyt.md").read_text(encoding="utf-8")):
        assert "made by normscope" in " ".join(said.split())
        assert "Of a straight line †" in said


@needs_browser
def test_it_writes_figures(tmp_path):
    assert reproduce(tmp_path, "--paper", "norm-placement", figures="svg") == 0
    assert b"<svg" in (tmp_path / "norm-placement" / "theory" / "depths.svg").read_bytes()


def test_mistakes_are_refused_before_any_work(folder, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    for out, arguments, message in [
        (tmp_path, [folder()], "did not write it"),
        (tmp_path / "out", [folder("gpt2-ln-free")], "Name its original first"),
        (tmp_path / "out", [folder(), folder()], "given twice"),
        (tmp_path / "out", [folder(), tmp_path / "missing"], "no folder"),
        (tmp_path / "out", [folder(), "--size", "poster"], "size"),
    ]:
        assert reproduce(out, *arguments) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_circuits_claims_are_the_analyses_own_figures(folder, tmp_path):
    assert reproduce(tmp_path, f"a={folder()}", f"free={folder('gpt2-ln-free')}", "--paper", "circuits") == 0
    found = rows(tmp_path / "circuits.md")
    assert all("–" not in found[markdown_cell(claim.what)][0] for s in circuits.PAPER.sections for claim in s.claims)
    pairs = interp.greater_than(8, tokenizer=tiny.tokenizer())
    ranking = analyses.edge_patching(folder(), pairs[:4], metric="probability_difference")
    circuit = interp.Circuit.top(ranking, 200)
    scored = analyses.faithfulness(folder(), pairs[4:], circuit=circuit, metric="probability_difference").summary
    assert found["With the top 200 edges"][0][1] == printed(scored.query("metric == 'circuit_score'"))
    assert found["Edges left after pruning"][0][1] == str(len(circuit))
