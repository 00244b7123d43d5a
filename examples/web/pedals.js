// Estimates the sustain pedal from key releases and offsets. A port of keras_notes/core/pedals.py.

import { findPartitionPoint, roundTime } from "./numeric.js";

export const TOLERANCE_RATIO = 0.2; // of a note's duration, between its offset and its end under the pedal
const TOLERANCE_SECONDS = 0.05;
const MAX_DAMPING_SECONDS = 0.08; // how long a sound may outlast the release without a pedal
const SPAN_COST = 0.9; // relative to a gain of 1 for each note that a span sustains until its offset
const DECAY_SECONDS = 3; // extending a note costs exp(-duration / DECAY_SECONDS), as a long note may have decayed
const [MIN_GAP_SECONDS, MIN_SPAN_SECONDS] = [0.05, 0.15];
const PRESS_DELAY_SECONDS = 0.1; // after the first onset that a span sustains
const MAX_SPAN_EVENTS = 256; // releases and offsets

const computeTolerance = ({ onset, offset }) => Math.max(TOLERANCE_RATIO * (offset - onset), TOLERANCE_SECONDS);
const computeEarliestEnd = ({ onset, offset }) =>
  roundTime(offset - Math.min(MAX_DAMPING_SECONDS, (offset - onset) / 2));

/** Return the release of `note`, delayed if necessary so that under `pedals` it ends near its offset. */
export function limitRelease(note, pedals) {
  const liftTime = pedals[findPartitionPoint(pedals, ({ onset }) => onset <= note.release) - 1]?.offset ?? -1;
  const isSustained = note.release < liftTime && note.offset <= liftTime + computeTolerance(note);
  return isSustained ? note.release : Math.max(note.release, computeEarliestEnd(note));
}

/** Return the { onset, offset } spans that best sustain `notes`, which are sorted by onset, until their offsets. */
export function estimatePedals(notes) {
  const earlyNotes = notes.filter((note) => note.release < computeEarliestEnd(note));
  const liftTimes = Float64Array.from(new Set(earlyNotes.map((note) => note.offset))).sort();
  const events = listEvents(notes, earlyNotes, liftTimes);
  const pedals = [];
  for (const [event, liftTime] of selectSpans(events, liftTimes)) {
    // Press early, as pianists do: soon after the onset, but after the preceding offset and the preceding lift.
    const minPressTime = pedals.length ? pedals.at(-1).offset + PRESS_DELAY_SECONDS : 0;
    const pressTime = Math.max(event.earliestPressTime, event.lastOffset + 0.01, minPressTime);
    pedals.push({ onset: roundTime(Math.max(Math.min(pressTime, event.time - 0.005), 0)), offset: liftTime });
  }
  return pedals;
}

/** Return an event for the release of each of `earlyNotes` and for the offset of each of `notes`, sorted by time. */
function listEvents(notes, earlyNotes, liftTimes) {
  const nextOnsets = new Map(); // by pitch; they end a note under any pedal
  const offsetEvents = notes.toReversed().map((note) => {
    const isExtensible = (nextOnsets.get(note.pitch) ?? Infinity) > note.offset + computeTolerance(note);
    nextOnsets.set(note.pitch, note.onset);
    const cost = isExtensible * Math.exp((note.onset - note.offset) / DECAY_SECONDS);
    return { note, time: note.offset, isRelease: false, cost };
  });
  const releaseEvents = earlyNotes.map((note) => ({ note, time: note.release, isRelease: true, cost: 0 }));
  const events = [...releaseEvents, ...offsetEvents.reverse()].sort((a, b) => a.time - b.time);
  let lastOffset = -1;
  for (const event of events) {
    if (event.cost > 0) lastOffset = event.time;
    event.lastOffset = lastOffset;
    event.earliestPressTime = Math.min(event.time, event.note.onset + PRESS_DELAY_SECONDS);
    event.previousLiftCount = findPartitionPoint(liftTimes, (time) => time < event.time - MIN_GAP_SECONDS);
  }
  return events;
}

/**
 * Return the first event and the lift time of each span, by dynamic programming. A span gains for each note that it
 * sustains until its offset, and loses for each that it extends beyond it.
 */
function selectSpans(events, liftTimes) {
  const solutions = [{ total: 0 }]; // the best for each count of `liftTimes`, as a linked list from its last span
  for (const liftTime of liftTimes) {
    const endIndex = findPartitionPoint(events, ({ time }) => time < liftTime);
    let [best, spanScore] = [solutions.at(-1), 0];
    for (const event of events.slice(Math.max(endIndex - MAX_SPAN_EVENTS, 0), endIndex).reverse()) {
      const error = (liftTime - event.note.offset) / computeTolerance(event.note);
      const gain = event.isRelease && error >= -1 ? 1 - 0.1 * Math.min(Math.abs(error), 1) : 0;
      spanScore += gain - event.cost * (error > 1);
      if (!gain || event.earliestPressTime > liftTime - MIN_SPAN_SECONDS) continue;
      const previous = solutions[event.previousLiftCount];
      const total = spanScore + previous.total - SPAN_COST;
      if (total > best.total) best = { total, previous, span: [event, liftTime] };
    }
    solutions.push(best);
  }
  const spans = [];
  for (let solution = solutions.at(-1); solution.span; solution = solution.previous) spans.push(solution.span);
  return spans.reverse();
}
