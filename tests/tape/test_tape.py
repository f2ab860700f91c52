"""Recording, scheduling, execution and differentiation of tapes, against a direct evaluation in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdip.tape import executor
from jaxdip.tape.autodiff import PointwiseFunction
from jaxdip.tape.ir import ONE, ZERO, Recorder, Tape, Terms, transpose_tape
from jaxdip.tape.scheduler import Program, pad_programs, schedule_tape

INPUT_COUNT = 12
OUTPUT_COUNT = 5


@pytest.fixture(params=["cpu", "gpu"])
def backend(request, monkeypatch):
    """Select the program format of a back end. The small memory limit forces several blocks of points."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": 1 << 24})


def record_random_tape(*layers: tuple[int, int]) -> Tape:
    """Return a tape with one layer for each (row count, term count), followed by a layer of outputs."""
    rng, recorder, rows = np.random.default_rng(1), Recorder(INPUT_COUNT), np.arange(ONE, INPUT_COUNT)
    for row_count, term_count in (*layers, (OUTPUT_COUNT, 5 * len(layers) + 4)):
        target = np.repeat(np.arange(row_count), rng.integers(1, term_count + 1, row_count))
        left, right = rng.choice(rows, (2, target.size))
        sums = recorder.record_sums(row_count, Terms(target, left, right, rng.uniform(1, 2, target.size)))
        rows = np.concatenate([rows[:3], sums.row])
    return recorder.build_tape(sums)


def draw_inputs(point_count: int) -> np.ndarray:
    inputs = np.random.default_rng(2).uniform(0.1, 0.4, (INPUT_COUNT, point_count))
    inputs[ZERO], inputs[ONE] = 0, 1
    return inputs


def evaluate_directly(tape: Tape, inputs: np.ndarray) -> np.ndarray:
    values = np.zeros((tape.depth.size, inputs.shape[1]), inputs.dtype)
    values[: len(inputs)] = inputs
    for target, left, right, factor in zip(*tape.terms, strict=True):
        values[target] += factor * values[left] * values[right]
    return values[tape.outputs.row] * tape.outputs.scale[:, None]


def evaluate_program(program: Program, inputs: jax.Array) -> jax.Array:
    return executor.map_blocks(partial(executor.run_program, program), (program,), inputs)


def schedule_for_backend(tape: Tape) -> Program:
    return schedule_tape(tape, executor.get_layout().lane_count, np.float64)


def test_proportional_sums_share_a_row_and_cancelling_sums_vanish():
    # The sums are x2 x3 + 2 x3 x4, then -3 times that with its terms reordered, then x2 x3 - x3 x2, then 5 x4.
    terms = Terms(
        np.array([0, 0, 1, 1, 2, 2, 3]),
        np.array([2, 3, 4, 3, 2, 3, 4]),
        np.array([3, 4, 3, 2, 3, 2, ONE]),
        np.array([1.0, 2.0, -6.0, -3.0, 1.0, -1.0, 5.0]),
    )
    recorder = Recorder(5)
    sums = recorder.record_sums(4, terms)
    assert sums.row.tolist() == [5, 5, ZERO, 4]
    assert sums.scale[1:].tolist() == [-3 * sums.scale[0], 0, 5]
    assert recorder.build_tape(sums).terms.target.size == 2
    assert recorder.build_tape(sums.take([3])).terms.target.size == 0


def test_padded_programs_of_different_sizes_share_one_loop_and_match_direct_evaluation(backend):
    # Sums of several instructions in both phases, different lane counts, and a tape without the second phase.
    tapes = [
        record_random_tape((1500, 12), (150, 110)),
        record_random_tape((20, 3)),
        record_random_tape((9, 60)),
    ]
    programs, inputs = pad_programs([schedule_for_backend(tape) for tape in tapes]), draw_inputs(100)
    compiled = jax.jit(evaluate_program).lower(programs[0], inputs).compile()
    for tape, program in zip(tapes, programs, strict=True):
        np.testing.assert_allclose(compiled(program, inputs), evaluate_directly(tape, inputs), rtol=1e-12)


def test_transposed_tape_gives_the_gradient(backend):
    tape, inputs = record_random_tape((20, 4), (10, 4)), draw_inputs(3)
    cotangents = np.random.default_rng(3).uniform(1, 2, (OUTPUT_COUNT, 3))
    program = schedule_for_backend(transpose_tape(tape))
    gradient = jax.jit(evaluate_program)(program, np.concatenate([inputs, cotangents]))
    for row in range(ONE + 1, INPUT_COUNT):
        shifted = inputs + 1e-30j * (np.arange(INPUT_COUNT) == row)[:, None]  # the complex-step derivative
        expected = (cotangents * evaluate_directly(tape, shifted).imag).sum(0) / 1e-30
        np.testing.assert_allclose(gradient[row], expected, rtol=1e-12)


def test_pointwise_function_supports_vmap_and_two_derivatives_but_not_three():
    def compute_value(x):
        return (x[0] ** 2 * x[1])[None]

    function = PointwiseFunction(
        compute_value, lambda x: jnp.stack([x[0] ** 2 * x[1], 2 * x[0] * x[1], x[0] ** 2])
    )

    def evaluate_point(point):
        return function(point[:, None])[0]

    points = jnp.array([[1.0, 2.0], [3.0, 5.0]])
    assert jax.jit(jax.vmap(jax.grad(evaluate_point)))(points).tolist() == [[4, 1], [30, 9]]
    assert jax.jit(jax.jacrev(jax.grad(evaluate_point)))(points[1]).tolist() == [[10, 6], [6, 0]]
    with pytest.raises(NotImplementedError, match="no higher ones"):
        jax.eval_shape(jax.jacfwd(jax.hessian(evaluate_point)), points[0])
