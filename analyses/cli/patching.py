"""`normscope patching`, and its section of the report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from analyses.cli.shared import DEFAULTS, Checkpoints, Flags
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result
    from interp.runner.resume import Store

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Switch = Annotated[bool, Parameter(negative=())]

REPORT_PAIRS = 12


def _together(given: list[str]) -> int | list[tuple[int, int]]:
    try:
        if len(given) == 1 and "." not in given[0]:
            return int(given[0])
        return [(int(layer), int(head)) for layer, head in (name.split(".") for name in given)]
    except ValueError:
        raise NormscopeError(
            f"--together takes a number of heads, or heads such as 9.6 9.9 10.0, not {' '.join(given)!r}."
        ) from None


def patching(
    models: Checkpoints,
    /,
    *,
    pairs: Path | None = None,
    ioi: int | None = None,
    site: Several = None,
    by_position: Switch = False,
    direction: Literal["clean_to_corrupt", "corrupt_to_clean", "both"] = "clean_to_corrupt",
    metric: Literal["logit_difference", "log_probability", "kl"] = "logit_difference",
    estimator: Several = None,
    steps: int = 5,
    exact: bool = True,
    screen: int | None = None,
    audit: int = 8,
    causes: Switch = False,
    together: Several = None,
    top_k: int = 10,
    flags: Flags = DEFAULTS,
) -> None:
    """Activation patching against its estimates, and the cause of the error.

    Args:
        pairs: A file with the columns clean, corrupt, answer and wrong, and perhaps roles.
        ioi: In place of a file, this many IOI pairs. The paper has 480, and the default is 32.
        site: Any of resid_pre (the default), resid_mid, resid_post, attn_out, mlp_out, z, q, k and v.
        by_position: Patch z, q, k and v by head and position.
        direction: Whose activations go into which run.
        metric: What to measure at the last token.
        estimator: Any of gradient (the default), integrated, relp and atp_star; or none.
        steps: How many gradients `integrated` averages.
        exact: Without it, estimate only.
        screen: Patch exactly only this many cells of each site, those with the largest estimates.
        audit: With --screen, how many other cells to patch in each pair, at random.
        causes: Say how much of the error comes from the norms, the attention and the activation.
        together: Patch heads together: a number for the top few, or heads such as 9.6 9.9 10.0.
        top_k: How many of the largest exact effects the estimate is asked to recall.
    """
    import interp

    if flags.text:
        raise NormscopeError("Patching reads pairs of prompts, not text. Pass the file as --pairs.")
    if pairs and ioi is not None:
        raise NormscopeError("Give --pairs or --ioi, not both.")
    flags.run(
        "patching",
        models,
        pairs.name if pairs else "IOI prompts",
        pairs=pairs if ioi is None else interp.ioi(ioi, flags.seed),
        site=site or "resid_pre",
        by_position=by_position,
        direction=direction,
        metric=metric,
        estimator=None if estimator == ["none"] else estimator or "gradient",
        steps=steps,
        exact=exact,
        screen=screen,
        audit=audit,
        causes=causes,
        together=_together(together) if together else None,
        top_k=top_k,
    )


def section(models: list[str], flags: Flags, store: "Store | None" = None) -> tuple[list["Result"], dict[str, str]]:
    """`resid_pre` on a few IOI pairs. The report's flags for reading text do not apply to them."""
    from analyses.questions.patching import Patching, prompts
    from analyses.questions.patching.choices import Choices
    from interp.data.tasks.ioi import SplitNamesError
    from interp.runner import Settings, answer_all

    own = replace(flags, max_tokens=DEFAULTS.max_tokens, max_docs=REPORT_PAIRS, pack=False, bos=None)
    question, settings = Patching(Choices.of()), Settings.of(own.options)
    try:
        return answer_all([question], models, prompts(None, settings), settings, store=store)
    except NormscopeError as error:
        if not isinstance(error.__context__, SplitNamesError):
            raise
        return [], {question.presentation.title: str(error)}
