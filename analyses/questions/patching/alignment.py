"""Which pairs' positions may be averaged, and what to call each position."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.data.batches import Unit
from interp.data.encoder import Encoder
from interp.data.pairs import Pair
from interp.data.partners import NO_PARTNER
from interp.patching.layout import PromptTokens
from interp.patching.replacement import Replacement

GROUPS_DRAWN = 3  # The most groups that a figure shows.
#: The role under which the effects at all of a pair's positions that have none are added up.
UNNAMED = "all others, summed"
_NEAR = 6  # An example shows the tokens that are at most this far from a role.
_LONGEST = 18  # Characters in a label.


def _other_tokens(unit: Unit, replacement: Replacement) -> PromptTokens:
    """The token whose activation replaces each of a unit's own."""
    if isinstance(unit, Pair) and replacement.ablation == "corrupt":
        return unit.partner_tokens
    return replacement.prompt(unit) if replacement.from_prompt else unit.tokens


def example_of(units: Sequence[Unit], encoder: Encoder) -> str:
    """One prompt, with each role after its token. It is the same one in any order of the input."""
    named = [unit for unit in units if isinstance(unit, Pair) and unit.roles]
    if not named:
        return ""
    pair, words = min(named, key=lambda pair: (-len(pair.roles), pair.digest)), []
    for position, token in enumerate(encoder.labels(pair.tokens.tolist())):
        if position in pair.roles:
            words.append(f"{token} [{pair.roles[position]}]")
        elif any(abs(position - other) <= _NEAR for other in pair.roles):
            words.append("" if token == "BOS" else token)
        elif words[-1:] != [" …"]:
            words.append(" …")
    return f"For example: “{' '.join(''.join(words).split())}”."


class Alignment:
    """Pairs are in one group if they have the same length, differ at the same positions and have the same roles.

    Roles before the first difference do not count, since no patch has an effect there. Groups are numbered from the
    largest. Across groups, only positions that share a role are averaged.
    """

    def __init__(self, pairs: Sequence[Unit], encoder: Encoder, replacement: Replacement) -> None:
        found, roles = defaultdict(list), {pair.number: pair.roles if isinstance(pair, Pair) else {} for pair in pairs}
        for pair in pairs:
            differences, unmatched, start = list[int](), list[int](), 0
            if isinstance(pair, Pair) and replacement.ablation == "corrupt":
                differences, start = pair.differences, len(pair.tokens) - pair.changed
                unmatched = np.flatnonzero(pair.partners < 0).tolist()
            named = tuple(role for role in roles[pair.number].items() if role[0] >= start)
            found[len(pair.tokens), tuple(differences), tuple(unmatched), named].append(pair)
        self.groups = [found[key] for key in sorted(found, key=lambda key: (-len(found[key]), key))]
        self.group = {pair.number: number for number, members in enumerate(self.groups) for pair in members}
        self.by_role = len(self.groups) > 1 and all(roles.values())
        self.paired = replacement.ablation == "corrupt"

        both = [np.stack([pair.tokens, _other_tokens(pair, replacement)], 1) for pair in pairs]
        ids = np.setdiff1d(np.concatenate(both), NO_PARTNER).tolist()
        spelled = dict(zip(ids, encoder.pieces(ids), strict=True))
        self.shown = dict(zip(spelled.values(), encoder.labels(ids), strict=True)) | {"": " none"}
        spelled[NO_PARTNER] = ""
        rows = [
            (pair.number, self.group[pair.number], position, spelled[a], spelled[b], roles[pair.number].get(position))
            for pair, tokens in zip(pairs, both, strict=True)
            for position, (a, b) in enumerate(tokens.tolist())
        ]
        #: A row for each pair and position.
        self.tokens = pd.DataFrame(rows, columns=["unit", "group", "position", "token", "corrupt_token", "role"])
        self.tokens = self.tokens.astype({"position": "Int64", "role": "string"})

    @property
    def labels(self) -> pd.DataFrame:
        """A row for each group and position. Its label is its role, its token, or an example of its tokens."""
        tokens = self.tokens
        clean, corrupt = (tokens[name].map(self.shown) for name in ("token", "corrupt_token"))
        swap = clean.mask((clean != corrupt) & self.paired, clean + " →" + corrupt)
        places = tokens.assign(label=swap).groupby(["group", "position"])
        labels, varies = places[["token", "label"]].min(), places[["token", "label"]].nunique() > 1
        labels["token"] = labels["token"].mask(varies["token"])
        labels["role"] = (
            places["role"].agg(lambda roles: "/".join(sorted(roles.dropna().unique())) or None).astype("string")
        )
        label = labels["role"].fillna(labels["label"].mask(varies["label"], "e.g. " + labels["label"].str.lstrip()))
        return labels.assign(
            label=label.mask(label.str.len() > _LONGEST, label.str[: _LONGEST - 1] + "…")
        ).reset_index()

    @property
    def role_order(self) -> dict[str, int]:
        """Each role's place on a map, by its mean position. The unnamed positions come last."""
        means = self.tokens.groupby("role")["position"].mean().sort_values(kind="stable")
        return {role: index for index, role in enumerate([*means.index, UNNAMED])}

    @property
    def notes(self) -> list[str]:
        if len(self.groups) == 1:
            return []
        start = f"The pairs fall into {len(self.groups)} groups whose positions are not aligned with one another"
        if self.by_role:
            return [f"{start}, so the maps are by role. The table `cells` has every position of each group."]
        shown = (
            ""
            if len(self.groups) <= GROUPS_DRAWN
            else f" The maps show the {GROUPS_DRAWN} largest, and the table `cells` all."
        )
        return [f"{start}, so each is averaged alone.{shown} Give every pair roles to average across groups."]
