"""Two passes over the text: the first fits the curves, and the second scores them and draws a sample of points."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.data.batches import Unit
from interp.errors import UnsupportedError
from interp.measures.norm_curves import Cloud, Fits, bin_of
from interp.models.architecture.norms import Norm
from interp.results import ranges
from interp.results.groupwise import keeping_nan
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Probe, Rows
from interp.runner.provenance import some

RowVectors = Float[Tensor, "position d_model"]

_GROUPS = {"all": slice(None), "later": slice(1, None)}
_NAMED = {"all": "All positions", "later": "Without position 0"}
_SHOWN, _OUTLIERS, _LINE_POINTS = 4, 3, 32


@dataclass
class _NormStatistics:
    """One norm's points and fits, kept apart for the `first` position and `later` ones. `all` joins the two."""

    index: int
    norm: Norm
    clouds: dict[str, Cloud] = field(default_factory=dict)
    peaks: dict[str, Float[Tensor, " d_model"]] = field(default_factory=dict)
    #: The most extreme input so far, its unit negated and its place, by kind of position and by sign.
    extremes: dict[tuple[str, int], tuple[float, int, int]] = field(default_factory=dict)
    fits: dict[str, Fits] = field(default_factory=dict)
    chances: dict[str, Float[Tensor, " bin"]] = field(default_factory=dict)
    in_tails: dict[str, Float[Tensor, " d_model"]] = field(default_factory=dict)

    def by_head(self, x: RowVectors) -> Float[Tensor, "position head width"]:
        """A norm on each head's q or k normalises several vectors for a token. Any other has one."""
        return x.unflatten(1, (-1, len(self.norm.weight)))

    def gather(self, unit: Unit, x: RowVectors, y: RowVectors) -> None:
        for kind, start, end in (("first", 0, 1), ("later", 1, len(x)))[: len(x)]:
            cloud, part = Cloud.of(x[start:end], y[start:end]), x[start:end]
            self.clouds[kind] = self.clouds[kind] + cloud if kind in self.clouds else cloud
            peak = part.abs().amax(0)
            self.peaks[kind] = peak.maximum(self.peaks.get(kind, peak))
            for sign in (1, -1):
                value, place = (sign * part).flatten().max(0)
                found = (value.item(), -unit.number, start * x.shape[1] + int(place))
                self.extremes[kind, sign] = max(found, self.extremes.get((kind, sign), found))

    def fit(self) -> None:
        first, later = self.clouds["first"], self.clouds.get("later")
        self.fits = {"all": (first + later).fits(), "later": later.fits()} if later else {"all": first.fits()}
        self.chances = {kind: cloud.chances() for kind, cloud in self.clouds.items()}
        self.peaks["all"] = torch.stack(list(self.peaks.values())).amax(0)
        self.in_tails = {group: torch.zeros(len(self.peaks["all"])) for group in self.fits}

    def drawn(self, unit: Unit, bins: Tensor, luck: RowVectors) -> Bool[Tensor, "position d_model"]:
        chances = [self.chances[kind][rows] for kind, rows in (("first", bins[:1]), ("later", bins[1:])) if len(rows)]
        chosen = luck[:, : bins.shape[1]] < torch.cat(chances)
        chosen.view(-1)[[place for _, number, place in self.extremes.values() if -number == unit.number]] = True
        return chosen


def _lines(x: RowVectors) -> tuple[list[int], Bool[Tensor, "position d_model"]]:
    """The later tokens of least, median and greatest spread, and enough of their channels to show each one's line."""
    order = (x[1:].std(-1).argsort(stable=True) + 1).tolist()
    tokens = list(dict.fromkeys([order[0], order[len(order) // 2], order[-1]] if order else []))
    chosen, ranks = torch.zeros_like(x, dtype=torch.bool), torch.linspace(0, x.shape[1] - 1, _LINE_POINTS).long()
    for position in [0, *tokens]:
        chosen[position, x[position].argsort(stable=True)[ranks]] = True
    return tokens, chosen


class Curves(Probe):
    def __init__(self, context: Context, show: list[str] | None) -> None:
        self.context, self.model = context, context.model
        self.sites = {
            name: _NormStatistics(index, norm.to("cpu")) for index, (name, norm) in enumerate(self.model.norms.items())
        }
        names = list(self.sites)
        if show is None:
            show = [names[round(index)] for index in np.linspace(0, len(names) - 1, _SHOWN)]
        self.shown = names if show == ["all"] else show
        if unknown := [name for name in self.shown if name not in names]:
            raise UnsupportedError(f"There is no norm {unknown[0]!r} to show. The norms are {some(names, 4)}.")
        self.longest = min(context.units, key=lambda unit: (-len(unit.tokens), unit.number))
        self.points: list[pd.DataFrame] = []

    def _passes(self, stage: str) -> Iterator[tuple[Unit, Iterator[tuple[_NormStatistics, RowVectors, RowVectors]]]]:
        for batch in self.context.batches(stage):
            inputs = self.model.norm_inputs(batch)
            for row, unit in enumerate(batch.units):
                xs = (
                    (site, inputs[name][row, : len(unit.tokens)].flatten(1).cpu()) for name, site in self.sites.items()
                )
                yield unit, ((site, x, site.norm.normalise(site.by_head(x)).flatten(1)) for site, x in xs)

    def revisit(self) -> Iterator[Rows]:
        for unit, sites in self._passes("fitting"):
            for site, x, y in sites:
                site.gather(unit, x, y)
        for site in self.sites.values():
            site.fit()
        widest = max(len(site.peaks["all"]) for site in self.sites.values())
        for unit, sites in self._passes("scoring"):
            # The draw depends on the seed and the document alone, and not on the batch.
            random = np.random.default_rng([self.context.seed, unit.number])
            luck = torch.from_numpy(random.random((len(unit.tokens), widest), np.float32))
            rows: list[Any] = []
            points = defaultdict(list)
            for site, x, y in sites:
                bins = bin_of(x)
                rows += self._scored(site, unit, x, y, bins)
                tokens, lines = _lines(x) if unit is self.longest else ([], False)
                position, channel = (site.drawn(unit, bins, luck) | lines).nonzero().T
                found = {"index": torch.full_like(position, site.index), "position": position, "channel": channel}
                found |= {"input": x[position, channel], "output": y[position, channel]}
                for column, values in (found | {"lined": torch.isin(position, torch.tensor(tokens))}).items():
                    points[column].append(values)
            frame = pd.DataFrame({column: torch.cat(values).numpy() for column, values in points.items()})
            self.points.append(frame.assign(doc=unit.number, token=unit.tokens[frame["position"]]))
            yield {"squares": pd.DataFrame(rows)}

    @staticmethod
    def _scored(
        site: _NormStatistics, unit: Unit, x: RowVectors, y: RowVectors, bins: Tensor
    ) -> Iterator[dict[str, Any]]:
        log_scale = site.norm.scale(site.by_head(x)).abs().log().double().mean(1)
        for group, rows in list(_GROUPS.items())[: len(x)]:
            fits = site.fits[group]
            site.in_tails[group] += (bins[rows] >= fits.tail_bin).sum(0)
            keys = {"unit": unit.number, "index": site.index, "positions": group}
            scales = {"log_scale": log_scale[rows].sum().item(), "tokens": len(x[rows])}
            yield keys | fits.squares(x[rows], y[rows], bins[rows]) | scales

    def _places(self) -> pd.DataFrame:
        depths = self.model.architecture.norm_depths(self.model.origin.has_head)
        return pd.DataFrame(depths.items(), columns=["norm", "depth"]).reset_index()

    def _channels(self) -> pd.DataFrame:
        rows = []
        for site in self.sites.values():
            for group, counts in site.in_tails.items():
                peaks = site.peaks[group]
                for rank, channel in enumerate(peaks.argsort(descending=True, stable=True)[:_OUTLIERS].tolist(), 1):
                    share = (counts[channel] / counts.sum()).item()
                    rows.append((site.index, group, rank, channel, peaks[channel].item(), share))
        return pd.DataFrame(rows, columns=["index", "positions", "rank", "channel", "peak", "share_of_tails"])

    def _points(self, fits: pd.DataFrame, channels: pd.DataFrame) -> pd.DataFrame:
        points = pd.concat(self.points).sort_values(["index", "doc", "position", "channel"], ignore_index=True)
        ids = points["token"].unique().tolist()
        points["token"] = points["token"].map(dict(zip(ids, self.model.encoder.pieces(ids), strict=True)))
        points["later"] = points["position"] > 0
        named = ("“" + points["token"] + "” at " + points["position"].astype(str)).where(points.pop("lined"), "")
        points["named_token"] = named.where(points["later"], "position 0")
        outliers = channels.query("positions == 'all'").set_index(["index", "channel"]).index
        outlying = points.set_index(["index", "channel"]).index.isin(outliers)
        points["named_channel"] = ("channel " + points["channel"].astype(str)).where(outlying, "")
        for group, suffix in (("all", ""), ("later", "_later")):
            for column in ("height", "alpha"):
                points[column + suffix] = points["index"].map(
                    fits[fits["positions"] == group].set_index("index")[column]
                )
        return points

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        by, places, channels = ["index", "positions"], self._places(), self._channels()
        fits = pd.DataFrame(
            (site.index, group, fit.height, fit.alpha, fit.height * fit.alpha, fit.line_slope, 1 / fit.std)
            for site in self.sites.values()
            for group, fit in site.fits.items()
        ).set_axis([*by, "height", "alpha", "slope", "line_slope", "inverse_std"], axis=1)
        sums = keeping_nan(sample["squares"].groupby(by), "sum")
        more = {
            "inverse_scale": np.exp(-sums["log_scale"] / sums["tokens"]),
            "tail_share": sums["count_tails"] / sums["count"],
        }
        fits = fits.join(pd.DataFrame(more), on=by).assign(positions_named=fits["positions"].map(_NAMED))
        scores = pd.concat(
            sample.table("squares", by, r2=ratio(curve + part, "total" + part, range=ranges.AT_MOST_ONE)).assign(
                curve=curve, tails=bool(part)
            )
            for part in ("", "_tails")
            for curve in ("tanh", "line")
        )
        scores["positions_named"] = scores["positions"].map(_NAMED)
        scores = scores.merge(places)[[*places, *scores.columns.drop("index")]]
        scores["share_of_depth"] = scores["depth"] / places["depth"].max()
        if len(sample.hashes) < len(self.context.units):  # A level of by= is scored under the curves of all the text.
            return {"scores": scores}
        points = self._points(fits, channels)
        tables = {"fits": fits, "channels": channels, "points": points}
        tables = {name: table.merge(places)[[*places, *table.columns.drop("index")]] for name, table in tables.items()}
        tables["points"]["shown"] = tables["points"]["norm"].isin(self.shown)
        self.context.notes.append(
            "The points are a sample that covers the x axis evenly, so it overstates how common the extremes are. "
            "The fits and R² use every point."
        )
        return tables | {"scores": scores}
