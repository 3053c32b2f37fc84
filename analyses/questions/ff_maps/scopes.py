"""The papers' names for the stages of a block, and the steps between them."""

from interp.models.architecture.description import Architecture

#: Each scope's stage in `interp.measures.source_tokens`. These four come from the papers of 2020 and 2021.
EARLIER = {"Attn-W": "weights", "AttnRes-W": "residual_weights", "Attn-N": "attention", "AttnRes-N": "residual"}
_PRE_NORM = {"ATB": "residual", "ATBLN": "normed", "ATBLNFF": "ff", "ATBLNFFRES": "ff_residual"}
_POST_NORM = {"ATB": "normed", "ATBFF": "ff", "ATBFFRES": "ff_residual", "ATBFFRESLN": "ff_normed"}
_NO_NORM_BEFORE = {"ATB": "residual", "ATBFF": "ff", "ATBFFRES": "ff_residual"}
MAIN = [*_PRE_NORM | _POST_NORM]
ALL = [*EARLIER, *MAIN]
#: What figures call each scope. The same words stand for the same point in a pre-norm and a post-norm block.
IN_WORDS = {
    "Attn-W": "Attention weights",
    "AttnRes-W": "Attention weights + residual",
    "Attn-N": "Attention output",
    "AttnRes-N": "Attention output + residual",
    "ATB": "Before the FF block",
    "ATBLN": "FF input, after its norm",
    **dict.fromkeys(["ATBLNFF", "ATBFF"], "FF output"),
    **dict.fromkeys(["ATBLNFFRES", "ATBFFRES"], "FF output + residual"),
    "ATBFFRESLN": "FF output + residual, normed",
}
#: The scope from which a figure draws each scope's change: the attention weights, and then the FF block's input.
CHANGES_FROM = {scope: "ATB" if scope in MAIN[1:] else "Attn-W" for scope in ALL[1:]}

VALUES, ATTENTION_RESIDUAL, ATTENTION_NORM = ATTENTION_STEPS = ["values", "attention residual", "attention norm"]
FF_STEPS = ["FF", "FF residual", "FF norm", "FF with its norm", "FF block"]
FF, FF_RESIDUAL, FF_NORM, FF_WITH_NORM, FF_BLOCK = FF_STEPS

PARALLEL = (
    "Its MLP runs beside attention and reads only the layer's input, so within a layer it moves nothing between "
    "tokens. The scopes after ATB, FF amplification and cancellation have no meaning, and are left out."
)
NORMED_OUTPUTS = (
    "A norm follows its attention and its FF network. Each counts as a part of its branch, so the scopes Attn-N and FF "
    "output are what is added to the residual stream."
)
FOLDED = (
    "Its norms' gains are folded into the weights that read them. That alone changes the FF input, the separate steps "
    "of the norm and the FF network, and amplification. Compare it with an unfolded model at the FF output, and by the "
    "change from both steps together. The gains that are left are nearly equal, so their outliers mean nothing."
)


def scopes_of(architecture: Architecture, through_ff: bool) -> dict[str, str]:
    """The stage of each scope that a model has."""
    own = (
        _POST_NORM
        if architecture.post_norm
        else _PRE_NORM
        if architecture.norm_at("mlp", "before")
        else _NO_NORM_BEFORE
    )
    if architecture.parallel:
        return EARLIER | {"ATB": own["ATB"]}
    return EARLIER | {name: stage for name, stage in own.items() if through_ff or not stage.startswith("ff")}


def scope_steps(architecture: Architecture, through_ff: bool) -> dict[str, tuple[str, str]]:
    """For each step, the scopes before and after it."""
    steps = {VALUES: ("Attn-W", "Attn-N"), ATTENTION_RESIDUAL: ("Attn-N", "AttnRes-N")}
    if architecture.norm_at("mlp", "before"):
        steps |= {FF_NORM: ("ATB", "ATBLN"), FF: ("ATBLN", "ATBLNFF"), FF_RESIDUAL: ("ATBLNFF", "ATBLNFFRES")}
        steps |= {FF_WITH_NORM: ("ATB", "ATBLNFF"), FF_BLOCK: ("ATB", "ATBLNFFRES")}
    elif not architecture.post_norm:
        steps |= {FF: ("ATB", "ATBFF"), FF_RESIDUAL: ("ATBFF", "ATBFFRES")}
        steps |= {FF_WITH_NORM: ("ATB", "ATBFF"), FF_BLOCK: ("ATB", "ATBFFRES")}
    else:
        steps |= {ATTENTION_NORM: ("AttnRes-N", "ATB"), FF: ("ATB", "ATBFF"), FF_RESIDUAL: ("ATBFF", "ATBFFRES")}
        steps |= {FF_NORM: ("ATBFFRES", "ATBFFRESLN"), FF_BLOCK: ("ATB", "ATBFFRESLN")}
    scopes = scopes_of(architecture, through_ff)
    return {step: ends for step, ends in steps.items() if ends[1] in scopes}
