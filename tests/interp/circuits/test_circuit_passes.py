"""Each pass over the graph equals hooks on the bridge and one whole forward pass, in float64."""

import numpy as np
import pytest
import tiny
import torch
from literal_circuits import LiteralGraph
from literal_patching import SHORT

from interp.circuits.edge_effects import exact_effects
from interp.circuits.edge_estimates import estimates
from interp.circuits.graph import Graph
from interp.circuits.masked_pass import masked_final
from interp.circuits.paths import path_effects
from interp.circuits.runs import GraphRuns
from interp.circuits.self_repair import repair_stages
from interp.data.pairs import Prompts
from interp.models.lens.model import Model
from interp.patching.partial_passes import PartialPasses

pytestmark = pytest.mark.slow

EDGES = ["input->a0.h1<k>", "a0.h2->a1.h3<v>", "m0->a1.h0<q>", "a0.h1->a2.h2<k>", "m1->a2.h1<q>", "a0.h3->m1"]
EDGES += ["input->m0", "a1.h2->m2", "a2.h0->logits", "m0->logits"]
LIVE = [(family, "live") for family in tiny.CAUSAL + tiny.VARIANTS]
CHANGED = [(family, "frozen") for family in ("gpt2", "gemma3", "olmo2")] + [("gpt2-ln-free", "restored")]


@pytest.mark.parametrize(("family", "norms"), LIVE + CHANGED)
@torch.no_grad()
def test_edges_masks_paths_and_self_repair_equal_their_definitions(bridge, family, norms):
    model = Model(bridge(family))
    graph, pairs = Graph.of(model.architecture), Prompts(SHORT[:2], 64, None, True).tokenise(model.encoder).units
    runs = GraphRuns(PartialPasses(model, pairs, norms=norms), graph)
    score, literal = runs.score("logit_difference", runs.clean.final), LiteralGraph(family, SHORT[1], norms)
    # transformers computes RMSNorm, and these families' softmax, in float32.
    tolerance = 1e-10 if family.startswith("gpt2") else 2e-5

    def check(found, expected):
        assert np.abs(expected).max() > 50 * tolerance, "These values would agree with anything."
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)

    numbers = torch.tensor(graph.numbers(EDGES))
    exact = exact_effects(runs, score, runs.everyone.repeat(len(EDGES)), numbers.repeat_interleave(2))
    check(exact[1::2], [literal.without({edge}) - literal.clean_score for edge in EDGES])
    for estimator, points in {"gradient": [0.0], "integrated": [0.25, 0.75]}.items():
        with torch.enable_grad():
            expected = literal.estimate(EDGES, points)
        check(estimates(runs, score, estimator, 2).values[1, numbers], expected)
    check(estimates(runs, score, "local", 0).values[1, numbers], [literal.local(edge) for edge in EDGES])

    def kept(edges):
        return score(masked_final(runs, torch.tensor(graph.mask(edges))[None]), runs.everyone)[1].item()

    every = np.random.default_rng(0).permutation(len(graph))
    check([kept(every)], [literal.clean_score])
    check([kept(every[:0])], [literal.without(set(graph.names())) if norms != "live" else literal.corrupt_score])
    for edges in (every[:150], np.union1d(every[:10], numbers)):
        check([kept(edges)], [literal.without(set(graph.names()) - set(graph.names(edges)))])

    senders = ["input", "a0.h1", "m0", "a1.h2"]
    for receivers in (["logits"], ["a1.h1<k>", "a2.h0<q>", "a2.h3<v>", "m1"]):
        found = path_effects(runs, score, [graph.receivers.index(name) for name in receivers])[1]
        check([found[graph.senders.index(u)] for u in senders], [literal.path(u, receivers) for u in senders])

    ((_, finals),) = repair_stages(runs, 0, runs.everyone, torch.tensor([1, 2]))
    stages = torch.stack([score(final, runs.everyone)[1] for final in (runs.clean.final, *finals)])
    check([stages[-1] - stages[0], *stages.diff()[:3]], list(literal.repair(0, 2).values()))
