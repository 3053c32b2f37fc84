"""The papers' names for the stages of a block, and the steps between them."""

from interp.models.architecture.description import Architecture

#: Each scope's stage in `interp.measures.source_tokens`. These four come from the papers of 2020 and 2021.
EARLIER = {"Attn-W": "weights", "AttnRes-W": "residual_weights", "Attn-N": "attention", "AttnRes-N": "residual"}
_PRE_NORM = {"ATB": "residual", "ATBLN": "normed", "ATBLNFF": "ff", "ATBLNFFRES": "ff_residual"}
_POST_NORM = {"ATB": "normed", "ATBFF": "ff", "ATBFFRES": "ff_residual", "ATBFFRESLN": "ff_normed"}
MAIN = [*_PRE_NORM | _POST_NORM]
ALL = [*EARLIER, *MAIN]

VALUES, ATTENTION_RESIDUAL, ATTENTION_NORM = ATTENTION_STEPS = ["values", "attention residual", "attention norm"]
FF_STEPS = ["FF", "FF residual", "FF norm", "FF with its norm", "FF block"]
FF, FF_RESIDUAL, FF_NORM, FF_WITH_NORM, FF_BLOCK = FF_STEPS

PARALLEL = (
    "Its MLP runs beside attention and reads only the layer's input, so within a layer it moves nothing between "
    "tokens. The scopes after ATB, FF amplification and cancellation have no meaning, and are left out."
)
FOLDED = (
    "Its norms' gains are folded into the weights that read them. That alone changes ATBLN, the steps FF norm and FF, "
    "and amplification, so compare it with an unfolded model at ATBLNFF and by change_ff_with_norm. The gains that are "
    "left are nearly or exactly equal, so their outliers mean nothing."
)


def scopes_of(architecture: Architecture, through_ff: bool) -> dict[str, str]:
    own = _PRE_NORM if not architecture.post_norm else _POST_NORM
    if architecture.parallel:
        return EARLIER | {"ATB": own["ATB"]}
    return EARLIER | {name: stage for name, stage in own.items() if through_ff or not stage.startswith("ff")}


def steps_of(architecture: Architecture, through_ff: bool) -> dict[str, tuple[str, str]]:
    """For each step, the scopes before and after it."""
    steps = {VALUES: ("Attn-W", "Attn-N"), ATTENTION_RESIDUAL: ("Attn-N", "AttnRes-N")}
    if not architecture.post_norm:
        steps |= {FF_NORM: ("ATB", "ATBLN"), FF: ("ATBLN", "ATBLNFF"), FF_RESIDUAL: ("ATBLNFF", "ATBLNFFRES")}
        steps |= {FF_WITH_NORM: ("ATB", "ATBLNFF"), FF_BLOCK: ("ATB", "ATBLNFFRES")}
    else:
        steps |= {ATTENTION_NORM: ("AttnRes-N", "ATB"), FF: ("ATB", "ATBFF"), FF_RESIDUAL: ("ATBFF", "ATBFFRES")}
        steps |= {FF_NORM: ("ATBFFRES", "ATBFFRESLN"), FF_BLOCK: ("ATB", "ATBFFRESLN")}
    scopes = scopes_of(architecture, through_ff)
    return {step: ends for step, ends in steps.items() if ends[1] in scopes}
