"""The multilayer perceptron (MLP) of the neural samplers and the surrogates. The batch is the last axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

type Activation = Callable[[Array], Array]


@cache
def _build_mlp_class() -> Any:
    """Return the Flax module class. Flax is imported on first use, so that a job without a network starts faster."""
    import flax.linen as nn

    class MLP(nn.Module):
        bias_shapes: tuple[tuple[int, ...], ...]  # [outputs, indices] of each layer
        activation: Activation

        @nn.compact
        def __call__(self, x: Array, one_hot: Array | np.ndarray | None) -> Array:
            for layer, bias_shape in enumerate(self.bias_shapes):
                weight = self.param(f"weight{layer}", nn.initializers.zeros, (bias_shape[0], len(x)))
                bias = self.param(f"bias{layer}", nn.initializers.zeros, bias_shape)
                if one_hot is not None and bias_shape[1] > 1:
                    bias = jnp.matmul(bias, one_hot, precision="highest")
                x = jnp.matmul(weight, self.activation(x) if layer else x, precision="highest") + bias
            return x

    return MLP


def apply_mlp(
    weights: Sequence[Array | np.ndarray],
    biases: Sequence[Array | np.ndarray],
    x: Float[Array, "inputs n"],
    activation: Activation,
    one_hot: Float[Array | np.ndarray, "indices n"] | None = None,
) -> Float[Array, "outputs n"]:
    """Evaluate an MLP with a linear output layer, in the precision of `x`.

    Each layer has a weight [outputs, inputs] and a bias [outputs, 1]. A layer that is conditioned on a discrete index
    has a bias [outputs, indices] instead, from which `one_hot` selects a column for each point.
    """
    parameters = {f"weight{layer}": weight for layer, weight in enumerate(weights)}
    parameters |= {f"bias{layer}": bias for layer, bias in enumerate(biases)}
    module = _build_mlp_class()(tuple(bias.shape for bias in biases), activation)
    return module.apply({"params": parameters}, x, one_hot)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """The parameters of an MLP whose hidden layers have one bias vector for each value of a discrete index."""

    weights: tuple[Any, ...]  # [..., outputs, inputs] of each layer
    biases: tuple[Any, ...]  # [..., outputs, indices] of each hidden layer, then [..., outputs, 1]

    @classmethod
    def create_with_zero_output(
        cls,
        rng: np.random.Generator,
        sizes: Sequence[int],
        index_count: int,
        stack_shape: tuple[int, ...] = (),
    ) -> Network:
        """Return random hidden layers and a zero output layer, so that a neural map starts as the identity.

        `sizes` are the layer widths from input to output. The discrete index takes `index_count` values.
        `stack_shape` adds leading axes to every array, to hold several independent networks.
        """
        weights = [
            rng.normal(0, fan_in**-0.5, (*stack_shape, width, fan_in)) for fan_in, width in pairwise(sizes)
        ]
        biases = [rng.normal(0, 0.3, (*stack_shape, width, index_count)) for width in sizes[1:]]
        weights[-1] *= 0
        biases[-1] = np.zeros((*stack_shape, sizes[-1], 1))
        return cls(
            tuple(jax.device_put(weight.astype(np.float32)) for weight in weights),
            tuple(jax.device_put(bias.astype(np.float32)) for bias in biases),
        )

    def __call__(
        self,
        x: Float[Array, "inputs n"],
        one_hot: Float[Array | np.ndarray, "indices n"],
        activation: Activation,
    ) -> Float[Array, "outputs n"]:
        """Evaluate the MLP in the precision of `x`. `one_hot` encodes the discrete index of each point."""
        return apply_mlp(self.weights, self.biases, x, activation, one_hot)


def init_packed_mlp(sizes: Sequence[int], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return Glorot-uniform weights and zero biases for `apply_packed_mlp`, given the layer widths `sizes`.

    They are drawn with NumPy, which needs no compilation.
    """
    parameters = {}
    for layer, (fan_in, width) in enumerate(pairwise(sizes)):
        weight = rng.uniform(-1, 1, (width, fan_in)) * np.sqrt(6 / (fan_in + width))
        parameters[f"layer{layer}"] = np.pad(weight, ((0, 0), (0, 1))).astype(np.float32)
    return parameters


def apply_packed_mlp(
    parameters: dict[str, Any], x: Float[Array, "inputs n"], activation: Activation
) -> Float[Array, "outputs n"]:
    """Evaluate an MLP whose layers `layer0`, `layer1`, ... are matrices [outputs, inputs + 1].

    The last column is the bias, so that a matrix optimiser such as SOAP preconditions it together with the weight.
    """
    matrices = [parameters[f"layer{layer}"] for layer in range(len(parameters))]
    weights, biases = [matrix[:, :-1] for matrix in matrices], [matrix[:, -1:] for matrix in matrices]
    return apply_mlp(weights, biases, x, activation)
