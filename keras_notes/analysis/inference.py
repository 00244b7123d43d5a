"""Inference with the notation model on any number of notes, in overlapping windows (passages)."""

from functools import cache

import numpy as np

from keras_notes.analysis import features
from keras_notes.analysis.features import BEAT_PERIODS, estimate_tonal_centre
from keras_notes.analysis.periodicity import PERIODICITY_SHAPE, measure_periodicity
from keras_notes.core import checksums, registry
from keras_notes.core.metre import METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray
from keras_notes.runtime.graph import Session

PASSAGE_NOTES, MARGIN_NOTES = 400, 32  # outputs within a margin are taken from the adjacent passage
BATCH_SIZE = 4

type Predictions = dict[str, np.ndarray]  # log probabilities, with a row for each note


@cache
def _load_session() -> Session:
    checksums.verify_checksum(path := registry.ZOO_DIRECTORY / registry.NOTATION_MODEL / registry.GRAPH_FILE)
    return Session(path)


class PassagePredictor:
    def __init__(self, notes: NoteArray) -> None:
        note_count = len(notes.onset)
        passage_count = max(-(-(note_count - 2 * MARGIN_NOTES) // (PASSAGE_NOTES - 2 * MARGIN_NOTES)), 1)
        passage_length = -(-(note_count + 2 * MARGIN_NOTES * (passage_count - 1)) // passage_count)
        self._starts = np.linspace(0, note_count - passage_length, passage_count).round().astype(int)
        self._boundaries = np.r_[0, (self._starts[1:] + self._starts[:-1] + passage_length) // 2, note_count]
        self._passages = [features.infer_releases(notes[start : start + passage_length]) for start in self._starts]
        self.passage_indices = np.repeat(np.arange(passage_count), np.diff(self._boundaries))  # per note
        self.tonal_centres = np.array([estimate_tonal_centre(passage) for passage in self._passages])

    def predict_metre_and_key(self) -> tuple[np.ndarray, np.ndarray]:
        """Return log probabilities of shapes (passage, metre, period) and (note, sharp count modulo 12)."""
        predictions = self._run_model(("reading", "key"))
        relative_keys = (np.arange(12) - self.tonal_centres[self.passage_indices, None]) % 12
        key_log_probs = np.take_along_axis(predictions["key"], relative_keys, axis=1)
        return predictions["reading"].reshape(-1, len(METRE_CLASSES), len(BEAT_PERIODS)), key_log_probs

    def predict_notes(self, metre: Metre, periods: np.ndarray) -> Predictions:
        """Predict the per-note outputs, given `metre` and each passage's beat period in seconds."""
        output_names = "step", "position", "value", "staff", "voice", "spelling"
        return self._run_model(output_names, metre.find_nearest_class(), periods)

    def _run_model(
        self, output_names: tuple[str, ...], metre: Metre | None = None, periods: np.ndarray | None = None
    ) -> Predictions:
        chunks_by_name: dict[str, list[np.ndarray]] = {name: [] for name in output_names}
        for batch_start in range(0, len(self._passages), BATCH_SIZE):
            batch_indices = range(batch_start, min(batch_start + BATCH_SIZE, len(self._passages)))
            inputs = [self._build_inputs(index, metre, periods) for index in batch_indices]
            outputs, _ = _load_session().run({name: np.stack([row[name] for row in inputs]) for name in inputs[0]})
            for name in output_names:
                for passage_index, rows in zip(batch_indices, outputs[name], strict=True):
                    trimmed_rows = rows[
                        slice(*self._boundaries[passage_index : passage_index + 2] - self._starts[passage_index])
                    ]
                    chunks_by_name[name].append(
                        trimmed_rows.mean(axis=0, keepdims=True) if name == "reading" else trimmed_rows.copy()
                    )
        return {name: np.concatenate(chunks) for name, chunks in chunks_by_name.items()}

    def _build_inputs(self, index: int, metre: Metre | None, periods: np.ndarray | None) -> dict[str, np.ndarray]:
        passage = self._passages[index]
        rows, log_seconds = features.extract_features(passage, self.tonal_centres[index], not index)
        if metre and periods is not None:
            features.add_metre_features(rows, log_seconds, metre, periods[index])
        periodicity = np.zeros(PERIODICITY_SHAPE, np.float32) if metre else measure_periodicity(passage)
        return {"features": rows, "context": features.extract_context_features(passage), "periodicity": periodicity}
