"""The hashes in event files keep the values of release 0.1.1, from which the expected strings come."""

from dataclasses import replace

import pytest

import jaxdip
from jaxdip.config.card import Card, ModelSection, read_card
from jaxdip.config.run_config import resolve_config
from tests import references

Z_JETS_SETTINGS = {"cuts.jet_pt": [40, 20], "cuts.ht": 100, "scales.mu": 91, "model.z_width": 2.5}


@pytest.mark.parametrize(
    ("process", "settings", "function_names", "expected"),
    [
        ("p p > t t~", {}, (), "deb789b23fdfa709"),
        ("PP->t tbar", {"cuts.jet_pt": 20, "sampling.method": "flow"}, (), "deb789b23fdfa709"),
        ("p p > e- e+ j j", Z_JETS_SETTINGS, (), "949285de7f595408"),
        ("p p > j j", {"cuts.jet_dr": 0}, (), "e27a14324b8c9882"),
        ("e+ e- > j j j", {"beams.energy": 45.6, "cuts.durham_y": 0.01}, ("cut",), "eb51579b527743cd"),
        ("t > b w+", {}, (), "df80e390565cbbcf"),
    ],
)
def test_physics_fingerprint(process, settings, function_names, expected):
    assert resolve_config(read_card(process, settings)).compute_fingerprint(*function_names) == expected


def test_a_new_card_key_changes_the_fingerprint_only_away_from_its_default():
    class ExtendedModel(ModelSection):
        bottom_mass: float = 0.0

    class ExtendedCard(Card):
        model: ExtendedModel = ExtendedModel()

    config = resolve_config(read_card("p p > t t~"))

    def compute_fingerprint(**parameters):
        card = ExtendedCard(**dict(config.card) | {"model": ExtendedModel(**parameters)})
        return replace(config, card=card).compute_fingerprint()

    assert compute_fingerprint() == config.compute_fingerprint() != compute_fingerprint(bottom_mass=4.7)


def test_identifiers_of_a_format_1_generator():
    generator = jaxdip.prepare(references.DATA_DIRECTORY / "format_1" / "generator")
    assert (generator.physics_fingerprint, generator.identity) == ("e807b79a3d6488ed", "2ec0d39b3a3fbe3f")
    assert replace(generator, calibrations=2 * generator.calibrations).identity == "cd7b87fd67decc16"
