// What a report says of its patch, and which buttons it offers, from the state of each cell and file.
import type { PatchTarget } from "../../hosts/host";
import { sourceName } from "./formatting";

export interface PatchStatus {
  text: string;
  look: "applied" | "changed";
  /** The label of the button that applies what is left to apply, if that can be done. */
  apply?: string;
  canTakeBack: boolean;
}

const LIST = new Intl.ListFormat("en-GB");
const names = (targets: PatchTarget[]) => LIST.format(targets.map(({ file }) => sourceName(file)));

export function patchStatus(targets: PatchTarget[]): PatchStatus {
  const having = (...states: PatchTarget["state"][]) => targets.filter(({ state }) => states.includes(state));
  const [patched, changed] = [having("patched"), having("edited", "conflict")];
  const canTakeBack = patched.length > 0;
  const run = (those: PatchTarget[]) => {
    const cells = those.filter(({ file, isOwn }) => !isOwn && sourceName(file) !== file);
    return cells.length ? `Run ${names(cells)}, then this cell` : "Run this cell again";
  };
  if (patched.length === targets.length)
    return { text: `Applied to ${names(patched)}. ${run(patched)}.`, look: "applied", canTakeBack };
  if (having("conflict").length) {
    const text = `The lines to patch have changed in ${names(having("conflict"))}. ${run(changed)}, for a new fix.`;
    return { text, look: "changed", canTakeBack };
  }
  if (changed.length) {
    const text = `The fix was tested before your edit of ${names(changed)}, which left its lines as they were.`;
    return { text, look: "changed", apply: "Apply anyway", canTakeBack };
  }
  const text = canTakeBack ? `Applied to ${names(patched)} only.` : "";
  return { text, look: "changed", apply: `Apply to ${names(having("unpatched"))}`, canTakeBack };
}
