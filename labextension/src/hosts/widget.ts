// Mounts the viewer as an anywidget, and keeps its cursor and selection equal to Python's.
import { effect } from "@preact/signals";
import type { Store } from "../store";
import inPanel from "../style/inPanel.css";
import { type Bytes, gunzip } from "../trace/bytes";
import { mount } from "./mount";

interface Traits {
  _trace: DataView<ArrayBuffer>;
  cursor: [number, number] | null;
  selection: string | null;
  finding: number | null;
  in_panel: boolean;
  followed: string;
}

type Reply = { id: string; error?: string };

/** The part of anywidget's model that is used here. */
interface Model {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  set<Name extends keyof Traits>(name: Name, value: Traits[Name]): void;
  save_changes(): void;
  send(content: object): void;
  on(event: string, listener: (reply: Reply, buffers: DataView<ArrayBuffer>[]) => void): void;
}

const SYNCED_TRAITS = ["finding", "cursor", "selection"] as const;
const TIMEOUT_MILLISECONDS = 120_000;

function bytesOf({ buffer, byteOffset, byteLength }: DataView<ArrayBuffer>): Bytes {
  return new Uint8Array(buffer, byteOffset, byteLength);
}

function traitsOf({ cursor, selection, findingIndex, trace }: Store): Pick<Traits, (typeof SYNCED_TRAITS)[number]> {
  return {
    cursor: cursor.value.position < 0 ? null : [cursor.value.rank, cursor.value.position],
    selection: selection.value && trace.nameOf(selection.value),
    finding: findingIndex.value < 0 ? null : findingIndex.value,
  };
}

/** Asks the kernel for a report, or for plotly.js. */
function kernelClient(model: Model): (wanted: string) => Promise<string> {
  const pending = new Map<string, (answer: Promise<Bytes>) => void>();
  model.on("msg:custom", ({ id, error }, buffers) => {
    pending.get(id)?.(error ? Promise.reject(new Error(error)) : gunzip(bytesOf(buffers[0])));
    pending.delete(id);
  });
  return async (wanted) => {
    const id = `${Math.random()}`;
    const answer = new Promise<Bytes>((resolve, reject) => {
      pending.set(id, resolve);
      setTimeout(() => reject(new Error("the kernel did not answer")), TIMEOUT_MILLISECONDS);
    });
    model.send({ id, wanted });
    return new TextDecoder().decode(await answer);
  };
}

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  const request = kernelClient(model);
  const element = el.appendChild(document.createElement("div"));
  const viewer = mount(element, {
    fill: false,
    plotly: () => request("plotly"),
    report: request,
  });
  if (model.get("in_panel"))
    element.shadowRoot?.append(Object.assign(document.createElement("style"), { textContent: inPanel }));
  const differs = (store: Store, name: (typeof SYNCED_TRAITS)[number]) =>
    `${traitsOf(store)[name]}` !== `${model.get(name)}`;
  let pushing = false;
  const pull = (name: (typeof SYNCED_TRAITS)[number]) => {
    const store = viewer.store.peek();
    if (!store || pushing || !differs(store, name)) return;
    const cursor = model.get("cursor");
    if (name === "finding") store.selectFinding(model.get("finding") ?? -1);
    else if (name === "selection") store.select(store.trace.nodeNamed(model.get("selection") ?? "") ?? null);
    else if (cursor) store.moveTo({ rank: cursor[0], position: cursor[1] });
  };
  const push = () => {
    const store = viewer.store.peek();
    const stale = store ? SYNCED_TRAITS.filter((name) => differs(store, name)) : [];
    if (!store || !stale.length) return;
    pushing = true;
    for (const name of stale) model.set(name, traitsOf(store)[name]);
    pushing = false;
    model.save_changes();
  };
  // Later, so that Python's changes to several traits at once are all taken in before any is answered.
  const stop = effect(() => {
    if (viewer.store.value) traitsOf(viewer.store.value);
    setTimeout(push);
  });
  const follow = () => {
    const store = viewer.store.peek();
    const node = model.get("followed") && store?.trace.nodeNamed(model.get("followed"));
    if (node) store?.select(node);
  };
  const show = async () => {
    const first = !viewer.store.peek();
    await viewer.show({}, bytesOf(model.get("_trace")));
    if (first) for (const name of SYNCED_TRAITS) if (model.get(name) !== null) pull(name);
    if (!viewer.store.peek()?.findingAtCursor.peek()) follow();
  };
  model.on("change:_trace", show);
  model.on("change:followed", follow);
  for (const name of SYNCED_TRAITS) model.on(`change:${name}`, () => pull(name));
  show();
  return () => {
    stop();
    viewer.dispose();
  };
}

export const widget = { render };
