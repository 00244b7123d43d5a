// Classifies a recording as solo piano or not. A port of keras_notes/analysis/piano_detection.py.

import { computeProbabilities } from "./mlp.js";
import { computeMean, computeSpectrum, computeWeightedMean, createRange } from "./numeric.js";

export const SAMPLE_RATE = 16000;
const EXCERPT_SAMPLES = 4 * SAMPLE_RATE;
const MAX_EXCERPT_COUNT = 16;
const MAX_NOTE_COUNT = 64;
const [PRE_SAMPLES, POST_SAMPLES] = [2176, 6400]; // around an onset; they contain all the frames below
const [FRAME_SAMPLES, FRAME_STARTS] = [2048, [-2176, 0, 1920, 4352]]; // relative to the onset
const [ATTACK_FRAME_SAMPLES, ATTACK_FRAME_STARTS] = [256, [-640, -256, 0, 256, 640]];
const HARMONICS = createRange(1, 11);
const TUNINGS = createRange(-4, 5).map((step) => step / 2); // at which a partial's peak is searched, in 0.3 semitones
const BAND_EDGES = createRange(0, 16).map((band) => Math.round(4 * 2 ** (band / 2))); // in bins
const ATTACK_BAND_EDGES = [1, 3, 6, 12, 24, 48, 80];
const FLOOR_RATIO = 1e-3; // relative to a note's largest magnitude

/** Stores up to MAX_EXCERPT_COUNT evenly spaced excerpts of the blocks that it is given, at SAMPLE_RATE. */
export class PianoDetector {
  #excerpts = new Map(); // by their start, in multiples of EXCERPT_SAMPLES
  #stride = 1;
  #sampleCount = 0;

  push(block) {
    while (block.length) {
      const [index, position] = locateSample(this.#sampleCount);
      if (index === MAX_EXCERPT_COUNT * this.#stride) {
        this.#stride *= 2;
        for (const key of this.#excerpts.keys()) if (key % this.#stride) this.#excerpts.delete(key);
      }
      if (!position && index % this.#stride === 0) this.#excerpts.set(index, new Float32Array(EXCERPT_SAMPLES));
      const samples = block.subarray(0, EXCERPT_SAMPLES - position);
      this.#excerpts.get(index)?.set(samples, position);
      this.#sampleCount += samples.length;
      block = block.subarray(samples.length);
    }
  }

  /** Return the mean probability that one of `notes` is from a solo piano; 0 if none lies in an excerpt. */
  computeProbability(notes) {
    const storedNotes = notes.flatMap(({ onset, pitch }) => {
      const [index, position] = locateSample(Math.floor(onset * SAMPLE_RATE));
      const hasContext = (position >= PRE_SAMPLES || index === 0) && position <= EXCERPT_SAMPLES - POST_SAMPLES;
      return hasContext && this.#excerpts.has(index) ? [{ index, position, pitch }] : [];
    });
    const count = Math.min(storedNotes.length, MAX_NOTE_COUNT);
    const step = (storedNotes.length - 1) / (count - 1);
    const probabilities = createRange(0, count).flatMap((i) => {
      const { index, position, pitch } = storedNotes.at(i === count - 1 ? -1 : Math.floor(i * step));
      const samples = this.#excerpts.get(index).subarray(Math.max(position - PRE_SAMPLES, 0), position + POST_SAMPLES);
      const segment = new Float32Array(PRE_SAMPLES + POST_SAMPLES);
      segment.set(samples, segment.length - samples.length);
      return computeProbabilities("piano", extractFeatures(segment, pitch));
    });
    return count ? computeMean(probabilities) : 0;
  }
}

const locateSample = (sampleIndex) => [Math.floor(sampleIndex / EXCERPT_SAMPLES), sampleIndex % EXCERPT_SAMPLES];
const subtractRows = (rows, otherRows) => rows.flatMap((row, i) => row.map((value, j) => value - otherRows[i][j]));
const computeDeltas = (rows) => subtractRows(rows.slice(1), rows);

const computeBandLevels = (spectra, edges) =>
  spectra.map((spectrum) => edges.map((edge, band) => Math.max(...spectrum.slice(edge, edges[band + 1]))));

/** Return the log spectra of the frames of `segment` at `starts`, relative to their largest magnitude. */
function computeLogSpectra(segment, starts, size) {
  const spectra = starts.map((start) => computeSpectrum(segment.subarray(PRE_SAMPLES + start).subarray(0, size)));
  const peak = Math.max(...spectra.map((spectrum) => Math.max(...spectrum))) + 1e-9;
  return spectra.map((spectrum) => spectrum.map((magnitude) => Math.log(magnitude / peak + FLOOR_RATIO)));
}

/** Return the MLP's input: the levels and tuning of the partials of `pitch` over time, and band levels. */
function extractFeatures(segment, pitch) {
  const spectra = computeLogSpectra(segment, FRAME_STARTS, FRAME_SAMPLES);
  const f0Bin = (440 * 2 ** ((pitch - 69) / 12) * FRAME_SAMPLES) / SAMPLE_RATE;
  const interpolateSpectrum = (spectrum, ratio) => {
    const bin = Math.min(f0Bin * ratio, FRAME_SAMPLES / 2 - 1);
    const lowerBin = Math.floor(bin);
    return spectrum[lowerBin] + (spectrum[lowerBin + 1] - spectrum[lowerBin]) * (bin % 1);
  };
  const mapHarmonics = (callback) => spectra.map((spectrum) => HARMONICS.map((ratio) => callback(spectrum, ratio)));
  const samplePartial = (spectrum, ratio) =>
    TUNINGS.map((tuning) => interpolateSpectrum(spectrum, ratio * 2 ** ((0.3 * tuning) / 12)));
  const levels = mapHarmonics((spectrum, ratio) => Math.max(...samplePartial(spectrum, ratio)));
  const valleyLevels = mapHarmonics((spectrum, ratio) => interpolateSpectrum(spectrum, ratio - 0.5));
  const tunings = mapHarmonics((spectrum, ratio) => {
    const weights = samplePartial(spectrum, ratio).map((level) => Math.exp(4 * level));
    return computeWeightedMean(TUNINGS, weights);
  }).slice(1);
  const bandLevels = computeBandLevels(spectra, BAND_EDGES);
  const attackSpectra = computeLogSpectra(segment, ATTACK_FRAME_STARTS, ATTACK_FRAME_SAMPLES);
  return [
    (pitch - 60) / 12,
    levels[1].map((level) => level / 2 + 2),
    computeDeltas(levels),
    subtractRows(levels.slice(1), valleyLevels.slice(1)).map((difference) => difference / 2),
    tunings[1].map((tuning) => tuning - computeMean(tunings[1].slice(1, 3))),
    computeDeltas(tunings).map((delta) => 2 * Math.abs(delta)),
    bandLevels[1].map((level) => level / 2 + 2),
    computeDeltas(bandLevels),
    computeDeltas(computeBandLevels(attackSpectra, ATTACK_BAND_EDGES)),
  ].flat();
}
