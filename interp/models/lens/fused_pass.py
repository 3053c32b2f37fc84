"""Read activations from the described blocks, with attention in one fused kernel.

The bridge's attention builds the whole pattern, so that hooks can read it. On long rows that takes a quarter of a pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from interp.models.architecture.attention import Attend, AttentionInputs, KeyValues
from interp.models.architecture.block import Block, Residual, Step, Visitor

#: The sites that this pass gives in the same shape as the bridge's hooks.
FUSED_SITES = {"resid_pre", "z", "attn_out", "resid_mid", "mlp_post", "mlp_out", "resid_post"}

Read = Callable[[str, int, Tensor], None]  # Called with a site, its layer and its activation.


@dataclass
class _Reader(Visitor):
    block: Block
    read: Read

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        self.read(name, layer, x.unflatten(-1, (self.block.architecture.n_heads, -1)) if name == "z" else x)
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        if not isinstance(step, Attend) or step.cap or self.block.architecture.window(layer):
            return step(*inputs)
        q, k, v = step.keys(inputs[0]), step.keys(inputs[1]), step.heads(inputs[2])  # Queries turn as keys do.
        if not q.is_cpu:  # In float32, CUDA's fast kernel does not take grouped queries.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        z = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=step.scale, enable_gqa=q.is_cpu)
        return z.transpose(1, 2).flatten(2)


def read_blocks(blocks: Iterable[Block], x: Residual, inputs: AttentionInputs, read: Read) -> None:
    """Run a causal model's blocks on right-padded rows, with no gradient."""
    for block in blocks:
        x = block(x, inputs, KeyValues(), _Reader(block, read))
