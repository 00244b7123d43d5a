// Decides which transcriptions get key releases and a pedal, as keras_notes/inference/piano.py does.

import { roundTime } from "./numeric.js";
import { PianoDetector, SAMPLE_RATE } from "./piano_detection.js";
import { estimateReleases } from "./releases.js";

const MIN_OVERLAP_SECONDS = 0.06; // more than between the notes of a line model
const MIN_PIANO_PROBABILITY = 0.6;

/** Receives the samples of one stream of `graph`, and then adds releases to its notes if they are a piano's. */
export class PianoAnalyzer {
  #isPianoModel;
  #detector;

  constructor(graph, isPianoModel) {
    this.#isPianoModel = isPianoModel;
    const needsDetector = !isPianoModel && !graph.hasContour && graph.timing.sampleRate === SAMPLE_RATE;
    this.#detector = needsDetector ? new PianoDetector() : null;
  }

  push(samples) {
    this.#detector?.push(samples);
  }

  /** Return the result of estimateReleases for `notes`, or null if the recording is not of a piano. */
  addReleases(notes) {
    const sortedNotes = notes
      .map((note) => ({ ...note, onset: roundTime(note.onset), offset: roundTime(note.offset) }))
      .sort((a, b) => a.onset - b.onset || a.pitch - b.pitch);
    return this.#isPianoModel || this.#detectPiano(sortedNotes) ? estimateReleases(sortedNotes) : null;
  }

  #detectPiano(notes) {
    const hasOverlap = notes.some((note, i) => i > 0 && notes[i - 1].offset > note.onset + MIN_OVERLAP_SECONDS);
    return hasOverlap && this.#detector?.computeProbability(notes) > MIN_PIANO_PROBABILITY;
  }
}
