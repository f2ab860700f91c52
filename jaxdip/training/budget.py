"""Divide the training budget between subprocesses: each one trains while a round saves more time than it costs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jaxdip.progress import open_progress_bar
from jaxdip.training import costs
from jaxdip.training.final_choices import finish_training
from jaxdip.training.trainer import Job, SubprocessTrainer
from jaxdip.workers import map_ordered

_MIN_REUSED_EVENTS = 500_000  # a generator for this many events is assumed to serve many runs
_MAX_CALIBRATION_EVENTS = 40_000


def get_calibration_fraction(fraction: float) -> float:
    """Return the fraction of a whole calibration that a subprocess with this fraction of σ gets."""
    return min(1.0, 2 * fraction)


def get_calibration_event_count(fraction: float) -> float:
    """Return the number of events on which to measure the maxima of a subprocess with this fraction of σ."""
    return _MAX_CALIBRATION_EVENTS * get_calibration_fraction(fraction)


def train_subprocesses(
    trainers: Sequence[SubprocessTrainer],
    event_count: float,
    worker_count: int,
    show_progress: bool,
    save_checkpoint: Callable[[], None],
) -> None:
    """Run the remaining training steps of new or resumed trainers, and call `save_checkpoint` after each step."""

    def run_jobs(description: str, jobs: list[Job]) -> None:
        total_cost = sum(job.cost for job in jobs)
        with open_progress_bar(description, total_cost, show_progress and bool(jobs)) as advance:

            def run_job(job: Job) -> None:
                job.run()
                advance(job.cost)

            list(map_ordered(run_job, sorted(jobs, key=lambda job: -job.cost), worker_count))
        if jobs:
            save_checkpoint()

    def iter_workloads() -> Iterator[tuple[SubprocessTrainer, float]]:
        """Yield each unfinished trainer with the number of events that it will produce, calibration included."""
        total = sum(trainer.abs_integral for trainer in trainers) or 1.0
        for trainer in trainers:
            if not trainer.finished:
                fraction = trainer.abs_integral / total
                yield trainer, fraction * event_count + get_calibration_event_count(fraction)

    new_trainers = [trainer for trainer in trainers if not trainer.key_count]
    run_jobs(
        "Warming up",
        [
            Job(trainer.run_warmup, costs.estimate_trial_seconds(trainer.evaluator))
            for trainer in new_trainers
        ],
    )
    for round_number in itertools.count(1):
        if not (jobs := [job for trainer, events in iter_workloads() if (job := trainer.plan_round(events))]):
            break
        run_jobs(f"Training, round {round_number}", jobs)
    finish = partial(finish_training, is_reused=event_count >= _MIN_REUSED_EVENTS)
    run_jobs(
        "Choosing samplers",
        [Job(partial(finish, trainer, events), events) for trainer, events in iter_workloads()],
    )
