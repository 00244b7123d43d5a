// Serializes notes and sustain pedals as a single-track Standard MIDI File.

const TICKS_PER_BEAT = 960;
const MICROSECONDS_PER_BEAT = 500_000;
const NOTE_OFF = 0x80;
const NOTE_ON = 0x90;
const SUSTAIN_PEDAL = [0xb0, 64];
const SET_TEMPO = [0xff, 0x51, 3];
const END_OF_TRACK = [0xff, 0x2f, 0];

const secondsToTicks = (seconds) => Math.round((seconds * 1e6 * TICKS_PER_BEAT) / MICROSECONDS_PER_BEAT);
const encodeBigEndian = (value, length) => Array.from({ length }, (_, i) => (value >>> (8 * (length - 1 - i))) & 255);
const encodeChunk = (name, bytes) => [...new TextEncoder().encode(name), ...encodeBigEndian(bytes.length, 4), ...bytes];

function encodeVariableLength(value) {
  const bytes = [value & 127];
  while ((value >>>= 7)) bytes.unshift((value & 127) | 128);
  return bytes;
}

export function toMidi({ notes, pedals }) {
  const isSustained = ({ release, offset }) => release < offset;
  const createNoteOff = ({ release, offset, pitch }) => [secondsToTicks(release ?? offset), NOTE_OFF, pitch, 0];
  // Simultaneous messages keep this order, which determines the notes that a pedal holds.
  const messages = [
    ...notes.filter((note) => !isSustained(note)).map(createNoteOff),
    ...pedals.flatMap(({ onset, offset }) => [
      [secondsToTicks(onset), ...SUSTAIN_PEDAL, 127],
      [secondsToTicks(offset), ...SUSTAIN_PEDAL, 0],
    ]),
    ...notes.filter(isSustained).map(createNoteOff),
    ...notes.map(({ onset, pitch, velocity }) => [secondsToTicks(onset), NOTE_ON, pitch, velocity]),
  ].sort((a, b) => a[0] - b[0]);
  const track = [0, ...SET_TEMPO, ...encodeBigEndian(MICROSECONDS_PER_BEAT, 3)];
  let previousTick = 0;
  for (const [tick, ...message] of messages) {
    track.push(...encodeVariableLength(tick - previousTick), ...message);
    previousTick = tick;
  }
  track.push(0, ...END_OF_TRACK);
  const header = [0, 1, TICKS_PER_BEAT].flatMap((value) => encodeBigEndian(value, 2)); // format, tracks, division
  return Uint8Array.from([...encodeChunk("MThd", header), ...encodeChunk("MTrk", track)]);
}
