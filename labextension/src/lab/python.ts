// Has a kernel write what only Python can, by calling a module of zeroscope/api/. No cell shows these calls.
import { type Bytes, fromBase64, toBase64, unpack } from "../trace/bytes";
import { originOf } from "./cells";
import { jupyter, type Kernel } from "./jupyter";

const SHARING = "display.sharing";
/** A Jupyter server refuses a message of over 10 MiB. */
const PIECE_CHARACTERS = 4_000_000;

interface Answer {
  status: string;
  evalue?: string;
  data?: { "text/plain": string };
}

async function evaluate(kernel: Kernel, answer: string): Promise<string> {
  const request = { code: "", silent: true, store_history: false, stop_on_error: false, user_expressions: { answer } };
  const { content } = await kernel.requestExecute(request).done;
  const result = (content.user_expressions as { answer?: Answer } | undefined)?.answer;
  if (result?.status !== "ok") throw new Error(`the kernel said: ${result?.evalue ?? content.status}`);
  return result.data?.["text/plain"] ?? "";
}

/** The arguments and the result are base64 or plain words, so no text of a trace can become code. */
export async function call(kernel: Kernel, module: string, name: string, ...given: string[]): Promise<string> {
  if (given.some((one) => /[^\w+/=.]/.test(one))) throw new Error("this output is damaged");
  const answer = `__import__("importlib").import_module("zeroscope.api.${module}").${name}(${given.map((one) => `"${one}"`)})`;
  return (await evaluate(kernel, answer)).slice(1, -1);
}

export async function hasImported(kernel: Kernel, module: string): Promise<boolean> {
  return (await evaluate(kernel, `"zeroscope.api.${module}" in __import__("sys").modules`)) === "True";
}

export function notebookKernel(element: HTMLElement): Kernel | undefined {
  const kernel = originOf(element).panel?.sessionContext.session?.kernel;
  return kernel && kernel.status !== "dead" ? kernel : undefined;
}

/** In the notebook's kernel if that is idle, and otherwise in one that is started for it and ended after. */
export async function writeReport(element: HTMLElement, format: string, file: Bytes): Promise<string> {
  const own = notebookKernel(element);
  const kernel = own?.status === "idle" ? own : await jupyter().serviceManager.kernels.startNew({ name: own?.name });
  try {
    const [request, text] = [`${Math.random()}`.replace("-", ""), toBase64(file)];
    for (let at = 0; at < text.length; at += PIECE_CHARACTERS)
      await call(kernel, SHARING, "receive", request, text.slice(at, at + PIECE_CHARACTERS));
    return await unpack(await call(kernel, SHARING, "report", request, format));
  } finally {
    if (kernel !== own) await kernel.shutdown();
  }
}

/** The trace file of which an output holds an excerpt, while the kernel that showed it still has it. */
export async function wholeTrace(element: HTMLElement, excerpt: string): Promise<Bytes | undefined> {
  const kernel = notebookKernel(element);
  const packed = kernel && (await call(kernel, SHARING, "whole", excerpt.slice(-64)).catch(() => ""));
  return packed ? fromBase64(packed) : undefined;
}
