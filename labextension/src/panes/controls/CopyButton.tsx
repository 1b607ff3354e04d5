// A button that copies text, and shows whether that worked.
import { useSignal } from "@preact/signals";
import { copy } from "../../hosts/clipboard";
import { IconButton } from "./Icon";

export function CopyButton({ text, label = "Copy" }: { text: string; label?: string }) {
  const outcome = useSignal<"copy" | "check" | "warning">("copy");
  const onClick = async () => {
    outcome.value = await copy(text).then(
      () => "check" as const,
      () => "warning" as const,
    );
    setTimeout(() => (outcome.value = "copy"), 1500);
  };
  return <IconButton name={outcome.value} label={label} onClick={onClick} />;
}
