// The keyboard. One table serves the key handler and the help that lists the keys.
import type { Direction } from "../model/stepping";
import type { Store } from "../store";

interface Binding {
  /** The key that goes back and the key that goes on, or a single key. */
  keys: string[];
  description: string;
  run: (store: Store, direction: Direction, root: HTMLElement) => void;
}

export const KEY_BINDINGS: Binding[] = [
  {
    keys: ["←", "→"],
    description: "Previous or next event",
    run: (store, direction) => store.step("event", direction),
  },
  {
    keys: ["Shift ←", "Shift →"],
    description: "Previous or next module",
    run: (store, direction) => store.step("module", direction),
  },
  {
    keys: ["[", "]"],
    description: "Previous or next training step",
    run: (store, direction) => store.step("step", direction),
  },
  {
    keys: ["P", "N"],
    description: "Previous or next finding",
    run: (store, direction) => store.step("finding", direction),
  },
  {
    keys: [",", "."],
    description: "Previous or next event of the selected weight",
    run: (store, direction) => store.stepWeight(direction),
  },
  {
    keys: ["Home", "End"],
    description: "First or last event",
    run: (store, direction) =>
      store.jump({ ...store.cursor.value, position: direction < 0 ? 0 : (store.rank.value?.count ?? 0) - 1 }),
  },
  {
    keys: ["↑", "↓"],
    description: "Previous or next rank",
    run: (store, direction) => {
      const ranks = store.trace.ranks.filter((rank) => rank.count);
      store.switchRank(ranks[ranks.findIndex((rank) => rank.number === store.cursor.value.rank) + direction]);
    },
  },
  { keys: ["Space"], description: "Play or pause", run: ({ playing }) => (playing.value = !playing.value) },
  {
    keys: ["W", "S"],
    description: "Zoom in or out (or Ctrl and the wheel)",
    run: (store, direction) => store.zoom(1.5 ** direction),
  },
  { keys: ["A", "D"], description: "Pan (or drag)", run: (store, direction) => store.pan(0.15 * direction) },
  { keys: ["0"], description: "Show the whole run", run: (store) => store.fit() },
  {
    keys: ["T"],
    description: "Axis in time or in event order",
    run: (store) => store.setMode(store.mode.value === "time" ? "order" : "time"),
  },
  {
    keys: ["/"],
    description: "Search the tree",
    run: ({ tab }, _, root) => {
      const search = () => root.querySelector<HTMLInputElement>("input[type=search]");
      if (!search()) tab.value = "modules";
      queueMicrotask(() => {
        search()?.focus();
        search()?.select();
      });
    },
  },
  {
    keys: ["Shift Enter", "Enter"],
    description: "Previous or next match of the search",
    run: (store, direction) => store.selectMatch(direction),
  },
];

const KEY_LABELS = new Map(
  Object.entries({ ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", " ": "Space", Enter: "Enter" }),
);

export function handleKey(store: Store, event: KeyboardEvent): void {
  const target = event.target as HTMLElement;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input[type=search]")) return;
  const named = KEY_LABELS.get(event.key);
  const key = named
    ? `${event.shiftKey ? "Shift " : ""}${named}`
    : event.key.length === 1
      ? event.key.toUpperCase()
      : event.key;
  if (/Space|Enter/.test(key) && target.matches("button, input, select, summary")) return;
  if ((key === "↑" || key === "↓") && target.matches(".list, .lanes, .findings, select")) return;
  const binding = KEY_BINDINGS.find(({ keys }) => keys.includes(key));
  if (!binding) return;
  event.preventDefault();
  event.stopPropagation();
  binding.run(store, key === binding.keys[0] ? -1 : 1, event.currentTarget as HTMLElement);
}

/** When the control that has the focus goes, the browser gives the keys to the page. This gives them to the viewer. */
export function keepFocus({ target, currentTarget }: FocusEvent): void {
  const [control, root] = [target, currentTarget] as HTMLElement[];
  if (control === root) return;
  const observer = new MutationObserver(() => {
    if ((root.getRootNode() as ShadowRoot).activeElement === control) return;
    observer.disconnect();
    if (!control.isConnected && document.activeElement === document.body) root.focus({ preventScroll: true });
  });
  observer.observe(root, { childList: true, subtree: true });
}
