// The part of the panel that runs in the browser. It tells the kernel when the panel comes and goes, and it notices
// what the kernel cannot report: that the kernel is gone.
const SILENT_MILLISECONDS = 6000;

function render({ model, el }) {
  el.className += " zs-status zs-problem zs-silence";
  el.textContent = "The kernel does not answer. If it was restarted or shut down, the ranks have ended with it.";
  const panel = () => el.closest(".zeroscope-panel");
  const lose = () => panel()?.classList.add("zs-unreachable");
  let timer = setTimeout(lose, SILENT_MILLISECONDS);
  model.on("comm_live_update", lose);
  model.on("msg:custom", ({ reveal, pinned, answer }) => {
    panel()?.classList.remove("zs-unreachable");
    clearTimeout(timer);
    timer = setTimeout(lose, SILENT_MILLISECONDS);
    if (reveal) keepInView(panel());
    if (pinned && panel()?.contains(document.activeElement)) bringIntoView(panel());
    // Only where it was asked for, and only once the widget has been drawn.
    if (answer && panel()?.contains(document.activeElement)) {
      setTimeout(() => panel()?.querySelector(`.${answer}`)?.scrollIntoView({ block: "nearest" }), 100);
    }
  });
  const sendText = ({ key, target }) => {
    if (key === "Enter" && panel()?.contains(target) && target.matches(".widget-text input")) {
      target.dispatchEvent(new Event("change", { bubbles: true }));
    }
  };
  addEventListener("keydown", sendText, true);
  const sizes = new ResizeObserver(() => tellViewerOfRoom(panel()));
  // The panel's parts are put together some time after they are rendered.
  const attached = setInterval(() => {
    const tabs = panel()?.querySelector(".zs-tabs");
    if (!tabs) return;
    sizes.observe(tabs);
    clearInterval(attached);
  }, 100);
  model.send({ shown: true });
  return () => {
    clearInterval(attached);
    sizes.disconnect();
    removeEventListener("keydown", sendText, true);
    clearTimeout(timer);
    model.send({ shown: false });
  };
}

// The timeline takes the height that the controls leave of the window.
function tellViewerOfRoom(panel) {
  const tabs = panel?.querySelector(".zs-tabs");
  const height = tabs?.getBoundingClientRect().bottom - panel?.getBoundingClientRect().top;
  if (height) panel.style.setProperty("--zs-controls", `${height}px`);
}

// Pins are read with the timeline, so they need the whole window.
function bringIntoView(panel) {
  if (panel.querySelector(".zs-pins")?.offsetParent) panel.scrollIntoView({ block: "start" });
  else panel.querySelector(".zs-tabs")?.scrollIntoView({ block: "nearest" });
}

// The notebook follows the next cell, which the viewer pushes down as it loads. So this lasts until the user moves.
function keepInView(panel) {
  const cell = panel?.closest(".jp-OutputArea");
  if (!cell) return;
  const observer = new ResizeObserver(() => bringIntoView(panel));
  const stop = () => observer.disconnect();
  observer.observe(cell);
  setTimeout(stop, 4000);
  for (const name of ["wheel", "keydown", "pointerdown"]) addEventListener(name, stop, { capture: true, once: true });
}

export default { render };
