// Base64 and gzip, with a bound on what may come out.

import { TraceError, tooLarge } from "./errors";
import { LIMITS } from "./schema";

export type Bytes = Uint8Array<ArrayBuffer>;

export function fromBase64(text: string): Bytes {
  let binary: string;
  try {
    binary = atob(text);
  } catch {
    throw new TraceError("it is damaged (its base64 data cannot be decoded)");
  }
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

export function toBase64(bytes: Bytes): string {
  const pieces = [];
  for (let at = 0; at < bytes.length; at += 8192) pieces.push(String.fromCharCode(...bytes.subarray(at, at + 8192)));
  return btoa(pieces.join(""));
}

/** Null when more than `limit` bytes would come out. */
async function transform(bytes: Bytes, through: GenericTransformStream, limit: number): Promise<Bytes | null> {
  // Small pieces, because the browser inflates each piece whole before it can be counted.
  let sent = 0;
  const source = new ReadableStream({
    pull(controller) {
      if (sent >= bytes.length) return controller.close();
      controller.enqueue(bytes.subarray(sent, sent + 65536));
      sent += 65536;
    },
  });
  const reader = source.pipeThrough<Bytes>(through).getReader();
  const pieces: Bytes[] = [];
  let size = 0;
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    size += piece.value.length;
    if (size > limit) {
      await reader.cancel();
      return null;
    }
    pieces.push(piece.value);
  }
  const whole = new Uint8Array(size);
  pieces.reduce((at, piece) => {
    whole.set(piece, at);
    return at + piece.length;
  }, 0);
  return whole;
}

export async function inflate(bytes: Bytes, format: CompressionFormat, limit: number): Promise<Bytes | null> {
  try {
    return await transform(bytes, new DecompressionStream(format), limit);
  } catch {
    throw new TraceError("its compressed data is damaged or cut short; copy or download it again");
  }
}

export function isGzip(bytes: Bytes): boolean {
  return bytes[0] === 0x1f && bytes[1] === 0x8b;
}

export async function gunzip(bytes: Bytes): Promise<Bytes> {
  const whole = await inflate(bytes, "gzip", LIMITS.TEXT_BYTES);
  if (!whole) throw tooLarge();
  return whole;
}

export async function gzip(bytes: Bytes): Promise<Bytes> {
  return (await transform(bytes, new CompressionStream("gzip"), Infinity)) as Bytes;
}

/** The text in one of a viewer payload's fields. */
export async function unpack(packed: string): Promise<string> {
  return new TextDecoder().decode(await gunzip(fromBase64(packed)));
}
