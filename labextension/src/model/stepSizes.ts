// A rank's learning rates and sizes of update, by step. zeroscope/report/charts.py computes the same for Python.
import { Kind, type StepSize } from "../trace/schema";
import type { Rank } from "./rank";

const MAX_OPTIMIZERS = 4;

export interface StepSeries {
  name: string;
  isRate: boolean;
  steps: number[];
  values: number[];
  positions: number[];
}

type Recorded = StepSize & { position: number };

function series(name: string, isRate: boolean, facts: Recorded[], value: (fact: Recorded) => number): StepSeries {
  const [steps, positions] = [facts.map(({ step }) => step), facts.map(({ position }) => position)];
  return { name, isRate, steps, positions, values: facts.map(value) };
}

function seriesOf(facts: Recorded[], whose: string): StepSeries[] {
  const groups = facts.reduce((most, { rates }) => Math.max(most, rates.length), 0);
  // Groups often differ only in their weight decay.
  const distinct = new Map<string, StepSeries>();
  for (let group = 0; group < groups; group++) {
    const own = facts.filter(({ rates }) => group < rates.length);
    const line = series(`${whose}learning rate of group ${group}`, true, own, ({ rates }) => rates[group]);
    const key = `${line.steps} ${line.values}`;
    if (!distinct.has(key)) distinct.set(key, line);
  }
  const rates = [...distinct.values()];
  if (rates.length === 1) rates[0].name = `${whose}learning rate`;
  const measured = facts.filter(({ size }) => size >= 0);
  return measured.length ? [...rates, series(`${whose}size of update`, false, measured, ({ size }) => size)] : rates;
}

export function stepSeries(rank: Rank): StepSeries[] {
  const byOptimizer = new Map<number, Recorded[]>();
  for (let position = 0; position < rank.count; position++) {
    const detail = rank.events.kind[position] === Kind.FACT ? rank.detail(position) : undefined;
    if (detail?.type !== "StepSize") continue;
    if (!byOptimizer.has(detail.optimizer)) byOptimizer.set(detail.optimizer, []);
    byOptimizer.get(detail.optimizer)?.push({ ...detail, position });
  }
  return [...byOptimizer]
    .slice(0, MAX_OPTIMIZERS)
    .flatMap(([number, facts]) => seriesOf(facts, byOptimizer.size > 1 ? `optimizer ${number + 1}: ` : ""));
}
