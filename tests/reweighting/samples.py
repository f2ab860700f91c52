"""Samples with flat momenta, which need no training: reweighting does not depend on their distribution."""

import numpy as np

import jaxdip
from jaxdip.config.card import read_card
from jaxdip.config.run_config import RunConfig, expand_card_process
from jaxdip.formats.events import PROTON, Events, RunInfo


def sample_flat_momenta(masses, energy, event_count, seed=0):
    """Return [events, 2 + len(masses), 4], from two-body decays into one particle and the remaining system."""
    generator, system, products = (
        np.random.default_rng(seed),
        np.tile([energy, 0, 0, 0.0], (event_count, 1)),
        [],
    )
    system_mass = np.full(event_count, float(energy))
    for index, mass in enumerate(masses[:-1]):
        minimum, fraction = sum(masses[index + 1 :]), generator.uniform(0.3, 0.9, event_count)
        recoil = minimum + (index < len(masses) - 2) * fraction * (system_mass - mass - minimum)
        own_energy = (system_mass**2 + mass**2 - recoil**2) / (2 * system_mass)
        direction = generator.normal(size=(event_count, 3))
        spatial = direction * (np.sqrt(own_energy**2 - mass**2) / np.linalg.norm(direction, axis=1))[:, None]
        boosted = (system[:, 0] * own_energy + np.sum(system[:, 1:] * spatial, 1)) / system_mass
        shift = (own_energy + boosted) / (system[:, 0] + system_mass)
        products.append(np.column_stack([boosted, spatial + shift[:, None] * system[:, 1:]]))
        system, system_mass = system - products[-1], recoil
    beams = (np.tile([energy / 2, 0, 0, sign * energy / 2], (event_count, 1)) for sign in (1, -1))
    return np.stack([*beams, *products, system], 1)


def build_flat_events(process, settings, events_per_subprocess=4, energy=900.0):
    """Return events of each subprocess of a card, with random flavour assignments."""
    card, generator = read_card(process, settings), np.random.default_rng(1)
    config = RunConfig(card, expand_card_process(card), jaxdip.load_pdf(card.beams.pdf))
    beams, fingerprint = ((PROTON, PROTON), (6500.0, 6500.0)), config.compute_fingerprint()
    info = RunInfo(
        *beams, config.pdf.lhapdf_id, 2, 1.0, 0.1, 1.0, 0.0078, card.to_toml(), 1, "1", fingerprint, ""
    )
    chunks, count = [], events_per_subprocess
    for group in config.subprocesses:
        masses = [float(config.model.mass(pdg)) for pdg in group.pdg]
        pdg, scales = generator.choice(group.flavours, count), generator.uniform(100, 400, count)
        empty = np.zeros((count, 0), int)
        chunks.append(
            Events(
                sample_flat_momenta(masses[2:], energy, count),
                generator.uniform(1, 2, count),
                pdg,
                np.zeros((*pdg.shape, 2), int),
                np.array(masses),
                scales,
                scales,
                np.asarray(config.pdf.alpha_s(scales)),
                empty,
                empty,
                empty.astype(float),
                info,
                process_ids=np.full(count, group.process_id),
            )
        )
    return Events.concatenate(chunks)


def compute_direct_weights(events, names, values):
    """Return the weights [points, events] at each row of `values`, from full evaluations of the amplitudes."""
    models = {str(index): dict(zip(names, row, strict=True)) for index, row in enumerate(values)}
    return jaxdip.reweight(events, models).variations[:, -len(models) :].T
