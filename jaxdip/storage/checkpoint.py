"""The state of an unfinished set-up, from which an interrupted `prepare` resumes.

Only the release that wrote a checkpoint reads it, so its keys are not part of the stored format.
"""

import shutil
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from jaxdip.storage import archive
from jaxdip.storage.trained_state import collect_trained_state, restore_trained_state
from jaxdip.training.trainer import SubprocessTrainer
from jaxdip.version import __version__

_KIND = "set-up in progress"
_TRAINER_FIELDS = [
    field.name for field in fields(SubprocessTrainer) if field.name not in ("evaluator", "config")
]


class Checkpoints:
    """The checkpoint of `output_directory`, in a directory beside it whose name ends in ".unfinished"."""

    def __init__(self, output_directory: Path, seed_was_given: bool) -> None:
        final_path = output_directory.resolve()
        self._directory = final_path.with_name(final_path.name + ".unfinished")
        self._seed_was_given = seed_was_given
        archive.check_target(self._directory, force=True)

    def resume_trainers(
        self, trainers: Sequence[SubprocessTrainer], request: str
    ) -> Sequence[SubprocessTrainer]:
        """Return the stored trainers if they have this release, `request` and seed, and otherwise `trainers`."""
        if (
            not (self._directory / archive.INDEX_FILE).exists()
            or archive.read_index(self._directory).release != __version__
        ):
            return trainers
        stored = archive.read_archive(self._directory, _KIND)
        seed_differs = self._seed_was_given and stored["trainers"][0]["seed"] != trainers[0].seed
        if stored["request"] != request or seed_differs:
            return trainers
        return [
            replace(
                trainer,
                evaluator=replace(
                    trainer.evaluator,
                    **restore_trained_state(trained, trainer.evaluator.amplitude.subprocess),
                ),
                **state,
            )
            for trainer, trained, state in zip(
                trainers, stored["evaluators"], stored["trainers"], strict=True
            )
        ]

    def save_trainers(self, trainers: Sequence[SubprocessTrainer], request: str) -> None:
        """Replace the checkpoint. `request` is a hash of everything that the set-up depends on."""
        contents = {
            "request": request,
            "evaluators": [collect_trained_state(trainer.evaluator) for trainer in trainers],
            "trainers": [{name: getattr(trainer, name) for name in _TRAINER_FIELDS} for trainer in trainers],
        }
        archive.write_archive(self._directory, _KIND, contents, force=True)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
