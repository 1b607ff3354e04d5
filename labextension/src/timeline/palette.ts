// The theme's colours and font, read from the CSS variables in style/theme.css for what is drawn without CSS.

const COLOURS = [
  ...["page", "raised", "line", "text", "soft", "faint", "accent", "picked", "on-solid"],
  ...["error", "warning", "note", "error-wash", "warning-wash"],
  ...["gathered", "gathered-wash", "flight", "flight-wash", "prefetch", "prefetch-wash", "wait", "wait-wash"],
  ...["setup", "between", "forward", "backward", "optimizer", "forward-call", "backward-call"],
] as const;

export type Colour = (typeof COLOURS)[number];
export type Palette = Record<Colour, string> & { font: string };

export function readPalette(element: Element): Palette {
  const style = getComputedStyle(element);
  const colours = COLOURS.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]);
  return { ...Object.fromEntries(colours), font: style.getPropertyValue("--sans") };
}
