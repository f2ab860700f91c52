"""Lorentz structures as numeric tensors that are contracted with currents and momenta.

Vectors have the light-cone components (E + pz, E - pz, px, py). Spinors are in the Weyl basis, left-handed components
first. Every fermion current is a column: u for an incoming fermion or antifermion, and v for an outgoing one. It takes
the place of a Dirac adjoint as wᵀC, so Majorana fermions and clashing fermion flows need no special case
(Denner, Eck, Hahn and Küblbeck, Nucl. Phys. B387, 467).
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxdip.amplitudes.structures.polynomials import (
    SLOT,
    Index,
    Monomial,
    Tensor,
    expand_structure,
    is_summed,
)
from jaxdip.errors import ModelError

type ComplexArray = NDArray[np.complex128]
_VECTOR, _SPINOR = "v", "s"
_MAX_OPERANDS = 7

_PAULI = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
# Tensors are contracted in the basis (E, i px, i py, i pz), in which the metric is the identity.
_TO_EUCLIDEAN = np.array([1, 1j, 1j, 1j])
_FROM_LIGHT_CONE = _TO_EUCLIDEAN[:, None] * np.array(
    [[0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0.5, -0.5, 0, 0]]
)
_GAMMA = _TO_EUCLIDEAN[:, None, None] * np.block(
    [[0 * _PAULI, _PAULI], [np.array([1, -1, -1, -1])[:, None, None] * _PAULI, 0 * _PAULI]]
)
_GAMMA_PRODUCT = _GAMMA[:, None] @ _GAMMA[None]
_LEFT, _RIGHT = np.diag([1.0, 1, 0, 0]), np.diag([0.0, 0, 1, 1])
_CONJUGATION = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, -1, 0]])
_LEVI_CIVITA = np.rint(np.linalg.det(np.eye(4)[np.indices((4,) * 4).transpose(1, 2, 3, 4, 0)]))
# The signature and the components of each tensor. Sigma and Epsilon are normalised as in MadGraph.
_TENSORS = {
    "P": ("vp", -_FROM_LIGHT_CONE),  # UFO's momenta are outgoing, and the operands are incoming
    "PSlash": ("ssp", -np.einsum("mab,mp->abp", _GAMMA, _FROM_LIGHT_CONE)),
    "Metric": ("vv", np.eye(4)),
    "IdentityL": ("vv", np.eye(4)),
    "Epsilon": ("vvvv", -_TO_EUCLIDEAN.prod() * _LEVI_CIVITA),
    "Gamma": ("vss", _GAMMA),
    "Sigma": ("vvss", 0.25j * (_GAMMA_PRODUCT - _GAMMA_PRODUCT.swapaxes(0, 1))),
    "Identity": ("ss", np.eye(4)),
    "Gamma5": ("ss", _RIGHT - _LEFT),
    "ProjM": ("ss", _LEFT),
    "ProjP": ("ss", _RIGHT),
    "C": ("ss", _CONJUGATION),
}
SIGNATURES = {name: signature for name, (signature, _) in _TENSORS.items()}
# For each spin 2s + 1: the matrix that contracts the currents at the two ends of a propagator.
PAIRINGS = {1: np.eye(1), 2: _CONJUGATION, 3: (_FROM_LIGHT_CONE.T @ _FROM_LIGHT_CONE).real}
SLASH = np.einsum("mab,mp->apb", _GAMMA, _FROM_LIGHT_CONE)  # [result, momentum, spinor]


class Contraction(NamedTuple):
    """A connected tensor, with the axes [result, each momentum, each current]. A scalar result has length one.

    Attributes:
        inputs: the index of each current among the vertex's inputs.
        components: the bytes of the complex tensor.
        has_output: whether the result has the index of the outgoing spinor or vector.
        momenta: for each momentum, the weight of each input's incoming momentum in it.
    """

    inputs: tuple[int, ...]
    components: bytes
    has_output: bool
    momenta: tuple[tuple[float, ...], ...]

    @property
    def tensor(self) -> ComplexArray:
        shape = (4 if self.has_output else 1, *(4,) * (len(self.momenta) + len(self.inputs)))
        return np.frombuffer(self.components, complex).reshape(shape)


class LorentzTerm(NamedTuple):
    """A product of contractions and of the vertex's scalar inputs, with expressions `scalars` as further factors."""

    contractions: tuple[Contraction, ...]
    scalars: tuple[str, ...]

    @property
    def momentum_count(self) -> int:
        return sum(len(each.momenta) for each in self.contractions)


type LorentzSum = dict[LorentzTerm, complex]


def _split_connected(tensors: Sequence[Tensor], kinds: str) -> list[list[Tensor]]:
    """Return the groups of tensors that summed indices of these kinds connect."""
    groups: list[tuple[set[Index], list[Tensor]]] = []
    for tensor in tensors:
        indices = {index for index in tensor.indices if index[0] in kinds and is_summed(index)}
        joined = [group for group in groups if group[0] & indices]
        groups = [group for group in groups if not group[0] & indices]
        members = [member for group in joined for member in group[1]]
        groups.append((indices.union(*(group[0] for group in joined)), [*members, tensor]))
    return [members for _, members in groups]


def _check_indices(tensors: Sequence[Tensor], spins: Sequence[int]) -> None:
    expected: Counter[Index] = Counter(
        {(_SPINOR if spin == 2 else _VECTOR, slot): 1 for slot, spin in enumerate(spins, 1) if spin > 1}
    )
    indices = [index for tensor in tensors for index in tensor.indices]
    found = Counter(index for index in indices if index[0] != SLOT)
    expected.update({index: 2 for index in found if is_summed(index)})
    if found != expected or any(
        label not in range(1, len(spins) + 1) for kind, label in indices if kind == SLOT
    ):
        raise ModelError("its indices do not match the spins of its particles")


def _list_fermion_chains(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return the slots of the row and of the column spinor of each chain of Dirac matrices, counted from 0."""
    chains = []
    for chain in _split_connected(tensors, _SPINOR):
        ends = sorted(
            (position, -int(index[1]))
            for tensor in chain
            for position, index in enumerate(each for each in tensor.indices if each[0] == _SPINOR)
            if not is_summed(index)
        )
        if ends:
            chains.append((-ends[0][1] - 1, -ends[1][1] - 1))
    return chains


def _contract_tensors(
    tensors: Sequence[Tensor], spins: Sequence[int], output_slot: int, matrices: dict[int, np.ndarray]
) -> tuple[Contraction, complex]:
    """Return the normalised contraction of connected tensors, and its factor. `matrices` convert the spinors."""
    axes: dict[object, int] = defaultdict(itertools.count().__next__)
    arguments: list[object] = []
    momentum_slots: list[int] = []
    slots: list[int] = []
    for name, indices in tensors:
        labels = []
        for index in indices:
            if index[0] == SLOT:
                labels.append(axes["momentum", len(momentum_slots)])
                momentum_slots.append(int(index[1]) - 1)
                continue
            labels.append(axes[index])
            if not is_summed(index):
                slots.append(slot := int(index[1]) - 1)
                arguments += matrices.get(slot, _FROM_LIGHT_CONE), [axes[index], axes["current", slot]]
        arguments += _TENSORS[name][1], labels
    if len(slots) + len(momentum_slots) > _MAX_OPERANDS or len(axes) > 50:
        raise ModelError(f"it connects more than {_MAX_OPERANDS} momenta and wavefunctions in one product")
    input_slots, has_output = sorted(set(slots) - {output_slot}), output_slot in slots
    order = np.argsort(momentum_slots, kind="stable").tolist()
    result_axes = [axes["current", output_slot]] if has_output else []
    result_axes += [axes["momentum", each] for each in order] + [
        axes["current", slot] for slot in input_slots
    ]
    tensor = np.einsum(*arguments, result_axes, optimize=len(arguments) > 6) + 0j  # type: ignore[call-overload]
    if has_output:
        tensor = np.tensordot(np.linalg.inv(PAIRINGS[spins[output_slot]]), tensor, 1)
    flat = np.round(tensor.ravel(), 12)
    factor = flat[np.argmax(flat != 0)]
    weights = np.insert(np.eye(len(spins) - 1), output_slot, -1, axis=0)
    contraction = Contraction(
        tuple(slot - (slot > output_slot) for slot in input_slots),
        (flat / (factor or 1) + (0.0 + 0.0j)).tobytes(),
        has_output,
        tuple(tuple(weights[momentum_slots[each]].tolist()) for each in order),
    )
    return contraction, complex(factor)


def _convert_monomial(
    monomial: Monomial, spins: Sequence[int], output_slot: int, split_chiralities: bool
) -> Iterator[tuple[LorentzTerm, complex]]:
    _check_indices(monomial.tensors, spins)
    chains = _list_fermion_chains(monomial.tensors)
    # Fermions anticommute. This is the sign of reordering the chains' ends to the output, then the inputs.
    ranks = [-1 if slot == output_slot else slot for chain in chains for slot in chain]
    sign = (-1) ** sum(first > second for first, second in itertools.combinations(ranks, 2))
    projectors = (_LEFT, _RIGHT) if split_chiralities else (np.eye(4),)
    for chosen in itertools.product(projectors, repeat=len(chains)):
        matrices = {row: _CONJUGATION.T for row, _ in chains}
        matrices |= {column: projector for (_, column), projector in zip(chains, chosen, strict=True)}
        coefficient, contractions = sign * monomial.coefficient, []
        for tensors in _split_connected(monomial.tensors, _VECTOR + _SPINOR):
            contraction, factor = _contract_tensors(tensors, spins, output_slot, matrices)
            coefficient *= factor
            if contraction.inputs or contraction.momenta or contraction.has_output:
                contractions.append(contraction)
        if coefficient:
            yield LorentzTerm(tuple(sorted(contractions)), tuple(sorted(monomial.scalars))), coefficient


@lru_cache(maxsize=4096)
def compile_lorentz(
    text: str, spins: tuple[int, ...], output_slot: int, split_chiralities: bool
) -> LorentzSum:
    """Return the source that a structure makes in `output_slot`, or raise ModelError.

    With `split_chiralities`, each term acts on one chirality of each fermion chain. Terms of different vertices, such
    as those of the photon and the Z, can then be added before they are contracted.
    """
    result: LorentzSum = defaultdict(complex)
    for monomial in expand_structure(text, SIGNATURES):
        for term, coefficient in _convert_monomial(monomial, spins, output_slot, split_chiralities):
            result[term] += coefficient
    return result


def _replace_momentum(term: LorentzTerm, position: int, weights: tuple[float, ...]) -> LorentzTerm:
    """Return `term` with other weights in its momentum number `position`."""
    momenta = [each for contraction in term.contractions for each in contraction.momenta]
    momenta[position] = weights
    remaining = iter(momenta)
    contractions = (
        each._replace(momenta=tuple(itertools.islice(remaining, len(each.momenta))))
        for each in term.contractions
    )
    return term._replace(contractions=tuple(contractions))


def merge_momenta(terms: LorentzSum) -> LorentzSum:
    """Add the terms that differ in only one momentum, so that one contraction with a sum of momenta replaces them."""
    for position in range(max((term.momentum_count for term in terms), default=0)):
        merged: LorentzSum = defaultdict(complex)
        sums: dict[LorentzTerm, ComplexArray] = {}
        for term, coefficient in terms.items():
            if term.momentum_count <= position:
                merged[term] += coefficient
                continue
            weights = [each for contraction in term.contractions for each in contraction.momenta][position]
            key = _replace_momentum(term, position, ())
            sums[key] = sums.get(key, 0) + coefficient * np.array(weights)
        for (key, total), phase in itertools.product(sums.items(), (1, 1j)):
            if (real := np.round((total / phase).real, 14)).any():
                leading = real[np.argmax(real != 0)]
                merged[_replace_momentum(key, position, tuple((real / leading + 0.0).tolist()))] += (
                    leading * phase
                )
        terms = merged
    return terms
