"""A parsed process line."""

from __future__ import annotations

from typing import NamedTuple

from jaxdip.processes.orders import Constraints

type Slot = tuple[int, ...]  # the PDG numbers that one particle name stands for; several for a multiparticle
type Helicities = tuple[
    int, ...
]  # the selected helicities of a leg, in units of its spin; empty for all of them


class Filters(NamedTuple):
    """Conditions on the propagators of a diagram, as sorted PDG numbers.

    An s-channel counts with the sign of the particle that moves towards the final state.

    Attributes:
        excluded: `/ X`: no propagator is one of these particles or their antiparticles.
        excluded_s_channels: `$$ X`: no s-channel is one of these.
        vetoed_s_channels: `$ X`: a diagram with one of these s-channels vanishes while that is inside its mass window.
        required_s_channels: `> X Y >`: each entry lists alternatives, of which a diagram has one as an s-channel.
    """

    excluded: Slot = ()
    excluded_s_channels: Slot = ()
    vetoed_s_channels: Slot = ()
    required_s_channels: tuple[Slot, ...] = ()


class ProcessSpec(NamedTuple):
    """A process with multiparticles, and the decays of its outgoing particles.

    Attributes:
        beams: the incoming slots.
        outgoing: the outgoing slots.
        constraints: the constraints on the coupling orders.
        filters: the conditions on the propagators.
        polarisations: the helicities of each leg, incoming ones first.
        decays: processes with one incoming slot.
        process_id: the number after `@`, if there is one.
    """

    beams: tuple[Slot, ...]
    outgoing: tuple[Slot, ...]
    constraints: Constraints
    filters: Filters
    polarisations: tuple[Helicities, ...]
    decays: tuple[ProcessSpec, ...] = ()
    process_id: int | None = None

    @property
    def outgoing_keys(self) -> list[tuple[Slot, Helicities]]:
        """A key for each outgoing leg. Legs with equal keys are interchangeable."""
        return list(zip(self.outgoing, self.polarisations[len(self.beams) :], strict=True))

    def list_slots(self) -> list[Slot]:
        """Return the slots of the process and of all its decays."""
        return [*self.beams, *self.outgoing, *(slot for decay in self.decays for slot in decay.list_slots())]
