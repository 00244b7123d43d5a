"""Per-epoch checkpoints and resumption for `train` and `finetune`."""

import json
from pathlib import Path
from typing import Any

import keras

from keras_notes.core.errors import OutputError
from keras_notes.core.files import check_path_unused, write_atomically

RUN_DIRECTORY = "training"  # within the output directory; it holds the settings, the checkpoints and the logs
CHECKPOINT_DIRECTORY = "checkpoint"


class Checkpoint(keras.callbacks.BackupAndRestore):
    """`BackupAndRestore` with atomic writes, so that killing the process leaves the previous checkpoint intact."""

    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory), delete_checkpoint=False)
        self.directory = directory

    def restore(self, model: keras.Model) -> None:
        """Restore `model` from the checkpoint. The data for `fit` must then start at `model.optimizer.iterations`."""
        self.set_model(model)
        self.on_train_begin()

    def save_extra_files(self, directory: Path) -> None:
        """Override this to write further files to `directory`, atomically with the checkpoint."""

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.model._initial_epoch = None  # Keras would let it override `initial_epoch` in every later `fit` too

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with write_atomically(self.directory) as temporary_directory:
            backup = keras.callbacks.BackupAndRestore(str(temporary_directory))
            backup.set_model(self.model)
            backup.on_epoch_end(epoch, logs)
            self.save_extra_files(temporary_directory)


def is_resumed_run(output_directory: Path, settings_filename: str, settings: Any, hint: str) -> bool:
    """Return whether `output_directory` holds a run with these JSON `settings`. Raise if it holds anything else."""
    settings_path = output_directory / RUN_DIRECTORY / settings_filename
    if not settings_path.is_file():
        check_path_unused(output_directory, hint)
    elif json.loads(settings_path.read_bytes()) != json.loads(json.dumps(settings)):
        raise OutputError(
            f"{output_directory} holds a run with other settings; use those in {settings_path}, or {hint}"
        )
    return settings_path.is_file()


def create_common_callbacks(run_directory: Path) -> list[keras.callbacks.Callback]:
    """Return callbacks that stop at a non-finite loss and, on TensorFlow, write TensorBoard logs to `run_directory`."""
    callbacks = [keras.callbacks.TerminateOnNaN()]
    callbacks[0].async_safe = True  # or each step would wait for the device to return its loss
    if keras.backend.backend() == "tensorflow":
        callbacks.append(keras.callbacks.TensorBoard(run_directory, write_graph=False))
    return callbacks
