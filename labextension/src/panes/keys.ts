// The keyboard. One table serves the key handler and the help that lists the keys.
import type { Direction } from "../model/stepping";
import type { Store } from "../store";

interface Binding {
  /** The key that goes back and the key that goes on, or a single key. */
  keys: string[];
  does: string;
  act: (store: Store, direction: Direction, root: HTMLElement) => void;
}

export const BINDINGS: Binding[] = [
  { keys: ["←", "→"], does: "Previous or next event", act: (store, way) => store.step("event", way) },
  { keys: ["Shift ←", "Shift →"], does: "Previous or next module", act: (store, way) => store.step("module", way) },
  { keys: ["[", "]"], does: "Previous or next training step", act: (store, way) => store.step("step", way) },
  { keys: ["P", "N"], does: "Previous or next finding", act: (store, way) => store.step("finding", way) },
  {
    keys: [",", "."],
    does: "Previous or next event of the selected weight",
    act: (store, way) => store.followWeight(way),
  },
  {
    keys: ["Home", "End"],
    does: "First or last event",
    act: (store, way) =>
      store.jump({ ...store.cursor.value, position: way < 0 ? 0 : (store.rank.value?.count ?? 0) - 1 }),
  },
  {
    keys: ["↑", "↓"],
    does: "Previous or next rank",
    act: (store, way) => {
      const ranks = store.trace.ranks.filter((rank) => rank.count);
      store.switchRank(ranks[ranks.findIndex((rank) => rank.number === store.cursor.value.rank) + way]);
    },
  },
  { keys: ["Space"], does: "Play or pause", act: ({ playing }) => (playing.value = !playing.value) },
  { keys: ["W", "S"], does: "Zoom in or out (or Ctrl and the wheel)", act: (store, way) => store.zoom(1.5 ** way) },
  { keys: ["A", "D"], does: "Pan (or drag)", act: (store, way) => store.pan(0.15 * way) },
  { keys: ["0"], does: "Show the whole run", act: (store) => store.fit() },
  {
    keys: ["T"],
    does: "Axis in time or in event order",
    act: (store) => store.setMode(store.mode.value === "time" ? "order" : "time"),
  },
  {
    keys: ["/"],
    does: "Search the tree",
    act: (_, __, root) => root.querySelector<HTMLElement>("input[type=search]")?.focus(),
  },
];

const NAMES = new Map(Object.entries({ ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", " ": "Space" }));

export function press(store: Store, event: KeyboardEvent): void {
  const target = event.target as HTMLElement;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input[type=search], select")) return;
  const named = NAMES.get(event.key);
  const key = named
    ? `${event.shiftKey ? "Shift " : ""}${named}`
    : event.key.length === 1
      ? event.key.toUpperCase()
      : event.key;
  if (key === "Space" && target.matches("button, input, summary")) return;
  if ((key === "↑" || key === "↓") && target.matches(".list, .lanes, .findings")) return;
  const binding = BINDINGS.find(({ keys }) => keys.includes(key));
  if (!binding) return;
  event.preventDefault();
  event.stopPropagation();
  const root = event.currentTarget as HTMLElement;
  // The element that has the focus may be about to go, and the next key would then reach the notebook.
  if (target.closest(".card, .list, .labels, .stack")) root.focus({ preventScroll: true });
  binding.act(store, key === binding.keys[0] ? -1 : 1, root);
}
