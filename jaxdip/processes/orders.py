"""Constraints on coupling orders, with MadGraph's meaning, and the powers of the strong coupling."""

import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxdip.errors import ModelError
from jaxdip.models.model import Model

WEIGHTED = "WEIGHTED"  # the sum of all orders, each multiplied by its hierarchy
UNLIMITED = 99
RELATIONS = {"<=": operator.le, "==": operator.eq, ">": operator.gt}


class OrderConstraint(NamedTuple):
    """A condition on the order `name` of each diagram, or of each product of two diagrams if `squared`."""

    name: str
    relation: str  # a key of RELATIONS
    value: int
    squared: bool = False

    def __str__(self) -> str:
        return f"{self.name}{'^2' * self.squared}{self.relation}{self.value}"


# Without any constraint, a process has the diagrams of lowest WEIGHTED order.
type Constraints = tuple[OrderConstraint, ...]


def compute_order(model: Model, coupling: str, name: str) -> int:
    """Return the order `name`, which may be WEIGHTED, of one of the model's couplings."""
    orders = model.couplings[coupling].orders
    if name != WEIGHTED:
        return orders.get(name, 0)
    return round(sum(model.orders[each].hierarchy * power for each, power in orders.items()))


def compute_order_limits(model: Model, constraints: Constraints) -> dict[str, int]:
    """Return the largest value in a diagram of each order that has to be tracked. UNLIMITED stands for none."""
    limits = {
        name: order.expansion_order
        for name, order in model.orders.items()
        if 0 < order.expansion_order < UNLIMITED
    }
    for name, relation, value, _ in constraints:
        limit = UNLIMITED if relation == ">" else value
        if limit != UNLIMITED or relation != "<=":
            limits[name] = min(limit, limits[name]) if name in limits else limit
    return limits


def satisfies_constraints(constraints: Constraints, *diagrams: Mapping[str, int]) -> bool:
    """Whether one diagram meets the constraints on amplitudes, or two meet those on squared orders."""
    return all(
        RELATIONS[relation](sum(orders.get(name, 0) for orders in diagrams), value)
        for name, relation, value, squared in constraints
        if squared == (len(diagrams) == 2)
    )


@lru_cache(maxsize=1 << 14)
def compute_strong_power(model: Model, coupling: str) -> int:
    """Return the power of g_s in one of the model's couplings, or raise ModelError if it is no pure power."""
    expression = model.couplings[coupling].expression
    first, second = (
        model.sample_expression(expression, strong_coupling)[0] for strong_coupling in (1.0, 2.0)
    )
    if not np.isfinite(first):
        raise ModelError(
            f"The coupling {coupling!r} of the model {model.name!r} is not finite: {expression[:80]}."
        )
    power = round(np.log2(abs(second / first))) if first and second else 0
    if not np.isclose(second, first * 2.0**power, rtol=1e-9, atol=0):
        raise ModelError(
            f"The coupling {coupling!r} of the model {model.name!r} is not supported: it is not proportional to a "
            "power of the strong coupling."
        )
    return power
