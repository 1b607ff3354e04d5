// Small drawings. Each state and severity has a shape of its own, so that none is told by colour alone.
import type { DisplayState } from "../../model/text/displayState";
import type { Severity } from "../../trace/schema";

const RING = "M8 3a5 5 0 1 0 0 10A5 5 0 0 0 8 3z";
const DISC = "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13z";

/** The stroked part, the filled part, and a sign cut out of the filled part. */
const PATHS = {
  right: ["m6 4 4 4-4 4"],
  down: ["m4 6 4 4 4-4"],
  back: ["m10 3.5-4.5 4.5 4.5 4.5"],
  forth: ["m6 3.5 4.5 4.5-4.5 4.5"],
  first: ["M4 3.5v9m8-9L7.5 8l4.5 4.5"],
  last: ["M12 3.5v9m-8-9L8.5 8 4 12.5"],
  play: ["", "M5 3v10l8-5z"],
  pause: ["", "M4 3h3v10H4zm5 0h3v10H9z"],
  plus: ["M8 3.5v9M3.5 8h9"],
  minus: ["M3.5 8h9"],
  fit: ["M2 3.5v9m12-9v9M4.5 8h7M6.5 6l-2 2 2 2m3-4 2 2-2 2"],
  share: ["M8 10V2.5M5 5l3-3 3 3M3 9v4.5h10V9"],
  keys: ["M1.5 4h13v8h-13zM5 9.5h6M4.5 6.7h.1m2.2 0h.1m2.3 0h.1m2.2 0h.1"],
  copy: ["M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3"],
  check: ["m3.5 8.5 3 3 6-7"],
  away: ["M7 3.5H3.5v9h9V9M9.5 3h3.5v3.5M13 3 7.5 8.5"],
  error: ["", DISC, "m5.7 5.7 4.6 4.6m0-4.6-4.6 4.6"],
  warning: ["", "M8 1.3 15.3 14H.7z", "M8 6v3.5m0 2.3v.1"],
  note: ["", DISC, "M8 7.5v4M8 4.9V5"],
  clean: ["", DISC, "m5 8.2 2 2 4-4.4"],
  absent: ["M5.5 8h5"],
  partitioned: [RING],
  sharded: [`${RING}M8 3v10`],
  "in flight": [RING, "M8 3a5 5 0 0 0 0 10z"],
  prefetching: [RING, "M3 8a5 5 0 0 0 10 0z"],
  gathered: [RING, RING],
  whole: ["M4 4h8v8H4z", "M4 4h8v8H4z"],
  logo: ["M8 1.75a6.25 6.25 0 1 0 0 12.5 6.25 6.25 0 0 0 0-12.5z", "M8 8V3.5A4.5 4.5 0 0 1 12.5 8z"],
} satisfies Record<DisplayState | Severity, string[]> & Record<string, string[]>;

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  const [stroke, fill, sign] = Object.hasOwn(PATHS, name) ? PATHS[name] : PATHS.note;
  return (
    <svg class="icon" data-icon={name} viewBox="0 0 16 16" aria-hidden="true">
      {fill && <path d={fill} fill="currentColor" />}
      {stroke && <path d={stroke} stroke="currentColor" />}
      {sign && <path d={sign} stroke="var(--on-solid)" />}
    </svg>
  );
}

export function IconButton({ name, label, onClick }: { name: IconName; label: string; onClick: () => void }) {
  return (
    <button type="button" class="square" title={label} aria-label={label} onClick={onClick}>
      <Icon name={name} />
    </button>
  );
}
