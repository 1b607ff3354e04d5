// Follows the host's light or dark theme: JupyterLab, VS Code, Colab, or else the system.

/** Calls back now and at each change, until the function that it returns is called. */
export function watchTheme(onChange: (dark: boolean) => void): () => void {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const colab = document.documentElement.getAttribute("theme");
    if (vscodeThemeKind) onChange(!vscodeThemeKind.includes("light"));
    else if (jpThemeLight) onChange(jpThemeLight === "false");
    else onChange(colab ? colab === "dark" : system.matches);
  };
  const observer = new MutationObserver(update);
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  observer.observe(document.documentElement, { attributeFilter: ["theme"] });
  system.addEventListener("change", update);
  update();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", update);
  };
}
