// Browsers decode a truncated file without an error, so this module compares a file with its own header.

const TOLERANCE_BYTES = 64;
const TOLERANCE_SECONDS = 0.25;
const HEADER_BYTES = 1 << 16;
const MAX_OGG_PAGE_BYTES = 1 << 16;
const OGG_LAST_PAGE_FLAG = 4;
const XING_FRAMES_AND_BYTES_FLAGS = 3;
const MATROSKA_SEGMENT_ID = "\x18\x53\x80\x67";

/** Read `length` bytes of `file` at `start`, as a string with one character per byte. */
async function readBytes(file, start, length) {
  const bytes = new Uint8Array(await file.slice(start, start + length).arrayBuffer());
  return Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
}

const decodeBigEndian = (bytes, radix = 256) => [...bytes].reduce((sum, byte) => sum * radix + byte.charCodeAt(), 0);
const decodeLittleEndian = (bytes) => decodeBigEndian([...bytes].reverse());

function getWavSize(header) {
  for (let position = 12; position + 8 <= header.length; ) {
    const chunkSize = decodeLittleEndian(header.slice(position + 4, position + 8));
    // A program that writes to a pipe declares a placeholder size, near 2³¹ or 2³².
    const isPlaceholder = Math.abs(chunkSize - 2 ** 31) <= 1 << 16 || chunkSize >= 2 ** 32 - (1 << 16);
    if (header.startsWith("data", position)) return isPlaceholder ? 0 : position + 8 + chunkSize;
    position += 8 + chunkSize + (chunkSize % 2);
  }
  return 0;
}

async function getMp4Size(file) {
  let position = 0;
  while (position < file.size) {
    const header = await readBytes(file, position, 16);
    const shortSize = decodeBigEndian(header.slice(0, 4));
    const boxSize = shortSize === 1 ? decodeBigEndian(header.slice(8, 16)) : shortSize;
    if (boxSize < 8 || !/^[a-z]{4}$/.test(header.slice(4, 8))) break;
    position += boxSize;
  }
  return position;
}

function getMatroskaSize(header) {
  const position = header.indexOf(MATROSKA_SEGMENT_ID) + 4;
  const length = Math.clz32(header.charCodeAt(position)) - 23; // of the variable-length integer
  const size = decodeBigEndian(header.slice(position, position + length)) - 2 ** (7 * length);
  return size >= 2 ** (7 * length) - 1 ? 0 : position + length + size; // a live stream's size has every bit set
}

/** Return the size in bytes that `file` declares, or 0 if it declares none. */
async function getDeclaredSize(file, header) {
  if (header.startsWith("RIFF")) return getWavSize(header);
  if (header.startsWith("RF64")) return decodeLittleEndian(header.slice(20, 28));
  if (header.startsWith("ftyp", 4)) return getMp4Size(file);
  if (header.startsWith("\x1a\x45\xdf\xa3")) return getMatroskaSize(header);
  // An MP3 file declares its size only in the Xing header of its first frame.
  const [, flags, size] = header.match(/^\xff.{12,37}(?:Xing|Info)\0\0\0(.).{4}(.{4})/s) ?? [];
  return size && (flags.charCodeAt() & XING_FRAMES_AND_BYTES_FLAGS) === XING_FRAMES_AND_BYTES_FLAGS
    ? decodeBigEndian(size)
    : 0;
}

function getFlacSeconds(header) {
  const sampleRate = decodeBigEndian(header.slice(18, 21)) >> 4;
  return (decodeBigEndian(header.slice(21, 26)) % 2 ** 36) / sampleRate;
}

async function isOggTruncated(file) {
  const tail = await readBytes(file, Math.max(file.size - MAX_OGG_PAGE_BYTES, 0), MAX_OGG_PAGE_BYTES);
  const pageStart = tail.lastIndexOf("OggS\0");
  if (pageStart < 0) return false;
  const page = tail.slice(pageStart);
  const headerSize = 27 + page.charCodeAt(26); // the header ends with the size of each segment
  const payloadSize = [...page.slice(27, headerSize)].reduce((sum, byte) => sum + byte.charCodeAt(), 0);
  return !(page.charCodeAt(5) & OGG_LAST_PAGE_FLAG) || page.length < headerSize + payloadSize;
}

/** Resolve to whether `file` ends before its declared end. A FLAC file declares a duration: see `decodedSeconds`. */
export async function isTruncated(file, decodedSeconds = Infinity) {
  const tagHeader = await readBytes(file, 0, 10);
  const tagSize = tagHeader.startsWith("ID3") ? 10 + decodeBigEndian(tagHeader.slice(6), 128) : 0;
  const header = await readBytes(file, tagSize, HEADER_BYTES);
  if (header.startsWith("fLaC")) return getFlacSeconds(header) > decodedSeconds + TOLERANCE_SECONDS;
  if (header.startsWith("OggS")) return isOggTruncated(file);
  return (await getDeclaredSize(file, header)) > file.size + TOLERANCE_BYTES;
}
