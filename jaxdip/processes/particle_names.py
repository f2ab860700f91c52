"""The names of particles and multiparticles in process strings."""

import re
from collections.abc import Mapping
from functools import lru_cache

from jaxdip.errors import ProcessError, format_suggestion
from jaxdip.models.builtin import build_standard_model
from jaxdip.models.model import Model
from jaxdip.models.particles import BOTTOM, GLUON
from jaxdip.processes.spec import Slot

type Definitions = tuple[
    tuple[str, str], ...
]  # pairs such as ("ell+", "e+ mu+ ta+"); later ones may use earlier ones
type ParticleNames = Mapping[str, Slot]
_PARTONS = (GLUON, 2, 1, 4, 3, BOTTOM, -2, -1, -4, -3, -BOTTOM)
_ALIASES = {"tau-": "ta-", "tau+": "ta+", "gamma": "a", "gluon": "g", "up": "u", "top": "t"}


def _list_own_names(model: Model) -> dict[str, Slot]:
    return {name: (pdg,) for name, pdg in model.aliases.items()} | {
        particle.name: (pdg,) for pdg, particle in model.particles.items()
    }


def _build_default_names(model: Model) -> dict[str, Slot]:
    """Return the slot of each name. The model's own names take precedence over the Standard Model's."""
    names: dict[str, Slot] = {each.name: (pdg,) for pdg, each in build_standard_model().particles.items()}
    has_massive_bottom = BOTTOM in model.particles and model.get_particle(BOTTOM).massive
    partons = tuple(pdg for pdg in _PARTONS if not (abs(pdg) == BOTTOM and has_massive_bottom))
    names |= {"p": partons, "j": partons, "jet": partons, "l-": (11, 13), "l+": (-11, -13)}
    names |= {"vl": (12, 14, 16), "vl~": (-12, -14, -16)}
    names |= {name[:-1] + "bar": slot for name, slot in names.items() if name.endswith("~")}
    names |= {alias: names[name] for alias, name in _ALIASES.items()}
    names |= {"all": tuple(model.particles)} | _list_own_names(model)
    present = {name: tuple(pdg for pdg in slot if pdg in model.particles) for name, slot in names.items()}
    return {name: slot for name, slot in present.items() if slot}


def parse_particles(text: str, model: Model, names: ParticleNames) -> list[Slot]:
    """Return the slots in `text`. A word is a PDG number, a name with a count as in "2j", or names without spaces."""
    slots: list[Slot] = []
    for word in text.split():
        if word in names:
            slots.append(names[word])
        elif re.fullmatch(r"[-+]?[0-9]+", word) and int(word) in model.particles:
            slots.append((int(word),))
        elif word[0] in "123456789" and word[1:] in names:
            slots += [names[word[1:]]] * int(word[0])
        else:
            parts = re.findall("|".join(map(re.escape, sorted(names, key=len, reverse=True))), word)
            if "".join(parts) != word:
                raise ProcessError(f"Unknown particle {word!r}.{format_suggestion(word, names)}")
            slots += [names[part] for part in parts]
    return slots


@lru_cache(maxsize=64)
def build_particle_names(model: Model, definitions: Definitions = ()) -> ParticleNames:
    """Return the slot of each name, after `definitions`. In a definition, the particles after "/" are left out."""
    names = _build_default_names(model)
    for typed_name, text in definitions:
        name = typed_name.strip().lower()
        if not re.fullmatch(r"[^\W\d][\w+~-]*", name) or name in _list_own_names(model):
            raise ProcessError(
                f"A multiparticle cannot be named {typed_name!r}: it is a particle, or is not a name."
            )
        included, excluded = (
            [pdg for slot in parse_particles(part, model, names) for pdg in slot]
            for part in text.lower().replace("|", " ").partition("/")[::2]
        )
        members = set(included) - set(excluded)
        if not members:
            raise ProcessError(f"The multiparticle {typed_name!r} has no particle: {text!r}.")
        # The order is canonical, so that equal multiparticles are interchangeable however they were typed.
        names[name] = tuple(
            pdg
            for pdg in dict.fromkeys((*_PARTONS, *sorted(members, key=lambda pdg: (abs(pdg), -pdg))))
            if pdg in members
        )
    return names
