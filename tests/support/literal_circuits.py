"""Edges, paths and self-repair as they are defined: hooks on the bridge, and one whole forward pass for each."""

import functools
import tempfile
from contextlib import ExitStack

import tiny
import torch

import interp

NORMS = ("ln1", "ln2", "ln1_post", "ln2_post", "q_norm", "k_norm", "ln_final")


@functools.cache
def ungrouped(family):
    """The tiny model with a copy of its keys and values for each query head, which computes the same."""
    model = tiny.plain(family)
    if (groups := getattr(model.config, "num_key_value_heads", tiny.HEADS)) < tiny.HEADS:
        weights, model = model.state_dict(), tiny.plain(family, num_key_value_heads=tiny.HEADS)
        for name, wide in model.state_dict().items():
            own = weights[name]
            if own.shape != wide.shape:
                own = own.unflatten(0, (groups, -1)).repeat_interleave(tiny.HEADS // groups, 0).flatten(0, 1)
            wide.copy_(own)
    with tempfile.TemporaryDirectory() as folder:
        return interp.load(tiny.save(model, folder), dtype="float64", device="cpu")


class LiteralGraph:
    def __init__(self, family, pair, norms="live", metric=None):
        self.restored, self.clean_scales = norms == "restored", {}
        self.model, self.frozen, self.parallel = ungrouped(family), False, family == "neox"
        self.whole_width = family == "olmo2"  # Its norms on q and k span the heads, and each head has its own copy.
        self.tokens, corrupt = (tiny.ids(tiny.END + pair[key]) for key in ("clean", "corrupt"))
        answer, wrong = (tiny.ids(pair[key]).item() for key in ("answer", "wrong"))
        self.metric = metric or (lambda logits: logits[-1, answer] - logits[-1, wrong])
        with torch.no_grad():
            self.corrupt_score, self.corrupt = self.run(tokens=corrupt).item(), dict(self.outputs)
            self.clean_score, self.clean = self.run().item(), dict(self.outputs)
        self.clean_scales, self.clean_seen, self.frozen = dict(self.scales), dict(self.seen), norms == "frozen"

    def _norm(self, module, arguments, output):
        x, native = arguments[0], module.original_component
        x = x - x.mean(-1, keepdim=True) if isinstance(native, torch.nn.LayerNorm) else x
        epsilon = native.eps if hasattr(native, "eps") else native.variance_epsilon
        self.scales[module] = (x.square().mean(-1, keepdim=True) + (0 if self.restored else epsilon)).sqrt()
        bias = 0 if getattr(native, "bias", None) is None else native.bias
        if self.restored:
            kept = self.scales[module] if self.frozen else self.clean_scales.get(module, self.scales[module])
            return (output - bias) * kept / self.scales[module] + bias
        if self.frozen:
            kept = self.clean_scales[module]
            if kept.shape != self.scales[module].shape:  # A norm on each head, whose axes attention has swapped.
                kept = kept.transpose(1, 2)
            return (output - bias) * self.scales[module] / kept + bias
        return None

    def _call(self, block, names, x):
        """Some of a block's modules in turn, as far as it has them, without this class's edits."""
        self.nested = True
        for name in names:
            owner = block.attn if name.startswith(("q", "k", "v")) else block
            x = owner._modules[name](x) if name in owner._modules else x
        self.nested = False
        return x

    def run(self, read=lambda receiver, x: x, write=lambda site, layer, x: x, tokens=None):
        """`read` gives what a receiver reads in place of the stream, and `write` what a site holds."""
        self.outputs, self.scales, self.seen, self.nested = {}, {}, {}, False
        seen, factor = self.seen, getattr(self.model.original_model.config, "residual_multiplier", 1)
        mlp = "shared_mlp" if "shared_mlp" in self.model.blocks[0]._modules else "mlp"

        def by_head(layer, block, part, y):
            d_head, heads = y[0, 0].numel() // tiny.HEADS, []
            for head in range(tiny.HEADS):
                x = read(f"a{layer}.h{head}<{part}>", seen["pre", layer])
                steps = ["ln1", part, *[f"{part}_norm"] * self.whole_width]
                own = y if x is seen["pre", layer] else self._call(block, steps, x)
                heads.append(own.flatten(2)[..., head * d_head : (head + 1) * d_head])
            return torch.cat(heads, -1).view_as(y)

        def pre(layer, block, x):
            seen["pre", layer] = x = write("pre", layer, x)
            self.outputs.setdefault("input", x)
            return x

        def z(layer, block, x):
            seen["z", layer] = x.flatten(2).unflatten(-1, (tiny.HEADS, -1))
            return x

        def attn_out(layer, block, x):
            heads = torch.einsum("bphd,hdm->hbpm", seen["z", layer], block.attn.W_O) * factor
            if "ln1_post" in block._modules:  # An RMSNorm multiplies each channel by one number.
                heads = heads + (0 if block.attn.o.bias is None else block.attn.o.bias / tiny.HEADS)
                heads = heads * x / heads.sum(0)
            self.outputs |= {f"a{layer}.h{head}": own for head, own in enumerate(heads)}
            seen["attn_out", layer] = write("attn_out", layer, x * factor)
            return seen["attn_out", layer] / factor

        def mlp_out(layer, block, y):
            x = seen["pre", layer] + (0 if self.parallel else seen["attn_out", layer])
            own = read(f"m{layer}", x)
            y = y if own is x else self._call(block, ["ln2", mlp, "ln2_post"], own)
            self.outputs[f"m{layer}"] = y = write("mlp_out", layer, y * factor)
            return y / factor

        def last(layer, block, x):
            seen["last"] = x
            return read("logits", x)

        with ExitStack() as hooks:

            def at(module, function, *arguments):
                def hook(_, __, output):
                    return None if self.nested else function(*arguments, output)

                hooks.enter_context(module.register_forward_hook(hook))

            for owner in [self.model, *self.model.blocks, *(block.attn for block in self.model.blocks)]:
                for name in owner._modules.keys() & NORMS:
                    hooks.enter_context(owner._modules[name].register_forward_hook(self._norm))
            for layer, block in enumerate(self.model.blocks):
                after = "ln1_post" in block._modules
                at(block.hook_in, pre, layer, block)
                for part in "qkv":
                    name = f"{part}_norm" if self.whole_width and part != "v" else f"{part}.hook_out"
                    at(block.attn.get_submodule(name), by_head, layer, block, part)
                at(block.attn.o.hook_in, z, layer, block)
                at(block.ln1_post if after else block.attn.hook_out, attn_out, layer, block)
                at(block.ln2_post if after else block._modules[mlp].hook_out, mlp_out, layer, block)
            at(block.hook_out, last, layer, block)
            return self.metric(self.model(self.tokens if tokens is None else tokens)[0])

    @torch.no_grad()
    def without(self, replaced, replacements=None):
        """The metric with some edges replaced."""
        new = replacements or self.corrupt

        def read(receiver, x):
            senders = [sender for sender in self.outputs if f"{sender}->{receiver}" in replaced]
            return x + sum(new[sender] - self.outputs[sender] for sender in senders) if senders else x

        return self.run(read).item()

    def estimate(self, edges, points=(0.0,)):
        """Δ · the mean gradient at each receiver's input, at points between the two prompts' embeddings."""
        sizes, total = torch.zeros(len(edges), dtype=torch.float64, requires_grad=True), 0
        for along in points:

            def read(receiver, x):
                ends = [(size, edge.split("->")) for size, edge in zip(sizes, edges, strict=True)]
                own = [size * (self.corrupt[u] - self.clean[u]) for size, (u, v) in ends if v == receiver]
                return x + sum(own) if own else x

            def write(site, layer, x, along=along):
                return x.lerp(self.corrupt["input"], along) if (site, layer) == ("pre", 0) else x

            total = total + torch.autograd.grad(self.run(read, write), sizes)[0]
        return (total / len(points)).tolist()

    def local(self, edge):
        """The change in the receiver's branch when the edge is replaced, times the clean run's gradient there."""
        receiver, exact = edge.split("->")[1], self.without({edge}) - self.clean_score
        if receiver == "logits":
            return exact
        layer, size = int(receiver[1]), torch.zeros((), dtype=torch.float64, requires_grad=True)
        if receiver.startswith("m"):
            place, change = ("mlp_out", layer), self.outputs[receiver] - self.clean[receiver]
        else:
            place, change = ("attn_out", layer), self.seen["attn_out", layer] - self.clean_seen["attn_out", layer]
        with torch.enable_grad():
            value = self.run(write=lambda site, layer, x: x + size * change if (site, layer) == place else x)
            return torch.autograd.grad(value, size)[0].item()

    def _replacing(self, sender, hold_heads):
        change = self.corrupt[sender] - self.clean[sender]

        def write(site, layer, x):
            x = self.clean_seen[site, layer] if hold_heads and site == "attn_out" else x
            name = {"pre": "input" * (layer == 0), "attn_out": f"a{layer}.", "mlp_out": f"m{layer}"}[site]
            return x + change if name and sender.startswith(name) else x

        return write

    @torch.no_grad()
    def path(self, sender, receivers):
        recorded = {}
        self.run(lambda receiver, x: recorded.setdefault(receiver, x), self._replacing(sender, hold_heads=True))
        return self.run(lambda v, x: recorded[v].clone() if v in receivers else x).item() - self.clean_score

    @torch.no_grad()
    def repair(self, layer, head):
        """The metric's change in all, and in the direct effects of the head, of later heads and of the MLPs."""
        sender, before = f"a{layer}.h{head}", self.clean
        total = self.run(write=self._replacing(sender, hold_heads=False)) - self.metric_of(0 * before[sender])
        later = sum(self.seen["attn_out", n] - self.clean_seen["attn_out", n] for n in range(layer + 1, tiny.LAYERS))
        mlps = sum(self.outputs[f"m{n}"] - before[f"m{n}"] for n in range(tiny.LAYERS))
        own = self.corrupt[sender] - before[sender]
        stages = torch.stack([self.metric_of(change) for change in (0 * own, own, own + later, own + later + mlps)])
        return dict(
            zip(["total_effect", "direct_effect", "by_heads", "by_mlps"], [total, *stages.diff(dim=0)], strict=True)
        )

    def metric_of(self, change):
        """The metric after a change to the final residual, at the final norm's clean σ."""
        frozen, self.frozen = self.frozen, True
        seen, outputs = self.seen, self.outputs
        value = self.run(lambda receiver, x: x + change if receiver == "logits" else x)
        self.frozen, self.seen, self.outputs = frozen, seen, outputs
        return value
