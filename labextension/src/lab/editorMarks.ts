// Underlines a finding's line in its cell's editor, and tells the finding on hover. The mark goes when the line is edited.
import type { Report } from "../hosts/notebook";
import type { Finding, Frame } from "../trace/schema";
import { cellOf, originOf } from "./cells";
import type { Editor, NotebookPanel } from "./jupyter";
import { lineNow } from "./lines";
import { borrow } from "./shared";

interface Mark {
  finding: Finding;
  site: Frame;
  /** The cell's text when it ran. */
  source: string;
}
type Span = Mark & { from: number; to: number };

// The few members of CodeMirror that are used here.
interface Text {
  line(number: number): { from: number; text: string };
  toString(): string;
}
interface View {
  state: { doc: Text };
}
interface ViewModule {
  Decoration: {
    mark(spec: object): { range(from: number, to: number): unknown };
    set(all: unknown[], sort: true): unknown;
  };
  EditorView: {
    decorations: { compute(from: ["doc"], make: (state: View["state"]) => unknown): unknown };
    baseTheme(rules: object): unknown;
  };
  hoverTooltip(source: (view: View, position: number) => object | null): unknown;
}
interface Compartment {
  of(extension: unknown): unknown;
  reconfigure(extension: unknown): unknown;
}

const underline = (colour: string) => ({
  textDecoration: `underline wavy ${colour} 1px`,
  textDecorationSkipInk: "none",
  textUnderlineOffset: "3px",
  background: `color-mix(in srgb, ${colour} 12%, transparent)`,
});
const THEME = {
  ".zeroscope-mark-error": underline("var(--jp-error-color1)"),
  ".zeroscope-mark-warning": underline("var(--jp-warn-color1)"),
  ".zeroscope-hover": {
    maxWidth: "520px",
    padding: "2px 10px",
    background: "var(--jp-layout-color1)",
    color: "var(--jp-ui-font-color1)",
    font: "13px / 1.4 var(--jp-ui-font-family)",
    "& > div": { margin: "6px 0" },
    "& .title": { fontWeight: "600" },
    "& .kind": { color: "var(--jp-ui-font-color2)", fontSize: "11px" },
    "& code, & .code": { font: "12px var(--jp-code-font-family)", whiteSpace: "pre-wrap" },
    "& .code": { padding: "4px 8px", background: "var(--jp-layout-color2)" },
  },
};

const reports = new Set<Report>();
const followed = new WeakSet<NotebookPanel>();
const compartments = new WeakMap<Editor, Compartment>();

function spansOf(marks: Mark[], text: Text): Span[] {
  return marks.flatMap((mark) => {
    const { line, edited } = lineNow(mark.source, mark.site.line, text.toString());
    const now = text.line(line + 1);
    const { column, end_column, text: ran } = mark.site;
    const expression = [...ran].slice(column, end_column).join("").trim();
    const indent = now.text.length - now.text.trimStart().length;
    // Most often it has gone into the block that mends it.
    const isMoved = indent !== ran.length - ran.trimStart().length;
    const at = expression ? now.text.indexOf(expression, column) : -1;
    const [from, to] = at < 0 ? [indent, now.text.trimEnd().length] : [at, at + expression.length];
    return edited || isMoved || from >= to ? [] : [{ ...mark, from: now.from + from, to: now.from + to }];
  });
}

/** Text from a trace only ever becomes text nodes. */
function hoverOf(findings: Finding[]): HTMLElement {
  const make = (tag: string, properties: object) => Object.assign(document.createElement(tag), properties);
  const box = make("div", { className: "zeroscope-hover" });
  for (const { title, label, advice, severity, kind } of findings) {
    const parts = {
      title,
      label,
      advice: advice[0]?.text,
      code: advice[0]?.code,
      kind: `zeroscope ${severity}[${kind}]`,
    };
    for (const [className, text] of Object.entries(parts).filter(([, text]) => text)) {
      const pieces = className === "code" ? [text] : text.split(/`([^`\n]+)`/);
      box
        .appendChild(make("div", { className }))
        .append(...pieces.map((piece, at) => (at % 2 ? make("code", { textContent: piece }) : piece)));
    }
  }
  return box;
}

async function show(editor: Editor, marks: Mark[]): Promise<void> {
  const { Decoration, EditorView, hoverTooltip } = await borrow<ViewModule>("@codemirror/view");
  const { Compartment } = await borrow<{ Compartment: new () => Compartment }>("@codemirror/state");
  const decoration = ({ finding, from, to }: Span) =>
    Decoration.mark({ class: `zeroscope-mark-${finding.severity === "error" ? "error" : "warning"}` }).range(from, to);
  const extension = [
    EditorView.decorations.compute(["doc"], ({ doc }) => Decoration.set(spansOf(marks, doc).map(decoration), true)),
    hoverTooltip(({ state }, position) => {
      const under = spansOf(marks, state.doc).filter(({ from, to }) => from <= position && position <= to);
      const findings = new Map(under.map(({ finding }) => [finding.title, finding]));
      const create = () => ({ dom: hoverOf([...findings.values()]) });
      return under.length ? { pos: under[0].from, end: under[0].to, create } : null;
    }),
  ];
  const compartment = compartments.get(editor) ?? new Compartment();
  if (compartments.has(editor)) editor.editor.dispatch({ effects: compartment.reconfigure(extension) });
  else editor.injectExtension([EditorView.baseTheme(THEME), compartment.of(extension)]);
  compartments.set(editor, compartment);
}

function refresh(panel: NotebookPanel): void {
  if (panel.isDisposed) return;
  const located = [...reports]
    .filter(({ element }) => originOf(element).panel === panel)
    .flatMap((report) =>
      report.document.verdict.findings.flatMap((finding) => {
        const { site } = finding;
        const cell = site && finding.severity !== "note" && cellOf(report, site)?.cell;
        return cell ? [{ cell, finding, site, source: report.document.sources.get(site.file) ?? "" }] : [];
      }),
    );
  for (const cell of panel.content.widgets) {
    const marks = located.filter((one) => one.cell === cell);
    if (marks.length || (cell.editor && compartments.has(cell.editor)))
      cell.ready.then(() => (cell.editor && !cell.isDisposed ? show(cell.editor, marks) : undefined));
  }
}

export function markFindings(report: Report): () => void {
  const { panel } = originOf(report.element);
  if (!panel) return () => {};
  // A cell that is moved gets a new editor.
  if (!followed.has(panel)) panel.content.model.cells.changed.connect(() => setTimeout(() => refresh(panel)));
  followed.add(panel);
  reports.add(report);
  refresh(panel);
  return () => {
    reports.delete(report);
    setTimeout(() => refresh(panel));
  };
}
