"""An MLP's activation as a linear map of its input's parts, by integrated gradients from zero.

For φ(z) = z·s(z) and z = Σ z_k, the part of φ(z) that is due to z_k is z_k·s(z). In a gated neuron φ(g)·v it is

    g_k·v·(s(g) − J) + v_k·g·J,    J = ∫₀¹ t·s(t·g) dt

These add up to the neuron's value whatever J is, so the quadrature's error moves only the shares.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture.description import Architecture

Neurons = Float[Tensor, "position neuron"]

_SECANTS: dict[str, Callable[[Neurons], Neurons]] = {
    "gelu": torch.special.ndtr,
    "gelu_tanh": lambda z: torch.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "silu": torch.sigmoid,
    "relu": lambda z: (z > 0).to(z.dtype),
}
#: Beyond this size of input, s is 0 or 1 to float64's precision. The quadrature's nodes are spent inside it.
_SATURATES = {"gelu": 9.0, "gelu_tanh": 9.0, "silu": 37.0, "relu": 1.0}
_NODES, _WEIGHTS = (values.tolist() for values in np.polynomial.legendre.leggauss(32))


#: transformers' names for the activations, and the function that each computes.
_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}


def activation_of(architecture: Architecture) -> str:
    name = architecture.activation
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"Splitting the MLP needs one of the activations {', '.join(_ACTIVATIONS)}, not {name}.")
    return _ACTIVATIONS[name]


def slopes(activation: str, inputs: Sequence[Neurons]) -> list[Neurons]:
    """For each of a neuron's inputs (one, or a gate and a linear branch), what to multiply its parts by."""
    secant = _SECANTS[activation]
    if len(inputs) == 1:
        return [secant(inputs[0])]
    gate, linear = inputs
    whole, end = secant(gate), (_SATURATES[activation] / gate.abs()).clamp(max=1)
    reach, inside = end * gate, torch.zeros_like(gate)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        t = (node + 1) / 2
        inside.add_(secant(t * reach), alpha=t * weight / 2)
    integral = end**2 * inside + (1 - end**2) / 2 * whole
    return [linear * (whole - integral), gate * integral]
