"""Synthetic events with valid kinematics and colour flows, for the tests of event files."""

from dataclasses import replace

import numpy as np
import pythia8mc

from jaxdip.formats.events import Events, RunInfo, Variation

VARIATIONS = (
    Variation("MUR2_MUF1", mur=2.0),
    Variation("MUR1_MUF0.5", muf=0.5),
    Variation("PDF1", pdf_id=261001),
)
INFO = RunInfo(
    beams=(2212, 2212),
    energies=(6500.0, 6500.0),
    pdf_id=261000,
    incoming=2,
    cross_section=175.25,
    error=0.5,
    unit_weight=170.0,
    alpha_qed=1 / 132.507,
    card='process = "p p > e- e+ j j"\n',
    seed=2**80 + 1,
    version="1.2.3",
    physics="physics",
    generator="generator",
    variations=VARIATIONS,
)


def open_pythia(path):
    """Return a Pythia instance that reads the hard processes of a Les Houches file, without showering them."""
    pythia = pythia8mc.Pythia("", False)
    for line in ("Print:quiet = on", "Beams:frameType = 4", f"Beams:LHEF = {path}", "PartonLevel:all = off"):
        assert pythia.readString(line)
    assert pythia.init()
    return pythia


def _sample_momenta(rng, event_count, leg_count):
    """Return massless momenta whose three-momenta sum to zero."""
    three_momenta = rng.normal(0, 50, (event_count, leg_count, 3))
    three_momenta -= three_momenta.mean(axis=1, keepdims=True)
    return np.concatenate([np.linalg.norm(three_momenta, axis=-1, keepdims=True), three_momenta], axis=-1)


def _build_events(rng, info, momenta, pdg, colours, masses, resonances, daughters):
    event_count = len(momenta)
    weights = info.cross_section * rng.choice([1.0, 2.5, -1.0], event_count, p=[0.86, 0.08, 0.06])
    mu = rng.uniform(50, 200, event_count)
    return Events(
        momenta=momenta,
        weights=weights,
        pdg=np.broadcast_to(pdg, momenta.shape[:2]),
        colours=np.broadcast_to(colours, (*momenta.shape[:2], 2)),
        masses=np.array(masses, float),
        mu_r=mu * rng.uniform(1, 2, event_count),
        mu_f=mu,
        alpha_s=rng.uniform(0.1, 0.13, event_count),
        resonances=resonances,
        daughters=daughters,
        variations=weights[:, None] * rng.uniform(0.5, 1.5, (event_count, len(info.variations))),
        info=info,
        pdf_values=rng.uniform(0.1, 20, (event_count, 2)) if info.has_proton_beams else None,
    )


def make_z_jets_events(event_count, rng_seed=0, **settings):
    """u g > e- e+ u g. Nine events in ten have a Z line. The mean weight is σ, with both signs."""
    rng = np.random.default_rng(rng_seed)
    final_momenta = _sample_momenta(rng, event_count, 4)
    parton_energy = final_momenta[..., 0].sum(axis=1)[:, None, None] / 2
    momenta = np.concatenate([parton_energy * np.array([[1, 0, 0, 1], [1, 0, 0, -1]]), final_momenta], axis=1)
    colours = [[501, 0], [502, 501], [0, 0], [0, 0], [503, 0], [502, 503]]
    has_z = rng.random((event_count, 1)) < 0.9
    info = replace(INFO, **settings)
    return _build_events(
        rng, info, momenta, [2, 21, 11, -11, 2, 21], colours, [0] * 6, 23 * has_z, 0b1100 * has_z
    )


def make_lepton_events(event_count, rng_seed=0):
    """e- e+ > e- e+ mu- mu+ through H > Z Z. The slots are out of order, and some are unused."""
    rng = np.random.default_rng(rng_seed)
    final_momenta = _sample_momenta(rng, event_count, 4)
    final_momenta *= 125 / final_momenta[..., 0].sum(axis=1)[:, None, None]
    momenta = np.concatenate(
        [np.tile([[62.5, 0, 0, 62.5], [62.5, 0, 0, -62.5]], (event_count, 1, 1)), final_momenta], axis=1
    )
    info = replace(INFO, beams=(11, -11), energies=(62.5, 62.5), pdf_id=0, variations=())
    is_used = rng.random((event_count, 3)) < 0.7
    bosons, masks = is_used * [23, 25, 23], is_used * [0b001100, 0b111100, 0b110000]
    return _build_events(rng, info, momenta, [11, -11, 11, -11, 13, -13], 0, [0] * 6, bosons, masks)


def make_decay_events(event_count, rng_seed=0):
    """h > e- e+ mu- mu+, with no resonance slots."""
    rng = np.random.default_rng(rng_seed)
    final_momenta = _sample_momenta(rng, event_count, 4)
    final_momenta *= 125 / final_momenta[..., 0].sum(axis=1)[:, None, None]
    momenta = np.concatenate([np.tile([[125.0, 0, 0, 0]], (event_count, 1, 1)), final_momenta], axis=1)
    settings = {"beams": (25, 0), "energies": (125.0, 0.0), "incoming": 1, "pdf_id": 0, "variations": ()}
    info, no_slots = (
        replace(INFO, cross_section=2.4e-7, error=1e-9, **settings),
        np.zeros((event_count, 0), int),
    )
    return _build_events(rng, info, momenta, [25, 11, -11, 13, -13], 0, [125, 0, 0, 0, 0], no_slots, no_slots)
