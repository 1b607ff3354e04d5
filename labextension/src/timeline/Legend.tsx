// What the timeline's drawings mean.

const LEGEND = [
  ["partitioned", "Each rank keeps only its own slice of the weight"],
  ["in flight", "The slices are on their way"],
  ["prefetching", "The slices are on their way, ahead of need"],
  ["gathered", "This rank has the whole weight"],
  ["waiting", "This rank is blocked until the other ranks join"],
  ["use", "Code touches the weight in a way that is checked"],
  ["gradient", "Backward has given the weight a gradient"],
  ["update", "An optimizer step has applied it"],
];

export function Legend() {
  return (
    <ul class="legend" aria-label="Legend">
      {LEGEND.map(([name, meaning]) => (
        <li key={name} title={meaning}>
          <i data-look={name} />
          {name}
        </li>
      ))}
    </ul>
  );
}
