// From the bytes of a trace file to a document and columns of events whose every index can be trusted.
import { type Bytes, fromBase64, gunzip, inflate, isGzip } from "./bytes";
import { damaged, TraceError, tooLarge } from "./errors";
import { type Document, FORMAT, Kind, LIMITS, type StoredRank, VERSION } from "./schema";
import { isObject, validate } from "./validate";

export interface Events {
  time: Float64Array;
  kind: Int32Array;
  subject: Int32Array;
  detail: Int32Array;
  stack: Int32Array;
}

const DETAIL_TYPE_OF_KIND: Record<number, string> = {
  [Kind.STATE]: "Change",
  [Kind.ENTER]: "Call",
  [Kind.EXIT]: "Call",
  [Kind.PHASE]: "PhaseChange",
  [Kind.COLLECTIVE]: "Collective",
  [Kind.WAIT]: "Collective",
  [Kind.DONE]: "Collective",
  [Kind.USE]: "Use",
};

/** TextDecoder drops a byte-order mark, but must be told the encoding. JSON starts with a mark or with ASCII. */
function decode(bytes: Bytes): string {
  const [first, second] = bytes;
  const encoding = first === 0xff || second === 0 ? "utf-16le" : first === 0xfe || first === 0 ? "utf-16be" : "utf-8";
  return new TextDecoder(encoding).decode(bytes).trimStart();
}

/** Refuses what would cost the parser far more memory than the text itself. */
function checkSize(text: string): void {
  let depth = 0;
  let values = 0;
  for (let at = 0; at < text.length; at++) {
    const char = text[at];
    if (char === '"') {
      for (at++; at < text.length && text[at] !== '"'; at++) if (text[at] === "\\") at++;
    } else if (char === "]" || char === "}") depth--;
    else if (char === "[" || char === "{" || char === ",") {
      if (char !== "," && ++depth > LIMITS.NESTING) {
        throw new TraceError(`its JSON is nested deeper than the limit of ${LIMITS.NESTING} levels`);
      }
      if (++values > LIMITS.VALUES) {
        throw new TraceError(`it holds more than the limit of ${LIMITS.VALUES.toLocaleString("en")} JSON values`);
      }
    }
  }
}

function parse(text: string): Document {
  if (!text) throw new TraceError("it is empty");
  if (text[0] !== "{") throw new TraceError("it is not a zeroscope trace");
  checkSize(text);
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    throw new TraceError("its JSON is damaged or cut short");
  }
  if (!isObject(value) || value.format !== FORMAT) throw new TraceError("it is JSON, but not a zeroscope trace");
  if (typeof value.version === "number" && value.version > VERSION) {
    throw new TraceError(`it has format version ${value.version} and this viewer reads ${VERSION}; upgrade zeroscope`);
  }
  return validate<Document>("Document", value);
}

function checkTables({ about, stacks, modules, ranks, verdict, parameters }: Document): void {
  if (about.world_size < 1 || about.world_size > LIMITS.RANKS) throw damaged("its number of ranks is impossible");
  if ([stacks, modules].some((table) => table.some((one, index) => one.parent >= index))) {
    throw damaged("a stack or module comes before its parent");
  }
  if (ranks.some(({ rank }, index) => rank >= about.world_size || rank <= (index ? ranks[index - 1].rank : -1))) {
    throw damaged("its ranks are repeated or out of order");
  }
  const counts = new Map(ranks.map(({ rank, events }) => [rank, events.count]));
  if (ranks.reduce((sum, { events }) => sum + Math.abs(events.count), 0) > LIMITS.EVENTS) {
    throw new TraceError(`it has more than the limit of ${LIMITS.EVENTS.toLocaleString("en")} events`);
  }
  for (const finding of [...verdict.findings, ...verdict.ignored]) {
    const moments = [...finding.moments, ...[...finding.places, ...finding.sides].map((one) => one.moment)];
    if (
      moments.some((one) => one && (one.position < 0 || one.position >= (counts.get(one.rank) ?? 0))) ||
      finding.parameter_ids.some((id) => !parameters[id])
    ) {
      throw damaged("a finding refers to an event or weight that does not exist");
    }
  }
}

async function readColumn(text: string, size: number): Promise<Int32Array> {
  const bytes = await inflate(fromBase64(text), "deflate", size);
  if (bytes?.length !== size) throw damaged("a column of events is not as long as its count says");
  return new Int32Array(bytes.buffer);
}

async function readEvents(document: Document, { events }: StoredRank): Promise<Events> {
  const { count } = events;
  const [gaps, kind, subject, detail, stack] = await Promise.all([
    readColumn(events.time, count * 8),
    ...[events.kind, events.subject, events.detail, events.stack].map((text) => readColumn(text, count * 4)),
  ]);
  const { details, stacks, modules, parameters } = document;
  const time = new Float64Array(count);
  for (let at = 0, now = 0; at < count; at++) {
    if (gaps[2 * at + 1] < 0) throw damaged("its events' times run backwards");
    now += (gaps[2 * at] >>> 0) + gaps[2 * at + 1] * 2 ** 32;
    time[at] = now;
    const eventKind = kind[at];
    const type = details[detail[at]]?.type;
    let valid = type !== undefined && type === (DETAIL_TYPE_OF_KIND[eventKind] ?? type) && stack[at] < stacks.length;
    if (eventKind === Kind.ENTER || eventKind === Kind.EXIT) valid &&= subject[at] >= 0 && subject[at] < modules.length;
    else if (eventKind === Kind.STATE || eventKind === Kind.USE)
      valid &&= subject[at] >= 0 && subject[at] < parameters.length;
    else if (eventKind === Kind.FACT) valid &&= subject[at] < parameters.length;
    if (!valid) throw damaged("an event refers to something that does not exist");
  }
  return { time, kind, subject, detail, stack };
}

export async function read(file: Bytes): Promise<{ document: Document; events: Events[] }> {
  if (file.length > LIMITS.TEXT_BYTES) throw tooLarge();
  const document = parse(decode(isGzip(file) ? await gunzip(file) : file));
  checkTables(document);
  const events = [];
  for (const rank of document.ranks) events.push(await readEvents(document, rank));
  return { document, events };
}
