// Writes the page, ONNX Runtime and the models to one directory, for any static host.
// usage: node build.js [OUTPUT_DIRECTORY]

import { cp, glob, readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { ZipBuffer } from "node:zlib";

const sourceDirectory = import.meta.dirname;
const outputDirectory = resolve(process.argv[2] ?? join(sourceDirectory, "dist"));
const copyFile = (sourcePath, outputPath) =>
  cp(join(sourceDirectory, sourcePath), join(outputDirectory, outputPath), { dereference: true });

/** Return the data of each array in the zoo's `name`.npz, in base64. Each must be row-major float16. */
async function encodeWeights(name) {
  const archive = new ZipBuffer(await readFile(join(sourceDirectory, `../../zoo/_songs/${name}.npz`)));
  return [...archive.values()].map((entry) => {
    const bytes = entry.contentSync();
    const dataOffset = 10 + bytes.readUInt16LE(8); // in an .npy file, a uint16 header length ends at byte 10
    if (!bytes.subarray(0, dataOffset).includes("'descr': '<f2', 'fortran_order': False")) {
      throw new Error(`${entry.name} in ${name}.npz is not a row-major float16 array.`);
    }
    return bytes.toString("base64", dataOffset);
  });
}

for await (const name of glob("*.{html,css,js}", { cwd: sourceDirectory, exclude: ["build.js"] }))
  await copyFile(name, name);
for (const name of ["ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"]) {
  // Some hosts serve .mjs files without a JavaScript MIME type, and browsers then reject them.
  await copyFile(`node_modules/onnxruntime-web/dist/${name}`, `runtime/${name.replace(/\.mjs$/, ".js")}`);
}
const modelSelectHtml = (await readFile(join(sourceDirectory, "index.html"), "utf8")).match(
  /<select id="model".*?<\/select>/s,
)[0];
for (const [, name] of modelSelectHtml.matchAll(/value="(\w+)"/g)) {
  await copyFile(`../../zoo/${name}/model.onnx`, `models/${name}.onnx`);
  await copyFile(`../../zoo/${name}/README.md`, `models/${name}.md`); // attribution for the training data
}
await copyFile("../../zoo/_songs/PIANO.md", "weights/README.md"); // attribution for the training data
const weights = { piano: await encodeWeights("piano"), releases: await encodeWeights("releases") };
await writeFile(join(outputDirectory, "weights/index.js"), `export default ${JSON.stringify(weights)};\n`);
await copyFile("../chords/cadence.flac", "cadence.flac");
await copyFile("../../LICENSE", "LICENSE");
console.log(outputDirectory);
