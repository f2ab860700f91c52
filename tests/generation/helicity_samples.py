"""Generators with sampled helicities, and their comparison with summed ones."""

from dataclasses import replace

import jax
import numpy as np

from jaxdip.training import helicities
from jaxdip.training.calibration import calibrate_subprocesses
from jaxdip.training.helicity_choice import start_helicity_sampling
from jaxdip.training.trainer import SubprocessTrainer
from tests.comparisons import compute_chi2_p_value, compute_shape_p_value


def with_random_helicity_network(generator, draw_count, is_parity_symmetric):
    """Return the one-subprocess `generator` with a network whose shares are wrong by factors of about 3."""
    evaluator = start_helicity_sampling(generator.evaluators[0])
    legs = evaluator.tape_amplitude.sampled_legs
    sampler = evaluator.helicity_sampler.create_uniform(legs, is_parity_symmetric).replace_draw_count(
        draw_count, 0.2
    )
    evaluator, key = replace(evaluator, helicity_sampler=sampler), jax.random.key(0)
    momenta = evaluator.build_trial(evaluator.draw_points(key, 0), key, 0).momenta[..., :1024]
    features, rng = (
        helicities.compute_features(evaluator.surrogate.layout, momenta).values,
        np.random.default_rng(0),
    )
    network = helicities.create_network(evaluator, np.asarray(features), rng)
    skip = network.parameters["skip"]
    skip += rng.normal(0, skip.shape[1] ** -0.5, skip.shape)
    evaluator = replace(evaluator, helicity_sampler=replace(sampler, network=network))
    trainer = SubprocessTrainer(evaluator, generator.config, seed=5, subprocess_index=0)
    trainer.measure_weights(20_000)
    return replace(
        generator,
        evaluators=(evaluator,),
        calibrations=tuple(calibrate_subprocesses([trainer], 1, 0.01, 5, 1, False)),
    )


def compute_category_p_value(first_rows, first_weights, second_rows, second_weights):
    """Compare the fractions of two samples' distinct rows."""
    _, indices = np.unique(np.concatenate([first_rows, second_rows]), axis=0, return_inverse=True)
    moments = []
    for own, weights in zip(
        np.split(indices, [len(first_rows)]), (first_weights, second_weights), strict=True
    ):
        moments += [
            np.bincount(own, (weights / weights.sum()) ** power, indices.max() + 1) for power in (1, 2)
        ]
    is_populated = np.minimum(moments[0] * len(first_rows), moments[2] * len(second_rows)) > 10
    return compute_chi2_p_value(
        *(np.append(each[is_populated], each[~is_populated].sum()) for each in moments)
    )


def find_disagreements(sampled, summed):
    """Return the names of the quantities in which two samples differ."""
    values, errors = (
        [each.summary[key] for each in (sampled, summed)] for key in ("run_cross_section_pb", "run_error_pb")
    )
    failed = {"σ"} if abs(values[0] - values[1]) > 4 * np.hypot(*errors) else set()
    for name, observable in {
        "pT": lambda p: np.hypot(p[:, -1, 1], p[:, -1, 2]),
        "E": lambda p: p[:, 2, 0],
    }.items():
        if (
            compute_shape_p_value(
                observable(sampled.momenta), sampled.weights, observable(summed.momenta), summed.weights
            )
            < 1e-4
        ):
            failed.add(name)
    for name in ("helicities", "colours"):
        first, second = (getattr(each, name).reshape(len(each), -1) for each in (sampled, summed))
        if compute_category_p_value(first, sampled.weights, second, summed.weights) < 1e-4:
            failed.add(name)
    return failed
