// Estimates a piano's key releases and pedal from its notes. A port of keras_notes/analysis/releases.py.

import { computeProbabilities } from "./mlp.js";
import { computeMean, computeWeightedMean, createRange, roundTime } from "./numeric.js";
import { estimatePedals, limitRelease, TOLERANCE_RATIO } from "./pedals.js";

const CHORD_SECONDS = 0.035; // a note joins the chord of the previous note if it starts within this time
const [PREVIOUS_CHORD_COUNT, NEXT_CHORD_COUNT] = [3, 8];
const MISSING_INTERVAL_SECONDS = 10; // to a chord beyond either end of the recording
const NEIGHBOUR_COUNT = 24; // on each side; the notes whose offsets are compared with a note's
const OFFSET_FEATURE_COUNT = 12;
const CONTEXT_RADII = [6, 48]; // in notes
const FIXED_DURATIONS = [0.07, 0.11, 0.16, 0.23, 0.33, 0.47, 0.67, 0.95, 1.35];
const FIRST_INTERVAL_RATIOS = [0.5, 0.75, 1.25];
const TEMPERATURE = 0.2; // of the softmax over the probabilities that weights the candidates
const MIN_RADIUS_SECONDS = 0.08; // around the most probable candidate
const DELAY_SECONDS = 0.01; // added to each estimate, so that a release just before the offset becomes the offset

/** Return copies of `notes`, which are sorted by onset, with a `release`, and the `pedals` that sustain them. */
export function estimateReleases(notes) {
  const [chords, chordIndices] = groupChords(notes);
  const noteFeatures = notes.map((note, index) => [
    (note.pitch - 64) / 16,
    Math.log((note.offset - note.onset) / 0.4 + 0.05),
    Math.log(computeInterval(note, chords[chordIndices[index] + 1]) / 0.2 + 0.05),
    Math.log(chords[chordIndices[index]].pitches.length),
    ...compareOffsets(note, sliceAround(notes, index, NEIGHBOUR_COUNT)),
  ]);
  const releasedNotes = notes.map((note, index) => {
    const nearChords = createRange(-PREVIOUS_CHORD_COUNT, NEXT_CHORD_COUNT + 1).map(
      (step) => chords[chordIndices[index] + step],
    );
    const context = CONTEXT_RADII.flatMap((radius) => averageRows(sliceAround(noteFeatures, index, radius)));
    const features = [...extractChordFeatures(note, nearChords), ...noteFeatures[index], ...context];
    const candidates = listCandidates(note, nearChords.slice(-NEXT_CHORD_COUNT));
    const duration = selectDuration(candidates, computeProbabilities("releases", features));
    return { ...note, release: Math.min(roundTime(note.onset + duration + DELAY_SECONDS), note.offset) };
  });
  const pedals = estimatePedals(releasedNotes);
  for (const note of releasedNotes) note.release = limitRelease(note, pedals);
  return { notes: releasedNotes, pedals };
}

const sliceAround = (items, index, radius) => items.slice(Math.max(index - radius, 0), index + radius + 1);
const averageRows = (rows) => rows[0].map((_, i) => rows.reduce((sum, row) => sum + row[i], 0) / rows.length);
const computeInterval = (note, chord) => (chord ? Math.abs(chord.onset - note.onset) : MISSING_INTERVAL_SECONDS);

/** Return the chords of `notes`, and the index of each note's chord. */
function groupChords(notes) {
  const groups = [];
  const chordIndices = notes.map((note, index) => {
    if (!index || note.onset - notes[index - 1].onset > CHORD_SECONDS) groups.push([]);
    groups.at(-1).push(note);
    return groups.length - 1;
  });
  const chords = groups.map((group) => ({
    onset: computeMean(group.map((note) => note.onset)),
    velocity: computeMean(group.map((note) => note.velocity)),
    pitches: group.map((note) => note.pitch),
  }));
  return [chords, chordIndices];
}

/** Return the features that relate `note` to `chords`, in feature-major order. They are 0 for an undefined chord. */
function extractChordFeatures(note, chords) {
  const computeProximity = ({ pitches }, direction, span) => {
    const distances = pitches.map((pitch) => direction * (pitch - note.pitch)).filter((distance) => distance > 0);
    return Math.max(1 - Math.min(...distances) / span, 0);
  };
  return [
    ...[1, -1].flatMap((direction) => [6, 20].map((span) => (chord) => computeProximity(chord, direction, span))),
    (chord) => Number(chord.pitches.includes(note.pitch)),
    (chord) => Math.log(chord.pitches.length),
    (chord) => Math.log(computeInterval(note, chord) / 0.4 + 0.05) / 2,
    (chord) => Math.tanh(2 * Math.log((computeInterval(note, chord) + 0.02) / (note.offset - note.onset + 0.02))),
    (chord) => (chord.velocity - note.velocity) / 20,
  ].flatMap((computeFeature) => chords.map((chord) => (chord ? computeFeature(chord) : 0)));
}

/** Return the evidence of a pedal for `note`: log counts of the other `neighbours` that overlap it or end with it. */
function compareOffsets(note, neighbours) {
  const { onset, offset, pitch } = note;
  const masks = neighbours
    .filter((other) => other !== note)
    .map((other) => {
      const isEarlier = other.onset < onset - CHORD_SECONDS;
      const isLater = other.onset > onset + CHORD_SECONDS;
      const isNear = Math.abs(other.pitch - pitch) < 10;
      const endsTogether = Math.abs(other.offset - offset) < 0.07;
      const startsWithin = isLater && other.onset < offset - 0.07;
      const isContained = startsWithin && other.offset < offset - 0.07;
      const startsAtOffset = Math.abs(other.onset - offset) < 0.06;
      return [
        endsTogether && isEarlier,
        endsTogether && isLater,
        endsTogether && isLater && isNear,
        endsTogether && !isEarlier && !isLater,
        isEarlier && other.offset > onset + 0.07,
        isEarlier && other.offset > offset + 0.07,
        startsWithin,
        startsWithin && isNear,
        isContained,
        isContained && isNear,
        startsAtOffset,
        startsAtOffset && other.pitch === pitch,
      ];
    });
  return createRange(0, OFFSET_FEATURE_COUNT).map((i) => Math.log1p(masks.reduce((sum, row) => sum + row[i], 0)));
}

/** Return the key durations that the MLP scores. The first ends at the offset of `note`, and none is longer. */
function listCandidates(note, nextChords) {
  const duration = note.offset - note.onset;
  const intervals = nextChords.map((chord) => computeInterval(note, chord));
  const scaledIntervals = FIRST_INTERVAL_RATIOS.map((ratio) => intervals[0] * ratio);
  return [duration, ...intervals, ...scaledIntervals, ...FIXED_DURATIONS].map((value) => Math.min(value, duration));
}

/** Return the weighted mean of the `candidates` near the most probable one. Duplicates of the first are ignored. */
function selectDuration(candidates, probabilities) {
  const scores = probabilities.map((probability, i) => (!i || candidates[i] < candidates[0] ? probability : -Infinity));
  const best = candidates[scores.indexOf(Math.max(...scores))];
  const radius = Math.max(TOLERANCE_RATIO * best, MIN_RADIUS_SECONDS);
  const weights = scores.map((score, i) => Math.exp(score / TEMPERATURE) * (Math.abs(candidates[i] - best) <= radius));
  return computeWeightedMean(candidates, weights);
}
