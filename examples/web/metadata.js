// onnxruntime-web can't read model metadata or override an initializer, so this module accesses the protobuf directly.

// Field numbers in ONNX's ModelProto, GraphProto and TensorProto, and protobuf wire types.
const GRAPH_FIELD = 7;
const METADATA_PROPS_FIELD = 14;
const INITIALIZER_FIELD = 5;
const NAME_FIELD = 8;
const RAW_DATA_FIELD = 9;
const VARINT = 0;
const LENGTH_DELIMITED = 2;

/** Yield the field number and the payload of each length-delimited field in the protobuf message `bytes`. */
function* iterateFields(bytes) {
  let position = 0;
  const readVarint = () => {
    for (let value = 0, scale = 1; position < bytes.length; scale *= 128) {
      const byte = bytes[position++];
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
    return NaN;
  };
  while (position < bytes.length) {
    const tag = readVarint();
    const value = readVarint();
    if ((tag & 7) === VARINT) continue;
    if ((tag & 7) !== LENGTH_DELIMITED || !(position + value <= bytes.length)) {
      throw new Error("it is damaged, or not an ONNX file.");
    }
    yield [tag >> 3, bytes.subarray(position, (position += value))];
  }
}

/** Overwrite the initializer `sensitivity` in place. Return whether it exists, as in a graph of 0.3.0 or earlier. */
export function setSensitivity(modelBytes, sensitivity) {
  for (const [fieldNumber, bytes] of iterateFields(new Map(iterateFields(modelBytes)).get(GRAPH_FIELD))) {
    const tensor = new Map(fieldNumber === INITIALIZER_FIELD ? iterateFields(bytes) : []);
    if (new TextDecoder().decode(tensor.get(NAME_FIELD)) !== "sensitivity") continue;
    tensor.get(RAW_DATA_FIELD).set(new Uint8Array(Float32Array.of(sensitivity).buffer));
    return true;
  }
  return false;
}

export function readMetadata(modelBytes) {
  const metadata = new Map();
  const decoder = new TextDecoder();
  for (const [fieldNumber, bytes] of iterateFields(modelBytes)) {
    if (fieldNumber !== METADATA_PROPS_FIELD) continue;
    const entry = new Map(iterateFields(bytes));
    metadata.set(decoder.decode(entry.get(1)), decoder.decode(entry.get(2)));
  }
  return metadata;
}
