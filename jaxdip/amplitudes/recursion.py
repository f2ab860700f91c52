"""Berends-Giele recursion over all colour flows and helicities, traced symbolically to a tape.

The recursion runs from the external legs towards the centre of each diagram, which keeps the currents small. Every
diagram has one central vertex, at which no branch has half of the legs. Only such light branches become currents. The
heaviest branch at the central vertex is contracted with the source that the other branches fuse into.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from jaxdip.amplitudes import colour
from jaxdip.amplitudes.amplitude_tape import AmplitudeTape
from jaxdip.amplitudes.colour import COLOURS, DeltaProduct, Flow, Links
from jaxdip.amplitudes.helicities import build_helicity_table
from jaxdip.amplitudes.inputs import InputTable
from jaxdip.amplitudes.structures.lorentz import Contraction
from jaxdip.amplitudes.structures.vertex import ColourTerms, Constant, Rule, compile_vertex
from jaxdip.amplitudes.tracing.algebra import Product, multiply_by_scalar, sum_products
from jaxdip.amplitudes.tracing.feynman_rules import FeynmanRules, contract_line
from jaxdip.amplitudes.tracing.input_rows import ConstantSum
from jaxdip.errors import ProcessError
from jaxdip.processes.diagrams import Line
from jaxdip.processes.fusion import Fusion, Part
from jaxdip.processes.orders import satisfies_constraints
from jaxdip.processes.subprocesses import Subprocess
from jaxdip.processes.widths import WidthScheme, assign_chain_widths, list_unstable_lines
from jaxdip.tape.ir import ONE, Recorder, SymbolicArray, Tape, prune_tape

type Splittings = Iterable[tuple[Fusion, tuple[Part, ...]]]


class Current(NamedTuple):
    flows: list[Flow]
    leading: list[bool]  # whether the flow arises without a term -1/N of the Fierz identity
    values: SymbolicArray


class _Outcomes(NamedTuple):
    """The flows that some currents fuse into. `choices` [currents, flows] has the flow that each current was in."""

    choices: np.ndarray
    flows: list[Flow]
    leading: list[bool]


class _CurrentBuilder:
    """Accumulates the products of one current, and the colour flows that they contribute to."""

    def __init__(self) -> None:
        self._indices: dict[Flow, int] = {}
        self._leading: set[Flow] = set()
        self._products: list[Product] = []
        self._flow_indices: list[list[int]] = []

    def add_product(self, product: Product, flows: Sequence[Flow], leading: Iterable[bool]) -> None:
        self._products.append(product)
        self._flow_indices.append([self._indices.setdefault(flow, len(self._indices)) for flow in flows])
        self._leading.update(itertools.compress(flows, leading))

    def build_current(self, recorder: Recorder) -> Current | None:
        if not self._products:
            return None
        values = sum_products(recorder, self._products, self._flow_indices)
        return Current(list(self._indices), [flow in self._leading for flow in self._indices], values)


def _select_flows(values: SymbolicArray, choices: np.ndarray, leg_count: int) -> SymbolicArray:
    """Replace the flow axes of `values`, one for each current of a vertex, by one axis of the tuples `choices`."""
    shape = (1,) * (len(choices) + leg_count + 1 - values.row.ndim) + values.row.shape
    return values.reshape(*shape).take(
        tuple(each if size > 1 else [0] for each, size in zip(choices, shape, strict=False))
    )


def _compute_fermi_sign(masks: Sequence[int]) -> int:
    """Return the sign of the permutation that sorts the concatenated fermion legs `masks`."""
    swaps = sum(
        (first >> leg).bit_count()
        for first, second in itertools.combinations(masks, 2)
        for leg in range(second.bit_length())
        if second >> leg & 1
    )
    return -1 if swaps % 2 else 1


class _Recursion:
    """With `requested_flows`, only those flows are built, and external octets have a U(1) part."""

    def __init__(
        self,
        subprocess: Subprocess,
        keep_widths: bool = False,
        requested_flows: Collection[Links] | None = None,
        polarised: int | None = None,
        sampled_legs: Sequence[int] = (),
    ) -> None:
        graph, particles = subprocess.diagrams, subprocess.particles
        self._graph, self._model, self._requested_flows = graph, graph.model, requested_flows
        self._fermions = sum(1 << leg for leg, particle in enumerate(particles) if particle.spin == 2)
        self._mixes_powers = subprocess.mixes_alpha_s_powers
        # A lepton pair costs as much as one parton, and no leg has half of the cost. Small offsets break all ties.
        # A resonance counts as one leg of the production, so that its decay is a fixed sub-current.
        produced = (subprocess.production or subprocess).particles
        lepton_cost, self._costs = 0.5 if len(produced) > 3 else 1.0, {0: 0.0}
        for leg, (particle, mask) in enumerate(zip(produced, subprocess.production_masks, strict=True)):
            weight = (lepton_cost if particle.spin == 2 and particle.colour == 1 else 1) + 2.0 ** (-10 - leg)
            self._costs |= {other | mask: cost + weight for other, cost in self._costs.items()}
        self._decay_masks = {sum(masks[1:]): masks[1:] for _, masks in subprocess.list_stages()[1:]}
        # For a leg or a resonance: the state of each leg [entries, legs] along its helicity axis.
        self._basis_states: dict[int, np.ndarray] = {}
        widths = (
            WidthScheme(list_unstable_lines(graph), frozenset(), frozenset())
            if keep_widths
            else assign_chain_widths(subprocess)
        )
        self.rules = FeynmanRules(subprocess, widths, polarised, sampled_legs)
        self._recorder = self.rules.rows.recorder
        self._get_current, self._get_rules = cache(self._build_current), cache(self._compile_fusion)
        self._get_weighted_sum = cache(self._sum_currents)

    def _compile_fusion(self, fusion: Fusion) -> list[Rule]:
        """Return the rules of a vertex. Their power of g_s is what the amplitude's overall power leaves out."""
        return [
            rule._replace(
                constant=rule.constant._replace(
                    strong_power=(rule.constant.strong_power - len(fusion.inputs) + 1) * self._mixes_powers
                )
            )
            for rule in compile_vertex(self._model, fusion.vertex, fusion.output_slot)
        ]

    def _sum_currents(self, terms: tuple[tuple[Part, ConstantSum], ...]) -> tuple[Current, float]:
        """Return the sum of currents times constants, as a current and a number that multiplies it."""
        result = _CurrentBuilder()
        for part, constants in terms:
            current, constant = self._get_current(part), self.rules.rows.read_constant(constants)
            assert current is not None
            if len(terms) == 1 and constant.row[0] == ONE and not constant.scale[1]:
                return current, constant.scale[0]
            result.add_product(
                multiply_by_scalar(
                    _select_flows(constant, np.zeros((1, 1), int), len(self._graph.legs)), current.values
                ),
                current.flows,
                current.leading,
            )
        total = result.build_current(self._recorder)
        assert total is not None
        return total, 1.0

    def _filter_outcomes(
        self, currents: Sequence[Current], flows: Iterable[tuple[tuple[int, ...], Flow]]
    ) -> _Outcomes:
        requested = self._requested_flows
        if requested is None:  # the trace of an external octet vanishes
            kept = [(choice, flow) for choice, flow in flows if all(a != b for a, b in flow.links)]
        else:
            kept = [(choice, flow) for choice, flow in flows if any(map(flow.links.issubset, requested))]
        leading = [
            all(each.leading[k] for each, k in zip(currents, choice, strict=True)) for choice, _ in kept
        ]
        return _Outcomes(np.array([choice for choice, _ in kept]).T, [flow for _, flow in kept], leading)

    def _fuse_colours(
        self, product: DeltaProduct, output_slot: int, currents: Sequence[Current]
    ) -> _Outcomes:
        outcomes = self._filter_outcomes(
            currents, colour.iter_fused_flows(product, output_slot, [current.flows for current in currents])
        )
        return outcomes if product.is_leading else outcomes._replace(leading=[False] * len(outcomes.flows))

    def _build_source(self, splittings: Splittings) -> Current | None:
        """Return a line's current without its propagator.

        The couplings multiply the smallest input of a vertex. Rules that differ only in that input and its coupling,
        such as those of the photon and the Z, are applied once, to the sum of those products.
        """
        type Inputs = tuple[
            int, int, tuple[Part, ...]
        ]  # the output slot, the index of that input, and all inputs
        type Terms = dict[tuple[Part, int, int], dict[Constant, complex]]
        groups: dict[Inputs, dict[tuple[tuple[Contraction, ...], ColourTerms], Terms]] = defaultdict(dict)
        for fusion, parts in splittings:
            if not all(map(self._get_current, parts)):
                continue
            particles = list(map(self._model.get_particle, fusion.inputs))
            index = min(
                range(len(parts)),
                key=lambda k: (particles[k].spin == 2, parts[k][0].bit_count(), particles[k].spin),
            )
            placeholder = parts[index][0], particles[index].spin, particles[index].colour
            group = groups[fusion.output_slot, index, (*parts[:index], placeholder, *parts[index + 1 :])]
            for contractions, colour_terms, coefficient, constant in self._get_rules(fusion):
                terms = group.setdefault((contractions, colour_terms), {})
                constants = terms.setdefault((parts[index], constant.dimension, constant.strong_power), {})
                constants[constant] = constants.get(constant, 0) + coefficient
        result, leg_count = _CurrentBuilder(), len(self._graph.legs)
        for (output_slot, index, parts), group in groups.items():
            masks = tuple(part[0] for part in parts)
            sign = _compute_fermi_sign([mask & self._fermions for mask in masks])
            others = [self._get_current(part) for part in parts[:index] + parts[index + 1 :]]
            expanded: dict[int, SymbolicArray] = {}
            scalars: dict[object, SymbolicArray] = {}
            fused: dict[tuple[DeltaProduct, int], _Outcomes] = {}
            for (contractions, colour_terms), terms in group.items():
                weighted, factor = self._get_weighted_sum(
                    tuple((key[0], tuple(each.items())) for key, each in terms.items())
                )
                currents = [each for each in (*others[:index], weighted, *others[index:]) if each]
                for axis, each in enumerate(currents):  # each current gets its own flow axis
                    flow_shape = (-1 if other == axis else 1 for other in range(len(currents)))
                    expanded.setdefault(
                        id(each), each.values.reshape(*flow_shape, *each.values.row.shape[1:])
                    )
                product = None
                for delta_product, colour_factor in colour_terms:
                    if (key := (delta_product, id(weighted))) not in fused:
                        fused[key] = self._fuse_colours(delta_product, output_slot, currents)
                    choices, flows, leading = fused[key]
                    if flows:
                        values = [expanded[id(each)] for each in currents]
                        product = product or self.rules.apply_contractions(
                            contractions, values, masks, scalars
                        )
                        x, y = (_select_flows(each, choices, leg_count) for each in (product.x, product.y))
                        total_factor = product.factor * sign * factor * colour_factor
                        result.add_product(Product(product.map, x, y, total_factor), flows, leading)
        return result.build_current(self._recorder)

    def list_basis_states(self, masks: Sequence[int]) -> np.ndarray:
        """Return the state of each leg [entries, legs] for the flattened helicity axes of these legs or resonances."""
        return reduce(
            lambda a, b: (a[:, None] + b[None]).reshape(-1, a.shape[1]),
            map(self._basis_states.__getitem__, masks),
        )

    def _merge_helicity_axes(self, values: SymbolicArray, mask: int) -> SymbolicArray:
        """Put the non-zero helicity configurations of a decay on the axis of the first of its legs `mask`."""
        flows, *states, components = values.row.shape
        merged = values.reshape(flows, -1, components)
        kept = np.flatnonzero(merged.row.any((0, 2))).tolist() or [0]
        self._basis_states[mask] = self.list_basis_states(self._decay_masks[mask])[kept]
        shape = [len(kept) if 1 << leg == mask & -mask else 1 for leg in range(len(states))]
        return merged.take((slice(None), kept)).reshape(flows, *shape, components)

    def _build_external_current(self, leg: int, pdg: int) -> Current:
        representation = self._model.get_particle(pdg).colour
        flow, values = colour.make_external_flow(leg, representation), self.rules.build_wavefunction(leg)
        self._basis_states[1 << leg] = np.outer(
            range(values.row.shape[1 + leg]), np.arange(len(self._graph.legs)) == leg
        )
        if self._requested_flows is None or representation != 8:
            return Current([flow], [True], values)
        values = values.take([0, 0])
        values.scale[1] *= -1 / COLOURS
        return Current([flow, Flow(frozenset({(leg, leg)}))], [True, False], values)

    def _build_current(self, part: Part) -> Current | None:
        mask, pdg, _ = part
        if mask.bit_count() == 1:
            return self._build_external_current(mask.bit_length() - 1, pdg)
        if not (source := self._build_source(self._graph.currents[part])):
            return None
        values = self.rules.apply_propagator(Line(mask, pdg), source.values)
        if mask in self._decay_masks:
            values = self._merge_helicity_axes(values, mask)
        abelian = np.array(
            [self._model.get_particle(pdg).colour == 8 and not flow.is_open for flow in source.flows]
        )
        values.scale[abelian] *= -1 / COLOURS
        return Current(source.flows, list(~abelian & source.leading), values)

    def build_amplitudes(self, totals: Collection[int]) -> Current | None:
        """Return the partial amplitudes of the diagrams whose packed orders are in `totals`."""
        result, graph, costs = _CurrentBuilder(), self._graph, self._costs
        for (other_mask, other_pdg, other_orders), splittings in graph.currents.items():
            mask, pdg = graph.reverse_line(Line(other_mask, other_pdg))
            offset = graph.increments.get(Line(mask, pdg), 0) - other_orders
            parts = [part for total in totals if (part := (mask, pdg, total + offset)) in graph.currents]
            if not parts or costs[mask] > costs[other_mask]:
                continue
            central = [each for each in splittings if max(costs[part[0]] for part in each[1]) < costs[mask]]
            if not (source := self._build_source(central)):
                continue
            if not (
                terms := tuple(
                    (part, ((Constant("1"), 1 + 0j),)) for part in parts if self._get_current(part)
                )
            ):
                continue
            current, factor = self._get_weighted_sum(terms)
            choices, flows, leading = self._filter_outcomes(
                [current, source], colour.iter_closed_flows(current.flows, source.flows)
            )
            if flows:
                factor *= _compute_fermi_sign([mask & self._fermions, other_mask & self._fermions])
                a, b = current.values.take(choices[0]), source.values.take(choices[1])
                result.add_product(
                    contract_line(self._model.get_particle(pdg).spin, a, b, factor), flows, leading
                )
        return result.build_current(self._recorder)


def _deduplicate_columns(amplitudes: SymbolicArray) -> tuple[SymbolicArray, SymbolicArray]:
    """Drop zero columns, and replace proportional columns by one with the same sum of squares.

    The second result gives each original column as a multiple of a new one.
    """
    row, scale = (part.reshape(part.shape[0], -1).T for part in amplitudes)
    merged: dict[bytes, list[int]] = defaultdict(list)
    lead = scale[np.arange(len(scale)), np.argmax(scale != 0, 1)]
    for column in np.flatnonzero(lead).tolist():
        shape = (scale[column] / lead[column] + 0.0).astype(np.float32)
        merged[row[column].tobytes() + shape.tobytes()].append(column)
    kept = [columns[0] for columns in merged.values()]
    weight = [np.linalg.norm(lead[columns]) / lead[columns[0]] for columns in merged.values()]
    originals = SymbolicArray(np.zeros(lead.size, int), np.zeros(lead.size))
    for index, columns in enumerate(merged.values()):
        originals.row[columns], originals.scale[columns] = (
            index,
            lead[columns] / np.linalg.norm(lead[columns]),
        )
    return SymbolicArray(row[kept].T, scale[kept].T * weight), originals


def _group_orders(subprocess: Subprocess) -> tuple[list[list[int]], np.ndarray]:
    """Return classes of the diagrams' packed orders, and a matrix that is 1 where two classes interfere."""
    orders, classes = subprocess.diagrams.orders, defaultdict(list)
    for total, first in orders.items():
        classes[
            tuple(satisfies_constraints(subprocess.constraints, first, each) for each in orders.values())
        ].append(total)
    columns = [list(orders).index(totals[0]) for totals in classes.values()]
    return list(classes.values()), np.array(list(classes), float)[:, columns]


def record_amplitude(
    subprocess: Subprocess,
    polarised: int | None = None,
    keep_widths: bool = False,
    sampled_legs: Sequence[int] = (),
) -> AmplitudeTape:
    """Record the subprocess's tape.

    Args:
        subprocess: the subprocess.
        polarised: a leg that has a single polarisation vector.
        keep_widths: whether every propagator has its width and a real numerator, as in MadGraph's standalone code.
        sampled_legs: massless vector bosons for which the tape computes one helicity, which its inputs select.
    """
    recursion = _Recursion(subprocess, keep_widths, polarised=polarised, sampled_legs=sampled_legs)
    graph = subprocess.diagrams
    classes, order_matrix = _group_orders(subprocess)
    amplitudes = {
        index: each for index, totals in enumerate(classes) if (each := recursion.build_amplitudes(totals))
    }
    if not any(each.values.row.any() for each in amplitudes.values()):
        raise ProcessError(f"{subprocess.name!r} is impossible: its tree amplitude vanishes.")
    flows = {
        flow: k
        for k, flow in enumerate(dict.fromkeys(flow for each in amplitudes.values() for flow in each.flows))
    }
    shape = (len(classes), len(flows), *next(iter(amplitudes.values())).values.row.shape[1:])
    outputs, leading = SymbolicArray(np.zeros(shape, np.int32), np.zeros(shape)), np.zeros(len(flows), bool)
    for index, each in amplitudes.items():
        rows = [flows[flow] for flow in each.flows]
        outputs.row[index, rows], outputs.scale[index, rows] = each.values
        leading[rows] |= np.array(each.leading) & each.values.row.reshape(len(rows), -1).any(1)
    outputs, originals = _deduplicate_columns(outputs.reshape(len(classes) * len(flows), -1))
    tape, table = recursion.rules.rows.build_tape(outputs)
    basis_states = recursion.list_basis_states(subprocess.production_masks)
    octets = [leg for leg, particle in enumerate(subprocess.particles) if particle.colour == 8]
    return AmplitudeTape(
        tape,
        table,
        colour.compute_colour_matrix_sqrt([flow.links for flow in flows], octets),
        order_matrix,
        leading | (not leading.any()),
        np.array([colour.assign_colour_tags(flow.links, len(graph.legs), graph.incoming) for flow in flows]),
        build_helicity_table(subprocess, sampled_legs, basis_states, *originals.reshape(-1, 2)),
        subprocess.alpha_s_power,
        table.input_names,
    )


def record_flows(
    subprocess: Subprocess, requested_flows: Collection[Links]
) -> tuple[dict[Links, Tape], InputTable]:
    """Record a tape for each requested flow that has diagrams, with outputs [*helicities, real and imaginary]."""
    recursion = _Recursion(subprocess, requested_flows=requested_flows)
    amplitudes = recursion.build_amplitudes(subprocess.diagrams.orders)
    assert amplitudes is not None
    tape, table = recursion.rules.rows.build_tape(amplitudes.values)
    tapes = {
        flow.links: prune_tape(tape._replace(outputs=tape.outputs.take(index)))
        for index, flow in enumerate(amplitudes.flows)
        if tape.outputs.row[index].any()
    }
    return tapes, table
