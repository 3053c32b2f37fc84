"""The edits that `analyses.intervene` applies, as small values. Nothing here imports torch."""

import hashlib
import json
from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from interp.components import Component, parse_components
from interp.data.pair_rows import Pairs, read_pairs
from interp.data.positions import Places, parse_places
from interp.errors import NormscopeError
from interp.patching.site_names import SiteName
from interp.validation import Several, Whole, checked

_Layers: TypeAlias = Several[Whole]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _in_words(at: Places) -> str:
    return "every position" if at is None else ", ".join(x if isinstance(x, str) else f"position {x}" for x in at)


class MeanDifference:
    """A direction that is found from pairs: the mean of the clean activation minus the corrupt one.

    It is measured at the site and layer of the edit that uses it, and each checkpoint finds its own. The pairs may be
    those that are scored, since each is then edited with a direction that was found without it and its group.

    Args:
        pairs: Pairs with `clean` and `corrupt` prompts. See `interp.read_pairs`. They need no answers.
        at: Where to read: a role, a position, a list of them, or None for every position. Several are averaged. The
            corrupt prompt is read at the token that is aligned with the clean one.

    Example:
        >>> pairs = [{"clean": f"Then Mary{verb}", "corrupt": f"Then John{verb}"} for verb in (" ran", " sat")]
        >>> interp.MeanDifference(pairs, at=-1).at
        [-1]
    """

    def __init__(self, pairs: Pairs, at: Any = -1) -> None:
        self.pairs, self.at = read_pairs(pairs), parse_places(at)

    def __repr__(self) -> str:
        digest = _digest(json.dumps(self.pairs, sort_keys=True, default=str).encode())
        return f"MeanDifference({len(self.pairs)} pairs {digest}, at={self.at!r})"


Vector = Float[np.ndarray, " width"] | MeanDifference


def _vector(given: Any) -> Vector:
    if isinstance(given, MeanDifference):
        return given
    try:
        vector = np.array(given.detach().cpu().double().numpy() if hasattr(given, "detach") else given, np.float64)
    except (TypeError, ValueError):
        raise NormscopeError(f"A vector is a tensor, an array or a MeanDifference, not {given!r:.80}.") from None
    if vector.ndim != 1:
        raise NormscopeError(f"A vector has one axis, and this has the shape {[*vector.shape]}. Give an edit for each.")
    if not np.isfinite(vector).all():
        raise NormscopeError("The vector has an entry that is NaN or infinite.")
    return vector


def _is_vector(given: Any) -> bool:
    """A tuple of two whole numbers is a head, and so is each row of a table of whole numbers."""
    if isinstance(given, MeanDifference) or "float" in str(getattr(given, "dtype", "")):
        return True
    entries = given.tolist() if hasattr(given, "tolist") else given
    return isinstance(entries, list | tuple) and len(entries) > 2 and all(isinstance(x, Real) for x in entries)


class Edit:
    """What `Add` and `Replace` share. An edit has either a `vector`, with its `site` and `layers`, or `components`."""

    vector: Vector | None = None
    site: str = ""
    layers: tuple[int, ...] = ()
    components: tuple[Component, ...] = ()
    at: Places

    def _place_vector(self, vector: Any, site: str, layer: int | Iterable[int] | None) -> None:
        if layer is None:
            raise NormscopeError(f"{type(self).__name__} needs layer=: the layer, or layers, in which the vector acts.")
        self.vector, self.site = _vector(vector), checked("site", SiteName, site)
        self.layers = tuple(sorted(set(checked("layer", _Layers, layer))))

    @property
    def description(self) -> str:
        """The edit in words, for a figure's title."""
        if self.vector is None:
            names = [component.name for component in self.components]
            return (
                f"replace {', '.join(names) if len(names) < 4 else f'{len(names)} components'} at {_in_words(self.at)}"
            )
        what = "the mean difference" if isinstance(self.vector, MeanDifference) else "a vector"
        layers = ", ".join(map(str, self.layers))
        where = f"layer {layers}" if len(self.layers) == 1 else f"layers {layers}"
        verb = f"add {what} to" if isinstance(self, Add) else f"replace the component along {what} in"
        return f"{verb} {self.site} of {where}, at {_in_words(self.at)}"

    def __repr__(self) -> str:
        """Equal for equal edits. A result records this, and so neither a prompt nor a vector's entries."""
        if self.vector is None:
            return f"Replace({[component.name for component in self.components]}, at={self.at!r})"
        vector = repr(self.vector)
        if isinstance(self.vector, np.ndarray):
            vector = f"vector of {len(self.vector)} numbers {_digest(self.vector.tobytes())}"
        return f"{type(self).__name__}({vector}, site={self.site!r}, layer={[*self.layers]}, at={self.at!r})"


class Add(Edit):
    """An edit for `analyses.intervene` that steers: the activation x becomes x + strength · vector.

    Args:
        vector: A tensor, an array or an `interp.MeanDifference`, as wide as the site. It is not rescaled.
        site: resid_pre, resid_mid, resid_post, attn_out, mlp_out or neurons; or z, q, k or v, with all heads in a row.
        layer: The layer in which to add it, or a list of them.
        at: A role, a position (the BOS counts, and −1 is the prompt's last token), a list of them, or None for all.

    Example:
        >>> interp.Add([0.5] * 768, site="resid_pre", layer=6, at="END").description
        'add a vector to resid_pre of layer 6, at END'
    """

    def __init__(
        self, vector: Any, site: SiteName = "resid_pre", layer: int | Iterable[int] | None = None, at: Any = None
    ) -> None:
        self._place_vector(vector, site, layer)
        self.at = parse_places(at)


class Replace(Edit):
    """An edit for `analyses.intervene` that ablates: a direction, or some components, take their `ablation` value.

    At strength s the activation goes the share s of the way there.

    Args:
        target: A vector, as for `interp.Add`, whose length does not matter: only the activation's component along it
            is replaced. Or heads, MLPs and neurons, such as ["a10.h9", "m3", "m0.n1457"].
        site: For a vector, as for `interp.Add`. By default resid_pre.
        layer: For a vector, the layer or a list of them.
        at: A role, a position (the BOS counts, and −1 is the prompt's last token), a list of them, or None for all.

    Example:
        >>> interp.Replace(["L10H9", "m0.n1457"], at="NAME")
        Replace(['m0.n1457', 'a10.h9'], at=['NAME'])
    """

    def __init__(
        self, target: Any, site: SiteName | None = None, layer: int | Iterable[int] | None = None, at: Any = None
    ) -> None:
        self.at = parse_places(at)
        if _is_vector(target):
            self._place_vector(target, site or "resid_pre", layer)
            if isinstance(self.vector, np.ndarray) and not self.vector.any():
                raise NormscopeError("The vector is zero, so it has no direction to replace.")
            return
        self.components = tuple(sorted(set(parse_components(target))))
        if not self.components:
            raise NormscopeError("Replace needs a vector, or at least one head, MLP or neuron.")
        if site is not None or layer is not None:
            raise NormscopeError("A component's name says where it is, so leave out site= and layer=.")
