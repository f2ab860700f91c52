"""The recursion finds the same diagrams from every external leg."""

import functools
import itertools
import math

import pytest

from jaxdip.models.standard_model import build_default_model
from jaxdip.processes.diagrams import Line, build_diagrams

BOSONS = (22, 23, 24, -24, 25)


def count_diagrams_by_root(pdg):
    graph = build_diagrams(build_default_model(), pdg, 2, ())

    @functools.cache
    def count_diagrams(line):
        return sum(math.prod(map(count_diagrams, each.parts)) for each in graph.lines[line]) or 1

    roots = (graph.reverse_line(Line(1 << leg, each)) for leg, each in enumerate(graph.legs))
    return [count_diagrams(root) for root in roots if graph.lines]


@pytest.mark.parametrize(
    "fermions", [(2, -1), (11, -11), (2, -1, -11, 12), (11, -11, 14, -14), (21, 21, 6, -6)]
)
def test_the_diagram_count_is_independent_of_the_root(fermions):
    checked_count = 0
    for bosons in itertools.combinations_with_replacement(BOSONS, 4 if len(fermions) == 2 else 2):
        counts = count_diagrams_by_root(fermions + bosons)
        assert len(set(counts)) <= 1, bosons
        checked_count += bool(counts)
    assert checked_count > 3
