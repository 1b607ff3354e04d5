// The errors by which the reader refuses a file.
import { LIMITS } from "./schema";

/** Why a file cannot be shown. The message completes "Cannot open this trace: ". */
export class TraceError extends Error {}

export function damaged(cause: string): TraceError {
  return new TraceError(`it is damaged (${cause})`);
}

export function tooLarge(): TraceError {
  return new TraceError(`it is larger than the limit of ${LIMITS.TEXT_BYTES / 2 ** 20} MiB, unzipped`);
}
