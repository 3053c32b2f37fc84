"""The subcommands that work on checkpoints and saved results."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import interp
from analyses.cli.output import SizeFlag


def remove_norm(
    model: str,
    /,
    *,
    out: Path,
    text: Path | None = None,
    column: str = "text",
    recipe: str = "ln-free",
    tokens: int | None = None,
    accumulate: int | None = None,
    precision: Literal["auto", "bfloat16", "float32"] = "auto",
    control: Path | None = None,
    auxiliary: float | None = None,
    seed: int = 0,
    device: str | None = None,
    tokenizer: str | None = None,
) -> None:
    """Write an LN-free twin of a checkpoint, and print its fidelity card. The same command resumes a run.

    Args:
        model: A Hub name or a folder.
        out: A new or empty folder.
        text: Text to fit on. By default, model-written text that ships with normscope.
        column: The column of the file that holds the text.
        recipe: ln-free, careful, dyt, paper-small, paper-medium, paper-large, paper-xl, or a versioned name.
        tokens: A budget, in place of the recipe's own.
        accumulate: Batches in each step, over all processes.
        precision: Of the matrix products. auto takes bfloat16 where the hardware has it and the model survives it.
        control: With a paper recipe, a new folder for the vanilla control. The card then compares all three.
        auxiliary: With a paper recipe, the weight of the auxiliary loss.
        seed: Chooses the held-out text and the order of the rest.
        device: cpu, cuda or mps. By default CUDA if there is one.
        tokenizer: For a checkpoint that has no tokenizer files.
    """
    from interp import processes
    from interp.data.texts import stream_texts
    from interp.models.formats.checkpoint import read_manifest
    from interp.removal.twin import CARD
    from interp.results.notes import twin_notice

    texts = (document for _, document in stream_texts(text, column=column, any_size=True)) if text else None
    folder = interp.remove_norm(
        model, texts, out=out, recipe=recipe, tokens=tokens, accumulate=accumulate, precision=precision,
        control=control, auxiliary=auxiliary, seed=seed, device=device, tokenizer=tokenizer,
    )  # fmt: skip
    if processes.is_main():
        print(interp.load_result(folder / CARD), end="\n\n")
        print(f"{folder} is {twin_notice(read_manifest(folder) or {})}")


def fold_norms(model: str, /, *, out: Path, tokenizer: str | None = None) -> None:
    """Write an LN-free checkpoint with its frozen norms folded away entirely.

    Args:
        model: A Hub name, a folder or a twin's name.
        out: A new or empty folder.
        tokenizer: For a checkpoint that has no tokenizer files.
    """
    print(f"Wrote {interp.fold_norms(model, out=out, tokenizer=tokenizer)}")


def describe(model: str, /, *, tokenizer: str | None = None) -> None:
    """Show a checkpoint's family, and whether each norm is live or frozen.

    Args:
        model: A Hub name or a folder.
        tokenizer: For a checkpoint that has no tokenizer files.
    """
    print(interp.describe(interp.load(model, tokenizer=tokenizer)))


def plot(
    folders: Annotated[list[Path], Parameter(name="FOLDER")],
    /,
    *,
    to: Path | None = None,
    view: Annotated[str | None, Parameter(name=["--view", "--table"])] = None,
    size: SizeFlag = "screen",
    layer: int | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    top: int | None = None,
    by: str | None = None,
    checkpoints: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    quantities: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    labels: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    columns: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    wide: bool = False,
    longtable: bool = False,
) -> None:
    """Draw a saved result or write one of its tables, or list them.

    Args:
        folders: A saved result. Several of one analysis are compared.
        to: A .pdf, .svg, .png or .html figure, or a .tex, .md or .csv table. Without it, the summary is printed.
        view: Which figure or table; by default the main figure or the summary. series:METRIC draws a metric across
            the checkpoints.
        size: screen, column, two-columns, slide, or a paper's width in inches.
        layer: For a figure that has a menu of layers, the one to show.
        title: The figure's title, in place of its own.
        x_title: The horizontal axis's title.
        y_title: The vertical axis's title.
        top: For a table, keep only this many rows of each checkpoint: those in which --by is largest in size.
        by: The column that orders a table's rows. By default, the first that has an interval.
        checkpoints: Only these checkpoints.
        quantities: Only these of a figure's quantities, such as exact.
        labels: A label for each folder's result.
        columns: For a table, the columns to keep.
        wide: For a table, give each checkpoint a column.
        longtable: For a LaTeX table, let it break over pages.
    """
    from interp.results.text.prose import as_text

    first, *others = map(interp.load_result, folders)
    result = interp.compare(first, *others, labels=labels) if others or labels else first
    if to is None:
        tables = ["summary", "differences", *result.tables]
        print(f"{as_text([result], fold=False)}\n\nViews: {', '.join(result.views)}\nTables: {', '.join(tables)}")
    else:
        given: dict[str, Any] = {"title": title, "x_title": x_title, "y_title": y_title}
        given |= {"checkpoints": checkpoints, "quantities": quantities, "columns": columns}
        path = result.export(to, view, size=size, layer=layer, top=top, by=by, wide=wide, longtable=longtable, **given)
        print(f"Wrote {path}.", file=sys.stderr)
