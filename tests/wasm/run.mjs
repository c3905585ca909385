// Runs a wasm32-unknown-unknown program. A panic traps, and Node then fails.
import { readFileSync } from "node:fs";

function print(start, length) {
  const bytes = new Uint8Array(instance.exports.memory.buffer, start >>> 0, length);
  console.log(new TextDecoder().decode(bytes));
}

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { host: { print } });
process.exitCode = instance.exports.main(0, 0);
