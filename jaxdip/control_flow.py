"""Loops and branches that are compiled inside `jax.jit`, and that run in Python outside it.

Code that is written with these functions around jitted kernels runs in two ways: as one compiled program, or kernel
by kernel. The second way needs no compilation beyond the kernels', and may call NumPy code.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_traced(tree: Any) -> bool:
    """Whether a leaf of `tree` is traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def read_scalars(values: Any) -> Any:
    """Return an array as Python numbers, which waits for the device. A tracer is returned as it is."""
    return values if is_traced(values) else np.asarray(values).tolist()


def select_minimum(first: Any, second: Any) -> Any:
    """Return the smaller of two numbers, which may be tracers."""
    return second + (first < second) * (first - second)


def prevent_hoisting[Tree](tree: Tree, counter: Any) -> Tree:
    """Return `tree` as if it depended on a loop's `counter`.

    XLA would move what depends only on `tree` out of the loop, which changes the rounding of the rest.
    """
    return lax.optimization_barrier((tree, counter))[0] if is_traced(counter) else tree


def repeat_while[State](
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """Replace `state` with `body(state)` while `condition(state)` holds."""
    if is_traced(condition(state)):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def repeat_for[State](count: Any, body: Callable[[Any, State], State], state: State) -> State:
    """Replace `state` with `body(index, state)` for each index below `count`."""
    return repeat_while(lambda pair: pair[0] < count, lambda pair: (pair[0] + 1, body(*pair)), (0, state))[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stack:
    """Pytrees of one structure. Each leaf has an extra first axis."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})


class StackedTrees(NamedTuple):
    """A sequence of pytrees that a traced index can select from. Those of equal structure and shapes are stacked."""

    stacks: tuple[_Stack, ...]
    stack_indices: Any  # for each pytree
    positions: Any  # of each pytree in its stack


def stack_trees(trees: Sequence[Any]) -> StackedTrees:
    """Return the table of `trees`, whose arrays are on the host."""
    flattened, members = list(map(jax.tree.flatten, jax.device_get(list(trees)))), defaultdict(list)
    for index, (leaves, structure) in enumerate(flattened):
        members[structure, *((np.shape(leaf), np.result_type(leaf)) for leaf in leaves)].append(index)
    stacks, (stack_indices, positions) = [], np.zeros((2, len(trees)), np.int32)
    for stack_index, ((structure, *_), indices) in enumerate(members.items()):
        stack_indices[indices], positions[indices] = stack_index, range(len(indices))
        columns = zip(*(flattened[index][0] for index in indices), strict=True)
        stacks.append(_Stack(list(map(np.stack, columns)), structure))
    return StackedTrees(tuple(stacks), stack_indices, positions)


def apply_to_entry[Result](
    function: Callable[[Any], Result], table: StackedTrees | Sequence[Any], index: Any
) -> Result:
    """Return `function(table[index])`. For `StackedTrees`, it is traced once for each stack."""
    if not isinstance(table, StackedTrees):
        return function(table[index])

    def apply_to_stack(stack: _Stack) -> Result:
        position = jnp.asarray(table.positions)[index]
        leaves = [leaf[position if len(leaf) > 1 else 0] for leaf in stack.leaves]
        return function(jax.tree.unflatten(stack.structure, prevent_hoisting(leaves, index)))

    branches = [partial(apply_to_stack, stack) for stack in table.stacks]
    # A switch of one branch is inlined. Fused with its consumers, the result would round differently than in Python.
    return lax.optimization_barrier(lax.switch(jnp.asarray(table.stack_indices)[index], branches))
