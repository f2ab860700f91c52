from examples import train_classifier


def test_classifier_learns_from_the_momenta(z_jet):
    loss, baseline = train_classifier.main(z_jet, 60)
    assert loss < baseline - 0.02
