/** Serialize `notes` in the format of `keras-notes transcribe --format csv`. */
export function toCsv(notes) {
  const hasFrequency = notes.some((note) => note.frequency);
  const hasRelease = notes.some((note) => "release" in note);
  const rows = notes
    .toSorted((a, b) => a.onset - b.onset || a.pitch - b.pitch)
    .map(({ onset, offset, pitch, velocity, confidence, frequency, release }) => [
      onset.toFixed(4),
      offset.toFixed(4),
      pitch,
      velocity,
      confidence.toFixed(3),
      ...(hasFrequency ? [frequency?.toFixed(2) ?? ""] : []),
      ...(hasRelease ? [release.toFixed(4)] : []),
    ]);
  const header = ["onset", "offset", "pitch", "velocity", "confidence"];
  if (hasFrequency) header.push("frequency");
  if (hasRelease) header.push("release");
  return [header, ...rows].map((row) => `${row.join(",")}\n`).join("");
}
