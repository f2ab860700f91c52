"""Limits on the top quark's chromomagnetic coefficient from dileptonic t t~ events, with a learned score.

A network learns each event's parton-level score from what a detector sees: two leptons, two smeared b jets without
their charge, and the missing transverse momentum. Its output is the locally optimal observable. The expected limits
use the shapes of the distributions, not the total rate. The model SMEFTsim must be on JAXDIP_MODEL_PATH.
"""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import jaxdip

MODEL_NAME = "SMEFTsim_topU3l_MwScheme_UFO-massless"
PROCESS = "p p > t t~ NP<=1 SMHLOOP=0 / a z h w+, t > b e+ ve NP=0, t~ > b~ mu- vm~ NP=0"
OBSERVED_EVENT_COUNT = 10_000  # in the hypothetical measurement
JET_RESOLUTION, MISSING_PT_RESOLUTION = 0.1, 15.0  # relative, and in GeV
BIN_COUNT, BATCH_SIZE = 20, 256
CHI2_95 = 3.84


def generate_standard_model_events(event_count: int) -> jaxdip.Events:
    model = jaxdip.load_model(MODEL_NAME)
    coefficients = {name: 0 for name in model.parameters if model.externals[name].block == "SMEFT"}
    settings = {"model.name": MODEL_NAME, "model.parameters": coefficients}
    return jaxdip.generate(PROCESS, event_count, seed=1, settings=settings)


def compute_mass(momentum: np.ndarray) -> np.ndarray:
    return np.sqrt(momentum[..., 0] ** 2 - np.sum(momentum[..., 1:] ** 2, -1))


def simulate_detector(events: jaxdip.Events) -> np.ndarray:
    """Return observables [n, features]. The first is the cosine of the azimuthal angle between the leptons."""
    generator = np.random.default_rng(1)
    jets = events.momenta[:, [2, 5]] * generator.normal(1, JET_RESOLUTION, (len(events), 2, 1))
    jets = np.take_along_axis(jets, np.argsort(np.linalg.norm(jets[..., 1:3], axis=-1))[..., None], 1)
    visible = np.concatenate([events.momenta[:, [3, 6]], jets], 1)
    missing = events.momenta[:, [4, 7], 1:3].sum(1) + generator.normal(
        0, MISSING_PT_RESOLUTION, (len(events), 2)
    )
    transverse = np.concatenate([visible[..., 1:3], missing[:, None]], 1) @ [1, 1j]
    pseudorapidity = np.arcsinh(visible[..., 3] / np.abs(transverse[:, :4]))
    features = []
    for i, j in itertools.combinations(range(5), 2):
        features.append(np.cos(np.angle(transverse[:, i] / transverse[:, j])))
        if j < 4:
            features.append(np.log(compute_mass(visible[:, i] + visible[:, j])))
            features.append(np.abs(pseudorapidity[:, i] - pseudorapidity[:, j]))
    features += [
        np.log(compute_mass(visible.sum(1))),
        *np.log(np.abs(transverse)).T,
        np.abs(pseudorapidity.sum(1)),
    ]
    return np.column_stack(features)


def train_score_estimator(
    features: np.ndarray, scores: np.ndarray, weights: np.ndarray, step_count: int
) -> nnx.Module:
    """Regress on the parton-level score. The minimum of the squared error is the score of the observables."""
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(features.shape[1], 64, rngs=rngs),
        nnx.Linear(64, 32, rngs=rngs),
        nnx.Linear(32, 1, rngs=rngs),
    )
    graph, parameters = nnx.split(nnx.Sequential(layers[0], nnx.silu, layers[1], nnx.silu, layers[2]))
    optimiser = optax.adamw(optax.cosine_decay_schedule(5e-3, step_count), weight_decay=0.3)

    def compute_loss(
        parameters: nnx.State, inputs: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> jax.Array:
        return weights @ optax.squared_error(nnx.merge(graph, parameters)(inputs)[:, 0], targets)

    @jax.jit
    def update_parameters(parameters: nnx.State, state: optax.OptState, *batch: np.ndarray) -> tuple:
        updates, state = optimiser.update(jax.grad(compute_loss)(parameters, *batch), state, parameters)
        return optax.apply_updates(parameters, updates), state

    state, targets = optimiser.init(parameters), (scores - scores.mean()) / scores.std()
    for batch in np.random.default_rng(2).integers(len(scores), size=(step_count, BATCH_SIZE)):
        parameters, state = update_parameters(
            parameters, state, features[batch], targets[batch], weights[batch]
        )
    return nnx.merge(graph, parameters)


def compute_histogram_chi2(observable: np.ndarray, weights: np.ndarray, nominal: np.ndarray) -> np.ndarray:
    """Return the expected -2 ln(likelihood ratio) of a histogram's shape, for each row of `weights` [points, n]."""
    bins = np.searchsorted(np.quantile(observable, np.arange(1, BIN_COUNT) / BIN_COUNT), observable)
    observed, *expected = (np.bincount(bins, row) / row.sum() for row in (nominal, *weights))
    return 2 * OBSERVED_EVENT_COUNT * np.array([observed @ np.log(observed / each) for each in expected])


def main(event_count: int = 30_000, step_count: int = 3000) -> dict[str, float]:
    """Return half the length of each method's expected 95% interval."""
    events = generate_standard_model_events(event_count)
    polynomial = jaxdip.compute_weight_polynomial(events, ["ctGRe"])
    scores, features = polynomial.linear[:, 0] / polynomial.constant, simulate_detector(events)
    features = (features - features.mean(0, keepdims=True)) / features.std(0, keepdims=True)
    train, test = slice(event_count // 3, None), slice(event_count // 3)
    network = train_score_estimator(features[train], scores[train], events.weights[train], step_count)

    values = np.linspace(-3, 3, 1201)
    weights, nominal = polynomial(values[:, None])[:, test], polynomial.constant[test]
    information = np.average((scores[test] - np.average(scores[test], weights=nominal)) ** 2, weights=nominal)
    curves = {
        "histogram of Δφ(l, l)": compute_histogram_chi2(features[test, 0], weights, nominal),
        "score estimator": compute_histogram_chi2(
            np.asarray(network(features[test]))[:, 0], weights, nominal
        ),
        "parton-level Fisher bound": OBSERVED_EVENT_COUNT * information * values**2,
    }
    figure, axes = plt.subplots(layout="constrained")
    limits = {}
    for name, chi2 in curves.items():
        excluded = values[chi2 > CHI2_95]
        low, high = (
            excluded[excluded < 0].max(initial=values[0]),
            excluded[excluded > 0].min(initial=values[-1]),
        )
        limits[name] = float(high - low) / 2
        print(f"{name}: {low:.3f} < ctGRe < {high:.3f}")
        axes.plot(values, chi2, label=name)
    axes.axhline(CHI2_95, color="grey", linestyle=":", label="95% confidence level")
    axes.set(
        xlabel="ctGRe, for Λ = 1 TeV",
        ylabel="expected Δχ²",
        xlim=1.6 * max(limits.values()) * np.array([-1, 1]),
    )
    axes.set(ylim=(0, 10), title=f"Shapes of {OBSERVED_EVENT_COUNT:,} dileptonic top-pair events")
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig("score_estimator.png")
    return limits


if __name__ == "__main__":
    main()
