// What a run did not show. Several such things take a line each until they are opened, so that a finding stays in view.
import { useSignal } from "@preact/signals";
import { Icon } from "../controls/Icon";
import { Prose } from "../controls/Prose";

export function UnseenBanner({ sentences }: { sentences: string[] }) {
  const isOpen = useSignal(false);
  const items = sentences.map((sentence) => <Prose key={sentence} text={sentence.replace(/^Not seen: /, "")} />);
  return (
    <div class="banner warning unseen">
      <Icon name="warning" />
      <div>
        <b>Not seen:</b>{" "}
        {items.length === 1 ? (
          items
        ) : (
          <>
            <button
              type="button"
              class="link"
              aria-expanded={isOpen.value}
              onClick={() => (isOpen.value = !isOpen.value)}
            >
              {isOpen.value ? "Show less" : "Show in full"}
            </button>
            <ul class={isOpen.value ? undefined : "short"}>
              {items.map((item) => (
                <li key={item.key}>{item}</li>
              ))}
            </ul>
          </>
        )}
      </div>
    </div>
  );
}
