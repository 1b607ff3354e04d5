// Copying to the clipboard, with a sign that it worked.
import { useSignal } from "@preact/signals";
import { IconButton } from "./Icon";

export async function copy(text: string): Promise<void> {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A notebook served over plain HTTP, or shown in a frame, has no clipboard API.
    const fill = (event: ClipboardEvent) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
      event.stopPropagation();
    };
    document.addEventListener("copy", fill, true);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill, true);
    if (!copied) throw new Error("the browser does not let this page use the clipboard");
  }
}

export function CopyButton({ text }: { text: string }) {
  const outcome = useSignal<"copy" | "check" | "warning">("copy");
  const press = async () => {
    outcome.value = await copy(text).then(
      () => "check" as const,
      () => "warning" as const,
    );
    setTimeout(() => (outcome.value = "copy"), 1500);
  };
  return <IconButton name={outcome.value} label="Copy" onClick={press} />;
}
