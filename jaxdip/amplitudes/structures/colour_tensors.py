"""Colour structures as sums of products of Kronecker deltas (hep-ph/0209271).

A product is a map from each node to its successor along the colour lines. A node is a triplet index or one generator,
with Tr(tᵃtᵇ) = δᵃᵇ. Summed indices are eliminated with the Fierz identity.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from jaxdip.amplitudes.colour import COLOURS, DeltaProduct
from jaxdip.amplitudes.structures.polynomials import Monomial, Tensor, expand_structure, is_summed
from jaxdip.errors import ModelError

_SIGNATURES = {"Identity": "cc", "T": "ccc", "f": "ccc", "d": "ccc"}
_MAX_TENSORS = 8
_NORMALISATION = 0.5**0.5
type ColourSum = dict[DeltaProduct, complex]
type Node = tuple[Hashable, int]  # an index, and for a generator the number of the tensor that it belongs to


class _Lines(NamedTuple):
    successors: dict[Node, Node]
    factor: complex
    is_leading: bool = True  # false once a term -1/N of the Fierz identity is used

    def remove_nodes(self, *nodes: Node) -> "_Lines":
        """Replace each of `nodes` by the unit matrix."""
        successors, factor = dict(self.successors), self.factor
        for node in nodes:
            if (after := successors.pop(node)) == node:
                factor *= COLOURS
            else:
                successors[next(key for key, value in successors.items() if value == node)] = after
        return _Lines(successors, factor, self.is_leading)

    def apply_fierz_identity(self, first: Node, second: Node) -> list["_Lines"]:
        exchanged = self.successors | {first: self.successors[second], second: self.successors[first]}
        singlet = _Lines(self.successors, -self.factor / COLOURS, False)
        return [each.remove_nodes(first, second) for each in (self._replace(successors=exchanged), singlet)]


def _expand_tensor(tensor: Tensor, number: int, colours: Sequence[int]) -> list[_Lines]:
    labels = [label for _, label in tensor.indices]
    generators = [(label, number) for label in labels]
    if tensor.name == "T":
        start, end = (labels[1], -1), (labels[2], -1)
        return [_Lines({start: generators[0], generators[0]: end}, _NORMALISATION)]
    if tensor.name == "Identity":
        a, b = (0 if is_summed(index) else colours[int(index[1]) - 1] for index in tensor.indices)
        if 8 in (a, b):
            return [_Lines(dict(zip(generators, generators[::-1], strict=True)), 1)]
        start_label, end_label = labels[::-1] if a == -3 or b == 3 else labels
        return [_Lines({(start_label, -1): (end_label, -1)}, 1)]
    factors = (-1j, 1j) if tensor.name == "f" else (1, 1)
    return [
        _Lines(dict(itertools.pairwise([*trace, trace[0]])), factor * _NORMALISATION)
        for trace, factor in zip((generators, generators[::-1]), factors, strict=True)
    ]


def _iter_products(monomial: Monomial, colours: Sequence[int]) -> Iterator[_Lines]:
    """Yield the terms of a monomial, with only the vertex's slots as nodes."""
    if monomial.scalars:
        raise ModelError(f"the colour tensor {monomial.scalars[0]} is unknown")
    counts = Counter(index for tensor in monomial.tensors for index in tensor.indices)
    expected = {("c", slot): 1 for slot, colour in enumerate(colours, 1) if colour != 1}
    if len(monomial.tensors) > _MAX_TENSORS or counts != expected | dict.fromkeys(
        filter(is_summed, counts), 2
    ):
        raise ModelError("its indices do not match the colours of its particles")
    choices = (_expand_tensor(tensor, number, colours) for number, tensor in enumerate(monomial.tensors))
    for factors in itertools.product(*choices):
        terms = [_Lines({}, monomial.coefficient)]
        for each in factors:
            terms = [_Lines(terms[0].successors | each.successors, terms[0].factor * each.factor)]
        starts, ends = set(terms[0].successors), set(terms[0].successors.values())
        for index in counts:
            nodes = sorted((node for node in starts | ends if node[0] == index[1]), key=lambda node: node[1])
            found = 8 if nodes[0][1] >= 0 else 3 * (nodes[0] in starts) - 3 * (nodes[0] in ends)
            required = (8 if len(nodes) == 2 else 0) if is_summed(index) else colours[int(index[1]) - 1]
            if found != required:
                raise ModelError("its indices do not match the colours of its particles")
            if len(nodes) == 2:
                terms = [result for term in terms for result in term.apply_fierz_identity(*nodes)]
            elif is_summed(index):
                terms = [term.remove_nodes(*nodes) for term in terms]
        yield from terms


@lru_cache(maxsize=4096)
def compile_colour(text: str, colours: tuple[int, ...]) -> ColourSum:
    """Return the terms of a structure for outgoing particles in the representations `colours`, or raise ModelError.

    Each octet's current has a U(N) part and a U(1) part, so there are terms for each subset of U(1) parts.
    """
    sums: dict[tuple[tuple[tuple[int, int], ...], frozenset[int]], complex] = defaultdict(complex)
    leading = set()
    for monomial in expand_structure(text, _SIGNATURES):
        for product in _iter_products(monomial, colours):
            generators = [node for node in product.successors if node[1] >= 0]
            for size in range(len(generators) + 1):
                for abelian in itertools.combinations(generators, size):
                    successors, factor, is_leading = product.remove_nodes(*abelian)
                    links = tuple(sorted((_get_slot(a), _get_slot(b)) for a, b in successors.items()))
                    sums[key := (links, frozenset(map(_get_slot, abelian)))] += factor
                    leading |= {key} if is_leading else set()
    return {DeltaProduct(*key, key in leading): factor for key, factor in sums.items() if abs(factor) > 1e-12}


def _get_slot(node: Node) -> int:
    assert isinstance(node[0], int)
    return node[0] - 1
