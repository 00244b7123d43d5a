/** Accumulates events into notes. An active note has an `offset` of null. */
export class NoteAccumulator {
  notes = [];
  pedals = []; // of a piano, whose notes also get a `release`; set when the transcription ends
  contour = []; // the voiced frames of a melody model
  seconds = 0;
  #activeNotes = new Map(); // by pitch

  addEvents(events, seconds = 0) {
    this.seconds += seconds;
    for (const { kind, time, pitch, velocity, confidence, frequency } of events) {
      if (kind === "contour") {
        this.contour.push({ time, pitch });
      } else if (kind === "note_on") {
        const note = { onset: time, offset: null, pitch, velocity, confidence };
        this.notes.push(note);
        this.#activeNotes.set(pitch, note);
      } else {
        Object.assign(this.#activeNotes.get(pitch), { offset: time, frequency });
        this.#activeNotes.delete(pitch);
      }
    }
  }

  /** End all active notes at the current time, for use after the model fails. */
  endActiveNotes() {
    this.addEvents([...this.#activeNotes.keys()].map((pitch) => ({ kind: "note_off", time: this.seconds, pitch })));
  }
}
