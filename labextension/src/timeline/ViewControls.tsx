// The buttons that choose the timeline's lanes, axis and zoom.
import { useStore } from "../panes/context";
import { IconButton } from "../panes/controls/Icon";

export function ViewControls() {
  const store = useStore();
  const foldable = store.trace.lanes.length < store.trace.ranks.length;
  return (
    <div class="controls view">
      {foldable && (
        <label title="Show ranks that did the same things in one lane">
          <input
            type="checkbox"
            checked={store.ranksFolded.value}
            onChange={() => (store.ranksFolded.value = !store.ranksFolded.value)}
          />
          Fold ranks
        </label>
      )}
      <span class="segments">
        {(["order", "time"] as const).map((mode) => (
          <button type="button" key={mode} aria-pressed={store.mode.value === mode} onClick={() => store.setMode(mode)}>
            {mode === "order" ? "Order" : "Time"}
          </button>
        ))}
      </span>
      <span class="group">
        <IconButton name="minus" label="Zoom out (S)" onClick={() => store.zoom(2)} />
        <IconButton name="plus" label="Zoom in (W)" onClick={() => store.zoom(0.5)} />
        <IconButton name="fit" label="Show the whole run (0)" onClick={() => store.fit()} />
      </span>
    </div>
  );
}
