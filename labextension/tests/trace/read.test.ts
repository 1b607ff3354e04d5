// Which files the reader opens, and why it refuses the others.
import { deepEqual, equal, rejects } from "node:assert/strict";
import { test } from "node:test";
import { type Bytes, gzip } from "../../src/trace/bytes";
import { read } from "../../src/trace/read";
import { column, enter, exit, finding, rankOf, state, traceJson, traceOf, use, utf8 } from "../traces";

const EVENTS = [enter(1), state(0, "gathered")];

function utf16(text: string, littleEndian: boolean): Bytes {
  const view = new DataView(new ArrayBuffer(text.length * 2));
  for (let at = 0; at < text.length; at++) view.setUint16(at * 2, text.charCodeAt(at), littleEndian);
  return new Uint8Array(view.buffer);
}

const ENCODINGS: Record<string, (text: string) => Bytes> = {
  "UTF-8": utf8,
  "UTF-16LE": (text) => utf16(text, true),
  "UTF-16BE": (text) => utf16(text, false),
};

for (const [name, encode] of Object.entries(ENCODINGS)) {
  test(`${name} opens with or without a byte-order mark, white space and gzip`, async () => {
    const json = await traceJson([EVENTS], { about: { command: "python größe.py" } });
    for (const start of ["", "\ufeff", "\r\n", "\ufeff\r\n"]) {
      const bytes = encode(start + json);
      for (const file of [bytes, await gzip(bytes)])
        equal((await read(file)).document.about.command, "python größe.py");
    }
  });
}

test("times are summed from gaps of more than 32 bits", async () => {
  const rank = await rankOf([
    { ...enter(0), time: 3_000_000_000 },
    { ...exit(0), time: 9_000_000_000 },
  ]);
  deepEqual([...rank.events.time], [3_000_000_000, 9_000_000_000]);
});

const NOT_TRACES = {
  "it is empty": " \n",
  "it is not a zeroscope trace": "<html>",
  "its JSON is damaged or cut short": '{"format":',
  "it is JSON, but not a zeroscope trace": '{"traceEvents":[]}',
  "it has format version 99 and this viewer reads 3; upgrade zeroscope": '{"format":"zeroscope-trace","version":99}',
  "its JSON is nested deeper than the limit of 32 levels": `{"a":${"[".repeat(32)}`,
};

for (const [message, text] of Object.entries(NOT_TRACES)) {
  test(`refused: ${message}`, () => rejects(read(utf8(text)), { message }));
}

test("brackets in a string are not nesting", async () => {
  const { document } = await traceOf([], { about: { command: `"${"[".repeat(40)}` } });
  equal(document.about.command.length, 41);
});

const DAMAGED: Record<string, Parameters<typeof traceOf>> = {
  "its number of ranks is impossible": [[], { about: { world_size: 0 } }],
  "a stack or module comes before its parent": [[], { stacks: [{ frames: [], parent: 0 }] }],
  "its ranks are repeated or out of order": [[[], []], { stored: [{}, { rank: 0 }] }],
  "its events' times run backwards": [[[{ ...enter(0), time: 20 }, exit(0)]]],
  "an event refers to something that does not exist": [[[use(2)]]],
  "a finding refers to an event or weight that does not exist": [
    [EVENTS],
    { verdict: { findings: [finding({ moments: [{ rank: 0, position: 2 }] })] } },
  ],
};

for (const [cause, trace] of Object.entries(DAMAGED)) {
  test(`damaged: ${cause}`, () => rejects(traceOf(...trace), { message: `it is damaged (${cause})` }));
}

test("a column must be as long as its count", async () => {
  const document = JSON.parse(await traceJson([EVENTS]));
  for (const length of [1, 3]) {
    document.ranks[0].events.kind = await column(new Int32Array(length));
    const message = "it is damaged (a column of events is not as long as its count says)";
    await rejects(read(utf8(JSON.stringify(document))), { message });
  }
});
