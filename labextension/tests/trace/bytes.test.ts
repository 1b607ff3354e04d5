// Base64 and gzip.
import { deepEqual, equal, rejects, throws } from "node:assert/strict";
import { test } from "node:test";
import { fromBase64, gunzip, gzip, inflate, toBase64, unpack } from "../../src/trace/bytes";
import { utf8 } from "../traces";

test("base64 carries any byte, and text that is not base64 is refused", () => {
  equal(toBase64(Uint8Array.of(0, 255, 128)), "AP+A");
  deepEqual([...fromBase64("AP+A")], [0, 255, 128]);
  throws(() => fromBase64("%"), { message: "it is damaged (its base64 data cannot be decoded)" });
});

test("a payload's field unpacks to its text", async () => {
  equal(await unpack(toBase64(await gzip(utf8("rank 0 ≠ rank 1")))), "rank 0 ≠ rank 1");
});

test("inflating stops one byte past the limit", async () => {
  const packed = await gzip(new Uint8Array(200_000));
  equal((await inflate(packed, "gzip", 200_000))?.length, 200_000);
  equal(await inflate(packed, "gzip", 199_999), null);
});

test("gzip data that is cut short is refused", async () => {
  const packed = await gzip(utf8("some text"));
  await rejects(gunzip(packed.slice(0, -9)), {
    message: "its compressed data is damaged or cut short; copy or download it again",
  });
});
