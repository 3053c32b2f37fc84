"""An untrained small transformer's hidden norms, Jacobians and gradients (Xiong et al., arXiv 2002.04745)."""

from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.toy.transformer import SmallTransformer, ToyConfig, ToyStream

#: `paper` is what the theory assumes. `xavier` is what the paper's experiments train, and `gpt2` is GPT-2's.
INITS: dict[str, dict[str, Any]] = {
    "paper": {"heads": 1, "mlp_ratio": 1},
    "xavier": {"heads": 4, "mlp_ratio": 2},
    "gpt2": {"heads": 4, "mlp_ratio": 4, "init": "gpt2", "embedding_scale": False},
}


@torch.no_grad()
def untrained(init: str, seed: int, **sizes: Any) -> SmallTransformer:
    """Under `paper`, W_Q = W_K = 0 and there is no W_O and no mask, so attention is W_V times the mean input."""
    model = SmallTransformer(ToyConfig(**INITS[init] | sizes), seed)
    for block in model.blocks if init == "paper" else ():
        block.qkv.weight[: 2 * model.architecture.width] = 0
        nn.init.eye_(block.attn_out.weight)
        block.causal = False
    return model


def _squares(x: ToyStream) -> Float[Tensor, "row position"]:
    return x.detach().square().mean(-1)


def block_records(
    model: SmallTransformer, rows: Int[Tensor, "row position"], jacobians: bool
) -> list[dict[str, float]]:
    """A record for each block. The stream is read after the MLP's sum, which in a post-norm block is before its norm.

    `squared_norm` and `relu` are ‖·‖²/d, of that stream and of the MLP's neurons. `above` is the share of tokens
    whose squared norm is over 1.1 times the mean. The Jacobian is that of the next norm, at the first row's last token.
    """
    pre = model.architecture.placement == "pre"
    readers = [*(block.ln1 for block in model.blocks[1:]), model.ln_final] if pre else [b.ln2 for b in model.blocks]
    seen: dict[nn.Module, ToyStream] = {}

    def read(module: nn.Module, inputs: tuple[ToyStream]) -> None:
        seen[module] = inputs[0].detach()

    matrices = [linear.weight for block in model.blocks for linear in (block.mlp_in, block.mlp_out)]
    with ExitStack() as hooks, torch.enable_grad():
        for module in (*readers, *(block.mlp_out for block in model.blocks)):
            hooks.enter_context(module.register_forward_pre_hook(read))
        loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        gradients = [gradient.norm() for gradient in torch.autograd.grad(loss, matrices)]

    records = []
    for layer, (block, norm) in enumerate(zip(model.blocks, readers, strict=True)):
        squares, x = _squares(seen[norm]), seen[norm][0, -1]
        record = {"squared_norm": squares.mean(), "above": (squares > 1.1 * squares.mean()).float().mean()}
        record |= {"relu": _squares(seen[block.mlp_out]).mean()}
        record |= {"mlp_in": gradients[2 * layer], "mlp_out": gradients[2 * layer + 1]}
        if jacobians:
            record |= {"jacobian": _spectral_norm_at(norm, x), "predicted": len(x) ** 0.5 / x.norm()}
        records.append({name: value.item() for name, value in record.items()})
    return records


def _spectral_norm_at(norm: nn.Module, x: Float[Tensor, " d_model"]) -> Float[Tensor, ""]:
    """A norm treats rows apart, so one backward pass over d copies of x gives the whole Jacobian."""
    with torch.enable_grad():
        copies = x.repeat(len(x), 1).requires_grad_()
        (jacobian,) = torch.autograd.grad(norm(copies).trace(), copies)
    return torch.linalg.matrix_norm(jacobian.cpu(), 2)
