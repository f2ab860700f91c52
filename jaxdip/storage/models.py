"""The stored form of a model: a JSON object, whose entries list their fields by position."""

import json

from jaxdip.models.expressions import Function
from jaxdip.models.model import (
    Coupling,
    CouplingOrder,
    ExternalParameter,
    Model,
    Particle,
    Vertex,
    VertexTerm,
)


def encode_model(model: Model) -> bytes:
    """Return the JSON document of `model`."""
    document = {
        "name": model.name,
        "particles": [
            (each.pdg, each.name, each.spin, each.colour, each.charge, each.mass, each.width, each.propagator)
            for each in model.particles.values()
        ],
        "vertices": [
            (vertex.particles, [(term.colour, term.lorentz, term.coupling) for term in vertex.terms])
            for vertex in model.vertices
        ],
        "couplings": {name: (each.expression, each.orders) for name, each in model.couplings.items()},
        "orders": {name: (each.hierarchy, each.expansion_order) for name, each in model.orders.items()},
        "externals": {name: (each.default, each.block, each.code) for name, each in model.externals.items()},
        "definitions": model.definitions,
        "functions": {name: (each.arguments, each.expression) for name, each in model.functions.items()},
        "aliases": model.aliases,
        "auto_widths": model.auto_widths,
    }
    return json.dumps(document).encode()


def decode_model(data: bytes) -> Model:
    """Invert `encode_model`."""
    document = json.loads(data)
    return Model(
        name=document["name"],
        particles={
            pdg: Particle(pdg, name, spin, colour, charge, mass, width, propagator and tuple(propagator))
            for pdg, name, spin, colour, charge, mass, width, propagator in document["particles"]
        },
        vertices=tuple(
            Vertex(tuple(particles), tuple(VertexTerm(*term) for term in terms))
            for particles, terms in document["vertices"]
        ),
        couplings={name: Coupling(*fields) for name, fields in document["couplings"].items()},
        orders={name: CouplingOrder(*fields) for name, fields in document["orders"].items()},
        externals={
            name: ExternalParameter(default, block, tuple(code))
            for name, (default, block, code) in document["externals"].items()
        },
        definitions=document["definitions"],
        functions={
            name: Function(tuple(names), text) for name, (names, text) in document["functions"].items()
        },
        aliases=document["aliases"],
        auto_widths=tuple(document["auto_widths"]),
    )
