"""How wrong is attribution patching, and why?

Activation patching puts one activation of a source run into a base run, and measures the change in a metric f.
Attribution patching estimates every such change from one gradient:

    exact = f(base with a ← a_source) − f(base)        attribution = (a_source − a_base) · ∂f/∂a
    NMAE = 100 · Σ |attribution − exact| / Σ |exact|

Baroni et al. (arXiv 2507.02559) found that removing LayerNorm does not shrink the error. To find what does, the exact
patch is rerun with one kind of nonlinear step replaced by its first-order expansion about the base run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

from analyses.questions.patching.choices import Choices
from analyses.questions.patching.presentation import presentation_of
from analyses.questions.patching.probe import Patched
from interp.data.pairs import Pairs, Prompts
from interp.data.tasks.ioi import BuiltInPrompts, ioi
from interp.errors import NormscopeError
from interp.models.architecture.families import Family
from interp.models.lens.model import require_next_token
from interp.patching.metrics import MetricFunction
from interp.patching.patcher import parts_of
from interp.results.presentation import Presentation
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Settings, answer, documented


@documented
def patching(
    models: Models,
    pairs: Pairs | None = None,
    *,
    site: str | Sequence[str] = "resid_pre",
    by_position: bool = False,
    direction: Literal["clean_to_corrupt", "corrupt_to_clean", "both"] = "clean_to_corrupt",
    metric: Literal["logit_difference", "log_probability", "kl"] | MetricFunction = "logit_difference",
    estimator: str | Sequence[str] | None = "gradient",
    steps: int = 5,
    exact: bool = True,
    screen: int | None = None,
    audit: int = 8,
    causes: bool = False,
    together: int | Sequence[tuple[int, int]] | None = None,
    top_k: int = 10,
    **options: Unpack[Options],
) -> Result:
    """Activation patching, its estimates, and the error between them.

    Args:
        pairs: Dicts, a DataFrame or a file with `clean`, `corrupt`, `answer`, `wrong` and perhaps `roles`; see
            `interp.read_pairs`. Left out, they come from `interp.ioi`: `max_docs` of them, or 32.
        site: One or several of resid_pre, resid_mid, resid_post, attn_out and mlp_out, which are patched by
            position, and z, q, k and v, which are patched by head.
        by_position: Patch z, q, k and v by head and position.
        direction: Whose activations go into which run.
        metric: A name, or a function (logits [row, vocab], answer [row], wrong [row]) -> [row]. The logits are
            those at the last token. "kl" is KL(source run ‖ patched run).
        estimator: One or several of gradient, integrated, relp and atp_star, or None for exact effects alone.
        steps: How many gradients `integrated` averages.
        exact: False estimates only, for about two forward passes and one backward.
        screen: Patch exactly only this many cells of each site: those with the largest mean estimate.
        audit: With `screen`, how many other cells to patch in each pair, at random, to estimate the whole error.
        causes: Say how much of the gradient's error comes from the norms, the attention and the activation.
        together: Patch heads together, adding one at a time: the top few, or a list of (layer, head).
        top_k: How many of the largest exact effects the estimate is asked to recall.

    Tables: `effects` (each pair and cell), `cells` (means over aligned pairs), `roles`, `pairs`, `errors`, `layers`,
    and on request `screening`, `causes`, `causes_by_layer` and `recovery`. Two checkpoints add `improvement`.
    """
    settings = Settings.of(options)
    choices = Choices.of(
        site, by_position, direction, metric, estimator, steps, exact, screen, audit, causes, together, top_k
    )
    return answer(Patching(choices), models, prompts(pairs, settings), settings)


def prompts(pairs: Pairs | None, settings: Settings) -> Prompts:
    if pairs is None:
        given = settings.prompts(ioi(1))  # For its checks and defaults.
        return BuiltInPrompts([], given.max_tokens, given.max_docs, given.bos, seed=settings.seed)
    source = settings.prompts(pairs)
    if missing := [number for number, pair in enumerate(source.pairs) if "corrupt" not in pair]:
        raise NormscopeError(
            f"Pair {missing[0]} has no 'corrupt' prompt, which patching needs. Pairs without one: {len(missing)}."
        )
    return source


@dataclass(frozen=True)
class Patching(Question):
    choices: Choices
    sharded = True

    @property
    def options(self) -> dict[str, Any]:
        return self.choices.as_json()

    @property
    def presentation(self) -> Presentation:
        return presentation_of(self.choices)

    def check(self, family: Family, config: Any) -> None:
        require_next_token(family, "Patching", summed=False)
        self.choices.check(family, config.num_hidden_layers, lambda site: parts_of(site, config))

    def probe(self, context: Context) -> Probe:
        return Patched(self.choices, context)
