"""Explicit colour assignments of the legs, in the colour-flow basis (hep-ph/0209271, hep-ph/0607057).

With all legs incoming, each has a left and a right index from 0 to 2, or -1 where it lacks one. A flow contributes to
an assignment if each of its links joins two equal indices.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdip.amplitudes.colour import COLOURS, Links, make_external_flow
from jaxdip.processes.subprocesses import Subprocess

_RELABELLINGS = np.array([(*each, -1) for each in itertools.permutations(range(COLOURS))], np.int8)


def _is_possible(successors: dict[int, int], gluons: set[int]) -> bool:
    """Whether every gluon is on a quark line or is a U(1) gluon. Without quarks, they must form one trace."""
    starts = successors.keys() - gluons
    reached = {gluon for gluon in gluons if successors[gluon] == gluon} if starts else set()
    for start in starts or sorted(gluons)[:1]:
        leg = successors[start]
        while leg in gluons - reached:
            reached.add(leg)
            leg = successors[leg]
    return reached == gluons


def _has_colourless_octet_pair(subprocess: Subprocess) -> bool:
    """Whether a vertex joins octets in a way that QCD does not: to a singlet, or by other tensors than f."""
    graph = subprocess.diagrams
    for vertex in {fusion.vertex for splittings in graph.lines.values() for fusion, _ in splittings}:
        colours = {graph.model.get_particle(pdg).colour for pdg in vertex.particles}
        if colours == {1, 8} or any("d(" in term.colour for term in vertex.terms):
            return True
    return False


@lru_cache(maxsize=256)
def list_flows(subprocess: Subprocess) -> tuple[Links, ...]:
    """Return the flows of a tree amplitude. A gluon linked to itself is the U(1) part that SU(3) subtracts."""
    colours = [subprocess.model.get_particle(pdg).colour for pdg in subprocess.diagrams.legs]
    ends = [make_external_flow(leg, colour) for leg, colour in enumerate(colours)]
    rights, lefts = (
        [leg for end in ends if (leg := getattr(end, side)) is not None] for side in ("right", "left")
    )
    gluons = {leg for leg, colour in enumerate(colours) if colour == 8}
    candidates = (dict(zip(rights, order, strict=True)) for order in itertools.permutations(lefts))
    is_unrestricted = _has_colourless_octet_pair(subprocess)
    return tuple(
        frozenset(after.items()) for after in candidates if is_unrestricted or _is_possible(after, gluons)
    )


def build_link_table(flow_links: tuple[Links, ...], leg_count: int) -> Float[np.ndarray, "flows links"]:
    """Return 1 where a flow links the right index of one leg to the left index of another, and else 0."""
    table = np.zeros((len(flow_links), leg_count, leg_count), np.float32)
    for row, links in zip(table, flow_links, strict=True):
        for link in links:
            row[link] = 1
    return table.reshape(len(flow_links), -1)


def match_link_indices[Table: (np.ndarray, Array)](colours: Table) -> Table:
    """For `colours` [legs, 2, n], return which links [legs × legs, n] join equal indices."""
    left, right = colours[None, :, 0], colours[:, None, 1]
    return ((right == left) & (right >= 0)).reshape(-1, colours.shape[-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ColourAssignments:
    """The assignments that some flow allows, in classes related by permutations of the three colours."""

    representatives: Int[np.ndarray, "classes legs 2"]
    sizes: Float[np.ndarray, " classes"]  # the number of assignments in each class
    probabilities: Float[np.ndarray, " classes"]  # of sampling each class

    @staticmethod
    def from_subprocess(subprocess: Subprocess) -> ColourAssignments:
        """List the classes, with the probabilities that equal, non-interfering partial amplitudes would give."""
        flow_links, legs = list_flows(subprocess), len(subprocess.pdg)
        digits = 4 ** np.arange(2 * legs).reshape(legs, 2)
        link_codes = np.array(
            [[digits[right, 1] + digits[left, 0] for right, left in links] for links in flow_links], int
        )
        labels = np.array(list(itertools.product(range(COLOURS), repeat=link_codes.shape[1])), int)
        codes = np.min([link_codes @ (each[labels].T + 1) for each in _RELABELLINGS], 0)
        codes, class_indices = np.unique(codes, return_inverse=True)
        priors = [COLOURS ** (-2.0 * sum(right == left for right, left in links)) for links in flow_links]
        probabilities = np.bincount(class_indices.ravel(), np.repeat(priors, len(labels)))
        table = (codes[:, None, None] // digits[None] % 4 - 1).astype(np.int8)
        used = sum(np.any(table == colour, (1, 2)) for colour in range(COLOURS))
        return ColourAssignments(
            table, np.array([1.0, 3.0, 6.0, 6.0])[used], probabilities / probabilities.sum()
        )

    def select_colours(self, index: Int[Array, " n"], r: Float[Array, " n"]) -> Int[Array, "legs 2 n"]:
        """Return the member of class `index` that the uniform random number `r` selects."""
        relabelling = (r * len(_RELABELLINGS)).astype(jnp.int32)[:, None, None]
        return jnp.asarray(_RELABELLINGS)[relabelling, jnp.asarray(self.representatives)[index]].transpose(
            1, 2, 0
        )
