"""`normscope reproduce`: the papers' claims beside ours."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from analyses.cli.ledger import Ledger
from analyses.cli.output import SizeFlag
from interp.errors import NormscopeError

OURS = ["gpt2", "gpt2:ln-free"]
THEIRS = ["gpt2", "paper-small-vanilla", "paper-small-ln-free"]

Switch = Annotated[bool, Parameter(negative=())]
Papers = list[Literal["ln-free", "sinks", "ff-maps", "layer-order", "dyt", "norm-placement", "circuits"]]


def reproduce(
    models: Annotated[list[str] | None, Parameter(name="MODEL")] = None,
    /,
    *,
    published: Switch = False,
    paper: Annotated[Papers | None, Parameter(consume_multiple=True)] = None,
    full: Switch = False,
    text: Path | None = None,
    column: str = "text",
    out: Path = Path("normscope-findings"),
    figures: Literal["png", "pdf", "svg", "html", "none"] = "png",
    size: SizeFlag = "screen",
    device: str | None = None,
) -> None:
    """Set the papers' claims beside ours, and write the tables and figures. Repeating a call resumes it.

    Args:
        models: The columns: an original, then its twins or other models. LABEL=MODEL names one. By default gpt2 and
            gpt2:ln-free, which is normscope's own twin.
        published: Start with gpt2, the paper's control and its LN-free checkpoint. Any MODEL comes after them.
        paper: Only these papers.
        full: The papers' own sample sizes, and the training experiments. The default takes minutes.
        text: A .txt, .jsonl, .csv, .tsv or .parquet file. By default, a model-written sample.
        column: The column of the file that holds the text.
        out: A folder for a Markdown page on each paper, the figures and the finished parts.
        figures: Their format. The first three need Chrome or Chromium.
        size: Their size: screen, column, two-columns, slide, or a paper's width in inches.
        device: cpu, cuda or mps. By default CUDA if there is one.
    """
    from analyses.reproduce import pages
    from analyses.reproduce.experiments import Workspace, labelled
    from analyses.reproduce.papers import PAPERS
    from analyses.reproduce.run import run
    from analyses.reproduce.sizes import SIZES
    from interp.data.texts import read_texts
    from interp.files import check_writable, public_name, staged
    from interp.results.figures.sizes import size_of
    from interp.results.result import unique_label
    from interp.runner.store import Store

    size_of(size)
    columns: dict[str, str] = {}
    for label, model in labelled([*THEIRS, *(models or [])] if published else models or OURS).items():
        columns[unique_label(public_name(label), columns)] = model
    papers = [chosen for name, chosen in PAPERS.items() if not paper or name in paper]
    if out.exists() and not (out / "parts").is_dir() and (out.is_file() or any(out.iterdir())):
        raise NormscopeError(f"{out} exists, and `normscope reproduce` did not write it. Choose a new or empty folder.")
    check_writable(out)
    texts = read_texts(text, column=column) if text else None
    workspace = Workspace(SIZES["full" if full else "quick"], texts, Store(out / "parts"), device)
    read = text.name if text else "the model-written text that ships with normscope"
    source = f"The {workspace.size.name} size, on {read}."

    drawn, ledger = {}, Ledger(out)
    for chosen, outcomes in zip(papers, run(papers, columns, workspace).values(), strict=True):
        print(pages.as_plain_text(chosen, outcomes, source), flush=True)
        workspace.store.folder.mkdir(parents=True, exist_ok=True)
        with staged(out / f"{chosen.name}.md") as scratch:
            scratch.write_text(pages.as_markdown(chosen, outcomes, source), encoding="utf-8")
        saved = []
        for name, result, views in pages.compared_parts(outcomes):
            saved.append(result.save(out / chosen.name / name))
            for view in views if figures != "none" else ():
                drawn[saved[-1] / f"{view}.{figures}"] = result.plot(view, size=size)
        ledger.clear(out / chosen.name, keep=saved)  # No figure outlives its result.
        ledger.record(saved)
    print(f"Wrote {', '.join(f'{chosen.name}.md' for chosen in papers)} to {out}.", file=sys.stderr)
    ledger.write_figures(drawn, size)  # Last, so that a missing browser loses nothing else.
