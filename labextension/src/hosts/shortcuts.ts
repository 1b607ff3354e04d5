// Keeps JupyterLab's plain keys from acting while the focus is in a viewer, where A would add a cell and D twice delete one.

const SHIELDED = "[data-zeroscope-keys]";

/** Lumino looks for its attribute at each key, so it is set for plain keys only, and Ctrl+S still saves. */
function shield({ target, ctrlKey, metaKey, altKey, key }: KeyboardEvent): void {
  if (!(target instanceof HTMLElement) || !target.matches(SHIELDED)) return;
  const editsText = /^[acvxyz]$/i.test(key);
  target.toggleAttribute("data-lm-suppress-shortcuts", !(ctrlKey || metaKey || altKey) || editsText);
}

export function shieldKeys(element: HTMLElement): void {
  element.dataset.zeroscopeKeys = "";
  window.addEventListener("keydown", shield, true);
}
