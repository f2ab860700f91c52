"""Statistical checks of generation that need many runs."""

import numpy as np

import jaxdip
from tests import references
from tests.comparisons import compute_mean_and_error


def test_first_event_has_the_flavour_distribution_of_a_long_run(z_jet):
    first_has_gluon = np.array([21 in jaxdip.generate(z_jet, 1, seed=seed).pdg[0, :2] for seed in range(60)])
    expected = np.mean(np.any(jaxdip.generate(z_jet, 10_000, seed=100).pdg[:, :2] == 21, 1))
    assert abs(first_has_gluon.mean() - expected) < 4 * np.sqrt(
        expected * (1 - expected) / first_has_gluon.size
    )


def test_pdf_variation_agrees_with_a_direct_run():
    """The members of the toy set differ widely, have grids that end below x = 1, and each have their own alpha_s."""
    card, toy_pdf = references.get_card_path("uux_ttx"), str(references.DATA_DIRECTORY / "pdf" / "Toy")
    settings = {"process": "g g > t t~", "beams.pdf": toy_pdf}
    events = jaxdip.generate(card, 40_000, seed=1, settings=settings | {"variations.pdf": True})
    assert [variation.pdf_id for variation in events.info.variations] == [
        990_000 + member for member in range(4)
    ]
    np.testing.assert_allclose(events.variations[:, 0], events.weights, rtol=1e-12)
    direct = jaxdip.cross_section(card, 0.001, seed=2, settings=settings | {"beams.pdf_member": 1})
    for member, should_agree in ((1, True), (0, False)):
        mean, error = compute_mean_and_error(events.variations[:, member])
        assert (
            abs(mean - direct.value) < 4 * np.linalg.norm([error, events.error, direct.error])
        ) == should_agree
