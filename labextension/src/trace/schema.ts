// Written by `python labextension/schema.py` from the structs in zeroscope/trace. Do not edit.

export const FORMAT = "zeroscope-trace" as const;

export const VERSION = 3 as const;

export const Kind = {"STATE": 1, "ENTER": 2, "EXIT": 3, "PHASE": 4, "COLLECTIVE": 5, "WAIT": 6, "DONE": 7, "USE": 8, "FACT": 9} as const;

export const LIMITS = {"TEXT_BYTES": 268435456, "VALUES": 16000000, "NESTING": 32, "EVENTS": 40000000, "RANKS": 65536} as const;

export type Ending = "finished" | "failed" | "deadlock" | "hang" | "timeout" | "interrupted" | "unknown" | "paused";

export type Outcome = "equal" | "different" | "inconclusive";

export type Quantity = "weight" | "buffer" | "input" | "output" | "gradient" | "update" | "printed" | "saved" | "ending" | "schedule";

export interface Frame {
  file: string;
  line: number;
  function: string;
  user: boolean;
  text: string;
  column: number;
  end_column: number;
  module: string;
}

export interface Moment {
  rank: number;
  position: number;
}

export type FindingCause = "" | "not_gathered" | "forward_called_directly" | "alias_of_placeholder" | "no_hooks_yet" | "prefetch_unfinished" | "stored_reference" | "hooks_did_not_hold" | "other_modules_weight" | "released_inside_block" | "inside_optimizer_step" | "block_ended" | "outside_engine_forward" | "summoned_on_rank_0_only" | "stored_fsdp1_parameter" | "made_from_shard" | "other_fsdp1_unit" | "outside_fsdp1_wrapper" | "entered_by_other_method" | "outside_fsdp2_forward" | "fsdp2_unit_not_called" | "transformers_loader" | "reparametrized_while_partitioned" | "no_hooks" | "called_before_initialize" | "not_a_submodule" | "engine_below_stage_3" | "never_given_to_engine" | "not_yet_released" | "single_rank" | "persistent" | "prefetched" | "within_reuse_distance" | "kept_by_sharding_strategy" | "size_of_placeholder" | "size_of_flat_shard" | "release_stores_nothing" | "transformers_unaware_of_zero" | "partitioned_during_construction" | "write_to_old_gather" | "writer_is_not_modifier_rank" | "overwritten_by_master_copy" | "no_modifier_rank" | "write_during_forward" | "partition_not_told" | "write_to_resident_copy" | "foreign_optimizer" | "flat_parameter_repointed" | "summon_written_on_some_ranks" | "reshard_stores_nothing" | "no_writeback" | "gathered_memory_freed" | "alias_from_before_partitioning" | "alias_of_old_gather" | "root_unit_still_gathered" | "state_dict_gathers_nothing" | "copy_gathers_nothing" | "optimizer_shard_saved" | "dtensor_shard_saved" | "dtensor_given_to_safetensors" | "autotp_slice_saved" | "local_experts_saved" | "saved_without_fsdp1_wrapper" | "frozen_and_recomputed" | "output_hides_tensors" | "used_outside_modules" | "tensor_not_returned" | "tied_by_memory_only" | "untied_by_to_empty" | "unknown_to_engine" | "optimizer_holds_old" | "tie_split_across_units" | "set_on_wrapper" | "added_after_wrapping" | "never_released" | "module_not_registered" | "single_unit" | "outside_units" | "loaded_before_request" | "request_unmet" | "other_system_took_model" | "no_communication" | "no_process_group" | "settings_exceed_model" | "stage_not_set" | "group_of_one" | "mostly_persistent" | "prefetch_order_dropped" | "gathered_for_each_token" | "timeout_caught" | "repair_on_some_ranks" | "extra_collective" | "metric_on_some_ranks" | "different_weights" | "different_collectives" | "collective_not_joined" | "different_module_order" | "different_backward_graphs" | "waiting_in_different_places" | "code_expects_full_width" | "layer_expects_slice" | "layer_expects_full_width" | "sliced_by_hand" | "plan_entry_unmatched" | "dtensor_mixed_with_tensor" | "flat_partition" | "shapes_differ" | "buffer_from_own_batches" | "loaded_on_some_ranks" | "load_not_sent" | "loaded_different_values" | "hybrid_shard_of_one" | "unfrozen_after_wrapping" | "outside_wrapped_model" | "tp_replicas_unsynchronised" | "tp_gradients_differ" | "ddp_wrapper_bypassed" | "gradients_not_averaged" | "changed_on_some_ranks" | "replicas_started_apart" | "changed_after_initialize" | "gradient_moved" | "gradient_consumed" | "gradient_not_reduced_yet" | "gradient_is_a_shard" | "step_uses_other_copy" | "gradient_still_scaled" | "ddp_waits_for_unused_weight" | "clear_misses_partitions" | "other_engines_backward" | "cleared_during_accumulation" | "accumulated_twice" | "clipped_during_accumulation" | "collective_cuts_gradient" | "reduction_has_no_backward" | "sum_over_ranks_then_averaged" | "weight_in_several_backwards" | "checkpoint_hides_use" | "weight_used_outside_forward" | "second_backward_of_forward" | "frozen_when_optimizer_built" | "optimizer_holds_gathered_copies" | "optimizer_holds_other_tensors" | "no_gradients_at_step" | "client_optimizer_stepped" | "engine_never_stepped" | "accumulation_never_ended" | "frozen_at_initialize" | "schedule_ended_early" | "update_below_spacing" | "rounded_frequencies" | "rounded_angles" | "rounded_whole_numbers" | "rounding_magnified" | "imaginary_part_dropped" | "counter_in_narrow_float" | "skipped_by_from_pretrained" | "rank_loaded_nothing" | "tie_undone" | "non_persistent_buffer" | "key_missing" | "key_has_other_prefix" | "keys_named_otherwise" | "state_dict_is_nested" | "state_dict_is_empty" | "no_key_matches" | "never_written" | "optimizer_had_no_state" | "state_loaded_into_copy" | "settings_not_put_back" | "loader_not_split" | "stream_not_split" | "same_part" | "same_picks" | "batch_not_cut" | "stride_too_short" | "workers_not_split" | "sampler_seeds_differ" | "parts_overlap" | "subsets_differ" | "split_twice" | "too_many_parts" | "epoch_not_set" | "shuffle_reseeded" | "same_random_state" | "slices_need_one_batch" | "first_difference" | "peak_exceeds_gpu" | "fragmented" | "ranks_divide_by_own_counts" | "global_count_then_averaged" | "loss_divided_by_ranks" | "loss_multiplied_by_ranks" | "sum_then_averaged" | "gradients_added" | "gradients_divided_again" | "gradient_scaled" | "some_gradients_scaled" | "scheduler_moves_for_each_rank" | "schedule_too_short" | "schedule_too_long" | "breaks_gpu_rule" | "weights_not_restored" | "optimizer_not_restored" | "step_count_not_restored" | "schedule_not_restored" | "data_position_not_restored" | "exception" | "attribute_hidden_by_wrapper" | "nested_gather" | "refused_by_library" | "input_of_other_dtype" | "unit_of_several_dtypes" | "unit_partly_frozen" | "fatal_signal" | "exit_status" | "stopped_by_signal" | "hang" | "rank_slow" | "rank_silent" | "late_for_timeout" | "late_for_failure" | "repair_failed" | "out_of_memory" | "killed" | "exited_early" | "vanished" | "silent_while_others_wait" | "all_in_one_collective" | "ended_from_outside" | "ended_while_busy";

export interface Difference {
  quantity: Quantity;
  rank: number;
  step: number;
  sharded: string;
  unsharded: string;
  model: string;
  module: string;
  name: string;
  file: string;
  measure: string;
  site: Frame | null;
  moment: Moment | null;
  on_one_rank: boolean;
  cause: FindingCause;
}

export interface Verification {
  outcome: Outcome;
  summary: string;
  first: Difference | null;
  printed: Difference | null;
  not_finite: Difference | null;
  schedule: Difference | null;
  against: string;
}

export type FixOutcome = "proven" | "runs clean" | "declined" | "nothing to fix";

export interface Hunk {
  file: string;
  line: number;
  old: string;
  new: string;
}

export interface Patch {
  outcome: FixOutcome;
  titles: string[];
  hunks: Hunk[];
  shown: string[];
  not_shown: string[];
}

export interface Dry {
  gpu_memory: number;
  steps: number;
  cpu_kernels: boolean;
  card: string;
  capability: number[];
}

export type Effect = "write" | "removal" | "request" | "connection" | "upload" | "tracker" | "signal" | "child";

export interface HeldBack {
  effect: Effect;
  target: string;
}

export interface Cut {
  what: string;
  true: number;
  used: number;
}

export interface ShrunkModel {
  class_name: string;
  true_numel: number;
  numel: number;
  widths: Cut[];
  depths: Cut[];
}

export type LoopEnd = "all seen" | "budget" | "asked";

export interface EndedLoop {
  site: Frame;
  steps: number;
  why: LoopEnd;
}

export type ResumeOutcome = "not tried" | "starts over" | "no step" | "compared";

export type Restored = "weights" | "optimizer state" | "step count" | "learning rate" | "batches" | "shuffling" | "random state";

export interface ResumeDifference {
  what: Restored;
  ranks: number[];
  subject: string;
  went_on: string;
  resumed: string;
  model: string;
  names: string[];
}

export type Severity = "error" | "warning" | "note";

export interface Place {
  label: string;
  text: string;
  frame: Frame | null;
  moment: Moment | null;
}

export interface Side {
  ranks: number[];
  text: string;
  stack: Frame[];
  moment: Moment | null;
}

export interface Advice {
  text: string;
  code: string;
  hunks: Hunk[];
}

export interface Finding {
  kind: string;
  severity: Severity;
  title: string;
  ranks: number[];
  model: string | null;
  parameters: string[];
  site: Frame | null;
  stack: Frame[];
  label: string;
  why: string;
  places: Place[];
  sides: Side[];
  advice: Advice[];
  step: number;
  count: number;
  moments: Moment[];
  parameter_ids: number[];
  repaired: boolean;
  cause: FindingCause;
  times: number;
  minor: boolean;
}

export interface Resume {
  outcome: ResumeOutcome;
  step: number;
  steps_compared: number;
  checkpoint: string;
  saved_at: Frame | null;
  loaded_at: Frame | null;
  differences: ResumeDifference[];
  findings: Finding[];
  unseen: string[];
  under_trainer: boolean;
}

export interface Rehearsal {
  shrunk: ShrunkModel[];
  cuts: Cut[];
  ended_loops: EndedLoop[];
  taken_early: Frame[];
  passed_over: Frame[];
  resume: Resume;
  never_ran: Frame[];
  limit: string;
}

export interface Source {
  size: number;
  digest: number;
  whole: number;
  subset_size: number;
  subset: number;
  bare: boolean;
}

export interface Outside {
  source: Source;
  unnumbered: number[];
  ended_by: string;
}

export interface StepRange {
  first: number;
  last: number;
}

export interface Light {
  steps: StepRange[];
  dropped: StepRange[];
}

export interface About {
  run_id: string;
  world_size: number;
  ending: Ending;
  command: string;
  device: string;
  started: number;
  seconds: number;
  strict: boolean;
  ignore: string[];
  keep_going: boolean;
  checksums: boolean;
  versions: string[][];
  remarks: string[];
  verification: Verification | null;
  patch: Patch | null;
  dry: Dry | null;
  held_back: HeldBack[];
  rehearsal: Rehearsal | null;
  outside: Outside | null;
  light: Light | null;
}

export interface Parts {
  parameters: number;
  gathered: number;
  gradients: number;
  optimizer: number;
  activations: number;
  buffers: number;
}

export type Phase = "setup" | "forward" | "backward" | "optimizer" | "between";

export type Part = "parameters" | "gathered" | "gradients" | "optimizer" | "activations" | "buffers";

export interface Largest {
  part: Part;
  count: number;
  nbytes: number;
  shape: number[];
  dtype: string;
  module: string;
  site: Frame | null;
}

export interface Traffic {
  first_step: number;
  last_step: number;
  operation: string;
  calls: number;
  nbytes: number;
}

export interface Sample {
  time: number;
  phase: Phase;
  device: Parts;
  host: Parts;
  in_layers: number;
}

export type Fit = "" | "fits" | "tight" | "does not fit";

export interface MemoryAccount {
  headline: string;
  peak_bytes: number;
  parts: Parts;
  host_peak_bytes: number;
  host_parts: Parts;
  gpu_memory: number | null;
  fits: boolean | null;
  step: number;
  phase: Phase;
  time: number;
  module: string;
  site: Frame | null;
  largest: Largest[];
  traffic: Traffic[];
  left_out: string;
  samples: Sample[];
  outcome: Fit;
  reserved_bytes: number | null;
  overhead_bytes: number;
  batch: number[];
}

export type JobStage = "build" | "train" | "evaluate" | "save" | "resume" | "export";

export type CheckResult = "passed" | "failed" | "not reached";

export interface Check {
  stage: JobStage;
  result: CheckResult;
  detail: string;
}

export interface Checklist {
  checks: Check[];
  changes: string[][];
  never_ran: Frame[];
  more_never_ran: number;
}

export interface Verdict {
  analyser: string;
  findings: Finding[];
  ignored: Finding[];
  watched: string[];
  unseen: string[];
  failed: boolean;
  sentences: string[];
  checked: boolean;
  stopped: boolean;
  memory: MemoryAccount | null;
  checklist: Checklist | null;
}

export interface Model {
  label: string;
}

export interface Module {
  model: number;
  path: string;
  class_name: string;
  parent: number;
}

export type System = "plain" | "zero3" | "fsdp1" | "fsdp2" | "dtensor" | "replicated" | "autotp" | "experts";

export interface Parameter {
  key: string;
  model: number;
  names: string[];
  owners: number[];
  shape: number[];
  dtype: string;
  itemsize: number;
  system: System;
  shards: number;
  trainable: boolean;
  persistent: boolean;
  offload: string;
  placement: string;
  gathered_shards: number;
  replaced: boolean;
  unit: number;
}

export interface Group {
  name: string;
  ranks: number[];
}

export interface Stack {
  frames: number[];
  parent: number;
}

export type State = "partitioned" | "in flight" | "gathered";

export type Cause = "none" | "creation" | "zero.Init" | "deepspeed.initialize" | "fully_shard" | "FullyShardedDataParallel" | "summon_full_params" | "parallelize_module" | "forward hook" | "backward hook" | "prefetch" | "GatheredParameters" | "external parameter" | "optimizer step" | "checkpoint" | "explicit call" | "--keep-going";

export interface Change {
  type: "Change";
  state: State;
  cause: Cause;
  module: number;
}

export interface Call {
  type: "Call";
  shapes: number[][];
  backward: boolean;
  raised: boolean;
}

export interface PhaseChange {
  type: "PhaseChange";
  phase: Phase;
}

export type Purpose = "" | "creation" | "weights" | "gradients" | "order check" | "unit check" | "light";

export interface Collective {
  type: "Collective";
  group: number;
  operation: string;
  numel: number;
  dtype: string;
  nbytes: number;
  root: number;
  parameters: number[];
  module: number;
  purpose: Purpose;
  handling: string;
  timeout: number;
  own_timeout: boolean;
  raised: boolean;
}

export type Access = "read" | "write" | "shape" | "ask" | "save" | "copy" | "backward" | "mix";

export type Guard = "none" | "hook" | "context" | "manual";

export type Route = "direct" | "alias" | "empty alias" | "empty copy" | "released alias" | "stale alias";

export type Reading = "" | "taken" | "paired" | "tested" | "shown";

export type Excuse = "" | "combined" | "fitted" | "compared" | "asserted";

export interface Use {
  type: "Use";
  access: Access;
  operator: string;
  state: State;
  guard: Guard;
  route: Route;
  seen: number[];
  operands: number[][];
  module: number;
  phase: Phase;
  engine: boolean;
  engine_forward: boolean;
  needs_grad: boolean;
  whole: boolean;
  shared: boolean;
  gathered_by: Cause;
  gathered_stack: number;
  released_by: Cause;
  released_stack: number;
  origin_stack: number;
  opaque: string;
  allowed: boolean;
  repaired: boolean;
  interrupted: boolean;
  reading: Reading;
  reaches: number[];
  copied_by: string;
  named_by: number;
  method: string;
  excuse: Excuse;
  taken_stack: number;
}

export interface Resaved {
  type: "Resaved";
}

export interface GatherContext {
  type: "GatherContext";
  parameters: number[];
  entering: boolean;
  modifier_rank: number | null;
  raised: boolean;
  by: Cause;
}

export type Fate = "kept" | "dropped" | "used" | "gathered again" | "overwritten" | "loaded";

export interface WriteFate {
  type: "WriteFate";
  fate: Fate;
  cause: Cause;
}

export type EngineName = "DeepSpeed" | "FSDP1" | "FSDP2" | "DDP" | "tensor parallel";

export interface Engine {
  type: "Engine";
  name: EngineName;
  module: number;
  stage: number;
  config: string;
}

export interface Replacement {
  type: "Replacement";
  module: number;
  attribute: string;
  holder: string;
  holder_stack: number;
  by: string;
  untied: boolean;
  allowed: boolean;
  added: boolean;
}

export type Reason = "never released" | "outside every unit" | "outside the model" | "one unit" | "loaded before ZeRO-3 was asked for" | "asked for";

export interface Unsharded {
  type: "Unsharded";
  parameters: number[];
  reason: Reason;
  system: string;
  by: string;
}

export interface Replica {
  type: "Replica";
  group: number;
  shape: number[];
  step: number;
  digest: string;
  unreduced: boolean;
}

export interface BeforeSharding {
  type: "BeforeSharding";
  group: number;
  digest: string;
}

export interface LoadedValues {
  type: "LoadedValues";
  parameters: number[];
  digests: string[];
  changed: number[];
  events_ago: number;
  allowed: boolean;
}

export interface Gradients {
  type: "Gradients";
  parameters: number[];
}

export interface Update {
  type: "Update";
  parameters: number[];
  skipped: boolean;
}

export interface StepSize {
  type: "StepSize";
  optimizer: number;
  step: number;
  rates: number[];
  size: number;
  driven: number;
  changed: number;
}

export interface Movement {
  type: "Movement";
  optimizer: number;
  class_name: string;
  dtype: string;
  moved: number[];
  idle: number[];
  stuck: number[];
  plain: boolean;
  cast_stack: number;
  allowed: boolean;
}

export type Caster = "" | "module" | "FSDP1" | "engine" | "engine's setting" | "zero.Init";

export type Harm = "frequencies" | "angles" | "whole numbers" | "cancellation" | "imaginary" | "count stopped" | "count will stop";

export interface Rounded {
  type: "Rounded";
  module: number;
  name: string;
  dtype: string;
  by: Caster;
  harm: Harm;
  operator: string;
  use_stack: number;
  error: number;
  allowed: boolean;
}

export interface CutGradient {
  type: "CutGradient";
  group: number;
  operation: string;
  use_stack: number;
  reduction: string;
  digest: string;
  raised: boolean;
  allowed: boolean;
}

export interface ReadyTwice {
  type: "ReadyTwice";
  module: number;
  parameters: number[];
  reentrant: boolean;
  checkpoint_stack: number;
  checkpoints: number;
  earlier_backward: boolean;
}

export interface HiddenAttribute {
  type: "HiddenAttribute";
  module: number;
  attribute: string;
  wrapper: string;
}

export interface InputDtype {
  type: "InputDtype";
  module: number;
  given: string;
  weights: string;
  from_caller: boolean;
  cast_stack: number;
}

export interface UnlikeWeights {
  type: "UnlikeWeights";
  module: number;
  parameters: number[];
  odd: string;
  usual: string;
  by_training: boolean;
}

export interface SchedulerStep {
  type: "SchedulerStep";
  by_engine: boolean;
  allowed: boolean;
}

export interface SyncedLog {
  type: "SyncedLog";
  name: string;
}

export interface RunningBuffer {
  type: "RunningBuffer";
  module: number;
  name: string;
  digest: string;
  use_stack: number;
  allowed: boolean;
}

export type Intent = "" | "test" | "read" | "measure" | "edit" | "clip" | "clear" | "average" | "step";

export type Gradient = "whole" | "moved" | "consumed" | "not reduced" | "part" | "copy" | "scaled" | "kept" | "accumulated";

export interface GradientUse {
  type: "GradientUse";
  intent: Intent;
  state: Gradient;
  operator: string;
  parameters: number[];
  step_stack: number;
  backward_stack: number;
  allowed: boolean;
  limit: number;
  result_used: boolean;
}

export type Obstacle = "frozen" | "temporary" | "other tensors" | "no gradients" | "client stepped" | "no step" | "no boundary";

export interface Untrained {
  type: "Untrained";
  parameters: number[];
  obstacle: Obstacle;
  optimizer: string;
  built_stack: number;
  allowed: boolean;
}

export interface FlatStep {
  type: "FlatStep";
  parameters: number[];
  optimizer: string;
  operator: string;
  by_shape: boolean;
  allowed: boolean;
}

export interface Inputs {
  type: "Inputs";
  turn: number;
  digests: number[];
  shape: number[];
  rows: number[];
  view: boolean;
  patterned: boolean;
  allowed: boolean;
}

export interface Draw {
  type: "Draw";
  turn: number;
  operator: string;
  digest: number;
  shape: number[];
  like: boolean;
  inside: boolean;
  allowed: boolean;
}

export interface Split {
  by: string;
  parts: number;
  part: number;
  seed: number;
  deals: boolean;
}

export interface Epoch {
  type: "Epoch";
  number: number;
  source: Source;
  sampler: number;
  splits: Split[];
  shuffled: boolean;
  replacement: boolean;
  workers: number;
  batch_size: number;
  indices: number[];
  batches: number[][];
  fetched: number;
  backwards: number;
  ended: boolean;
  weights: number;
  sampler_stack: number;
  loader_stack: number;
  allowed: boolean;
}

export interface Bypass {
  type: "Bypass";
  module: number;
}

export interface Plan {
  type: "Plan";
  module: number;
  matched: string[];
  unmatched: string[];
}

export type Missed = "" | "no key";

export interface Unwritten {
  type: "Unwritten";
  module: number;
  name: string;
  by: string;
  operator: string;
  use_stack: number;
  buffer: boolean;
  saved: boolean;
  partly: boolean;
  twin: string;
  loader: string;
  load_stack: number;
  missed: Missed;
  stray_key: string;
  integer: boolean;
  allowed: boolean;
}

export interface Load {
  type: "Load";
  module: number;
  by: string;
}

export interface UnmatchedKeys {
  type: "UnmatchedKeys";
  module: number;
  parameters: number[];
  by: string;
  matched: number;
  unused: number;
  renamed: number;
  key: string;
  name: string;
  by_wrappers: boolean;
  nested: string;
  direct: boolean;
  allowed: boolean;
}

export type Lost = "not asked for" | "copy" | "settings";

export interface Unrestored {
  type: "Unrestored";
  optimizer: string;
  parameters: number[];
  lost: Lost;
  names: string[];
  step_stack: number;
  allowed: boolean;
}

export type Held = "" | "nothing empty" | "zero" | "empty tensor";

export interface Raised {
  type: "Raised";
  type_name: string;
  message: string;
  module: number;
  in_collective: boolean;
  out_of_memory: boolean;
  needs_gpu: string;
  operator: string;
  held: Held;
  stopped_by_trial: string;
}

export type GpuRule = "one device" | "one GPU" | "NumPy on the host" | "collective on the GPU" | "a backend for the host" | "weights on the GPU" | "a GPU for each rank" | "contiguous" | "crossing sends are batched" | "safe to autocast" | "an attention kernel is allowed";

export type Holder = "" | "weight" | "buffer" | "attribute" | "variable";

export interface Refusal {
  type: "Refusal";
  rule: GpuRule;
  message: string;
  operator: string;
  name: string;
  holder: Holder;
  shape: number[];
  device: string;
  origin_stack: number;
  other_device: string;
  other_stack: number;
}

export interface Variable {
  depth: number;
  name: string;
  value: string;
}

export interface Snapshot {
  events_ago: number;
  lines: number[];
  changes: Variable[];
}

export interface Stall {
  type: "Stall";
  snapshots: Snapshot[];
}

export interface LightCall {
  type: "LightCall";
}

export interface Sighting {
  type: "Sighting";
  module_class: string;
  seconds: number;
  moved: boolean;
  ran: boolean;
  stopped: boolean;
}

export interface Checksum {
  type: "Checksum";
  module: number;
  norm: number;
  projection: number;
  dtype: string;
  finite: boolean;
  gradient: boolean;
  part: number;
}

export interface Memory {
  type: "Memory";
  module: number;
  parameters: number;
  gradients: number;
  master: number;
  optimizer: number;
  buffers: number;
}

export interface OrderDropped {
  type: "OrderDropped";
  module: number;
}

export interface Reserved {
  by_allocator: number;
  overhead: number;
  when_full: number;
  expandable: boolean;
}

export interface Footprint {
  type: "Footprint";
  step: number;
  samples: Sample[];
  layers: number;
  reserved: Reserved | null;
  step_growth: number;
  call_growth: number;
}

export interface Rows {
  type: "Rows";
  were_all_read: boolean;
  vary: boolean;
  most_tokens: number;
}

export interface Peak {
  type: "Peak";
  step: number;
  sample: Sample;
  module: number;
  request: number;
  fails: boolean;
}

export interface LargeTensors {
  type: "LargeTensors";
  part: Part;
  count: number;
  nbytes: number;
  shape: number[];
  dtype: string;
  module: number;
}

export type Answer = "value" | "choice" | "size";

export interface Asked {
  type: "Asked";
  operator: string;
  answer: Answer;
}

export type Halt = "asked" | "steps repeat" | "calls repeat" | "no way out";

export interface Halted {
  type: "Halted";
  why: Halt;
  count: number;
  growth: number;
}

export interface StageChange {
  type: "StageChange";
  stage: JobStage;
}

export type Gap = "" | "fault" | "full";

export interface Blind {
  type: "Blind";
  what: string;
  child: boolean;
  command: string;
  gap: Gap;
  missed_patch: boolean;
}

export interface Unrepaired {
  type: "Unrepaired";
  why: string;
  parameter: number;
}

export interface Skipped {
  type: "Skipped";
  first_step: number;
  last_step: number;
  events: number;
  iterations: number;
}

export interface Finished {
  type: "Finished";
  by: string;
  snapshots: Snapshot[];
}

export type Detail =
  | Change
  | Call
  | PhaseChange
  | Collective
  | Use
  | Resaved
  | GatherContext
  | WriteFate
  | Engine
  | Replacement
  | Unsharded
  | Replica
  | BeforeSharding
  | LoadedValues
  | Gradients
  | Update
  | StepSize
  | Movement
  | Rounded
  | CutGradient
  | ReadyTwice
  | HiddenAttribute
  | InputDtype
  | UnlikeWeights
  | SchedulerStep
  | SyncedLog
  | RunningBuffer
  | GradientUse
  | Untrained
  | FlatStep
  | Inputs
  | Draw
  | Epoch
  | Bypass
  | Plan
  | Unwritten
  | Load
  | UnmatchedKeys
  | Unrestored
  | Raised
  | Refusal
  | Stall
  | LightCall
  | Sighting
  | Checksum
  | Memory
  | OrderDropped
  | Footprint
  | Rows
  | Peak
  | LargeTensors
  | Asked
  | Halted
  | StageChange
  | Blind
  | Unrepaired
  | Skipped
  | Finished;

export interface Line {
  ranks: number[];
  text: string;
  error: boolean;
  chatter: boolean;
}

export interface Columns {
  count: number;
  time: string;
  subject: string;
  detail: string;
  stack: string;
  kind: string;
}

export interface Shard {
  parameter: number;
  shape: number[];
  start: number;
  stop: number;
  dim: number;
  padding: number;
  device: string;
  offsets: number[];
}

export interface Exit {
  status: number | null;
  signal: string;
  by_launcher: boolean;
  last_words: string;
}

export interface StoredRank {
  rank: number;
  events: Columns;
  shards: Shard[];
  exit: Exit | null;
  fault: Frame[];
}

export interface Document {
  format: string;
  version: number;
  about: About;
  verdict: Verdict;
  models: Model[];
  modules: Module[];
  parameters: Parameter[];
  groups: Group[];
  frames: Frame[];
  stacks: Stack[];
  details: Detail[];
  sources: ReadonlyMap<string, string>;
  output: Line[];
  ranks: StoredRank[];
}

export interface Report {
  format: string;
  text: string;
}

export interface ViewerPayload {
  document: string;
  note: string;
  reports: Report[];
}

export type FieldType =
  | "int"
  | "float"
  | "str"
  | "bool"
  | { id: string }
  | { list: FieldType }
  | { map: FieldType }
  | { optional: FieldType }
  | { record: string }
  | { tagged: string[] };

/** For each field its type, then its default if it has one. */
export type Fields = Record<string, [FieldType] | [FieldType, unknown]>;

export const RECORDS: Record<string, Fields> = {
  Document: {"format": ["str"], "version": ["int"], "about": [{"record": "About"}], "verdict": [{"record": "Verdict"}], "models": [{"list": {"record": "Model"}}], "modules": [{"list": {"record": "Module"}}], "parameters": [{"list": {"record": "Parameter"}}], "groups": [{"list": {"record": "Group"}}], "frames": [{"list": {"record": "Frame"}}], "stacks": [{"list": {"record": "Stack"}}], "details": [{"list": {"tagged": ["Change", "Call", "PhaseChange", "Collective", "Use", "Resaved", "GatherContext", "WriteFate", "Engine", "Replacement", "Unsharded", "Replica", "BeforeSharding", "LoadedValues", "Gradients", "Update", "StepSize", "Movement", "Rounded", "CutGradient", "ReadyTwice", "HiddenAttribute", "InputDtype", "UnlikeWeights", "SchedulerStep", "SyncedLog", "RunningBuffer", "GradientUse", "Untrained", "FlatStep", "Inputs", "Draw", "Epoch", "Bypass", "Plan", "Unwritten", "Load", "UnmatchedKeys", "Unrestored", "Raised", "Refusal", "Stall", "LightCall", "Sighting", "Checksum", "Memory", "OrderDropped", "Footprint", "Rows", "Peak", "LargeTensors", "Asked", "Halted", "StageChange", "Blind", "Unrepaired", "Skipped", "Finished"]}}], "sources": [{"map": "str"}], "output": [{"list": {"record": "Line"}}], "ranks": [{"list": {"record": "StoredRank"}}]},
  About: {"run_id": ["str"], "world_size": ["int"], "ending": ["str", "unknown"], "command": ["str", ""], "device": ["str", "cpu"], "started": ["float", 0.0], "seconds": ["float", 0.0], "strict": ["bool", false], "ignore": [{"list": "str"}, []], "keep_going": ["bool", false], "checksums": ["bool", false], "versions": [{"list": {"list": "str"}}, []], "remarks": [{"list": "str"}, []], "verification": [{"optional": {"record": "Verification"}}, null], "patch": [{"optional": {"record": "Patch"}}, null], "dry": [{"optional": {"record": "Dry"}}, null], "held_back": [{"list": {"record": "HeldBack"}}, []], "rehearsal": [{"optional": {"record": "Rehearsal"}}, null], "outside": [{"optional": {"record": "Outside"}}, null], "light": [{"optional": {"record": "Light"}}, null]},
  Verification: {"outcome": ["str"], "summary": ["str"], "first": [{"optional": {"record": "Difference"}}, null], "printed": [{"optional": {"record": "Difference"}}, null], "not_finite": [{"optional": {"record": "Difference"}}, null], "schedule": [{"optional": {"record": "Difference"}}, null], "against": ["str", "the unsharded run"]},
  Difference: {"quantity": ["str"], "rank": ["int"], "step": ["int"], "sharded": ["str"], "unsharded": ["str"], "model": ["str", ""], "module": ["str", ""], "name": ["str", ""], "file": ["str", ""], "measure": ["str", ""], "site": [{"optional": {"record": "Frame"}}, null], "moment": [{"optional": {"record": "Moment"}}, null], "on_one_rank": ["bool", false], "cause": ["str", ""]},
  Frame: {"file": ["str"], "line": ["int"], "function": ["str", ""], "user": ["bool", false], "text": ["str", ""], "column": ["int", 0], "end_column": ["int", 0], "module": ["str", ""]},
  Moment: {"rank": ["int"], "position": ["int"]},
  Patch: {"outcome": ["str"], "titles": [{"list": "str"}, []], "hunks": [{"list": {"record": "Hunk"}}, []], "shown": [{"list": "str"}, []], "not_shown": [{"list": "str"}, []]},
  Hunk: {"file": ["str"], "line": ["int"], "old": ["str"], "new": ["str"]},
  Dry: {"gpu_memory": ["int", 0], "steps": ["int", 0], "cpu_kernels": ["bool", false], "card": ["str", ""], "capability": [{"list": "int"}, [8, 0]]},
  HeldBack: {"effect": ["str"], "target": ["str"]},
  Rehearsal: {"shrunk": [{"list": {"record": "ShrunkModel"}}, []], "cuts": [{"list": {"record": "Cut"}}, []], "ended_loops": [{"list": {"record": "EndedLoop"}}, []], "taken_early": [{"list": {"record": "Frame"}}, []], "passed_over": [{"list": {"record": "Frame"}}, []], "resume": [{"record": "Resume"}, {}], "never_ran": [{"list": {"record": "Frame"}}, []], "limit": ["str", ""]},
  ShrunkModel: {"class_name": ["str"], "true_numel": ["int"], "numel": ["int"], "widths": [{"list": {"record": "Cut"}}, []], "depths": [{"list": {"record": "Cut"}}, []]},
  Cut: {"what": ["str"], "true": ["int"], "used": ["int"]},
  EndedLoop: {"site": [{"record": "Frame"}], "steps": ["int"], "why": ["str"]},
  Resume: {"outcome": ["str", "not tried"], "step": ["int", 0], "steps_compared": ["int", 0], "checkpoint": ["str", ""], "saved_at": [{"optional": {"record": "Frame"}}, null], "loaded_at": [{"optional": {"record": "Frame"}}, null], "differences": [{"list": {"record": "ResumeDifference"}}, []], "findings": [{"list": {"record": "Finding"}}, []], "unseen": [{"list": "str"}, []], "under_trainer": ["bool", false]},
  ResumeDifference: {"what": ["str"], "ranks": [{"list": "int"}], "subject": ["str"], "went_on": ["str"], "resumed": ["str"], "model": ["str", ""], "names": [{"list": "str"}, []]},
  Finding: {"kind": ["str"], "severity": ["str"], "title": ["str"], "ranks": [{"list": "int"}], "model": [{"optional": "str"}, null], "parameters": [{"list": "str"}, []], "site": [{"optional": {"record": "Frame"}}, null], "stack": [{"list": {"record": "Frame"}}, []], "label": ["str", ""], "why": ["str", ""], "places": [{"list": {"record": "Place"}}, []], "sides": [{"list": {"record": "Side"}}, []], "advice": [{"list": {"record": "Advice"}}, []], "step": ["int", 0], "count": ["int", 1], "moments": [{"list": {"record": "Moment"}}, []], "parameter_ids": [{"list": "int"}, []], "repaired": ["bool", false], "cause": ["str", ""], "times": ["int", 0], "minor": ["bool", false]},
  Place: {"label": ["str"], "text": ["str"], "frame": [{"optional": {"record": "Frame"}}, null], "moment": [{"optional": {"record": "Moment"}}, null]},
  Side: {"ranks": [{"list": "int"}], "text": ["str"], "stack": [{"list": {"record": "Frame"}}, []], "moment": [{"optional": {"record": "Moment"}}, null]},
  Advice: {"text": ["str"], "code": ["str", ""], "hunks": [{"list": {"record": "Hunk"}}, []]},
  Outside: {"source": ["str"], "unnumbered": [{"list": "int"}, []], "ended_by": ["str", ""]},
  Light: {"steps": [{"list": {"record": "StepRange"}}, []], "dropped": [{"list": {"record": "StepRange"}}, []]},
  StepRange: {"first": ["int"], "last": ["int"]},
  Verdict: {"analyser": ["str"], "findings": [{"list": {"record": "Finding"}}, []], "ignored": [{"list": {"record": "Finding"}}, []], "watched": [{"list": "str"}, []], "unseen": [{"list": "str"}, []], "failed": ["bool", false], "sentences": [{"list": "str"}, []], "checked": ["bool", true], "stopped": ["bool", false], "memory": [{"optional": {"record": "MemoryAccount"}}, null], "checklist": [{"optional": {"record": "Checklist"}}, null]},
  MemoryAccount: {"headline": ["str"], "peak_bytes": ["int"], "parts": [{"record": "Parts"}], "host_peak_bytes": ["int"], "host_parts": [{"record": "Parts"}], "gpu_memory": [{"optional": "int"}], "fits": [{"optional": "bool"}], "step": ["int"], "phase": ["str"], "time": ["int"], "module": ["str"], "site": [{"optional": {"record": "Frame"}}], "largest": [{"list": {"record": "Largest"}}], "traffic": [{"list": {"record": "Traffic"}}], "left_out": ["str"], "samples": [{"list": {"record": "Sample"}}, []], "outcome": ["str", ""], "reserved_bytes": [{"optional": "int"}, null], "overhead_bytes": ["int", 0], "batch": [{"list": "int"}, []]},
  Parts: {"parameters": ["int", 0], "gathered": ["int", 0], "gradients": ["int", 0], "optimizer": ["int", 0], "activations": ["int", 0], "buffers": ["int", 0]},
  Largest: {"part": ["str"], "count": ["int"], "nbytes": ["int"], "shape": [{"list": "int"}], "dtype": ["str"], "module": ["str"], "site": [{"optional": {"record": "Frame"}}]},
  Traffic: {"first_step": ["int"], "last_step": ["int"], "operation": ["str"], "calls": ["int"], "nbytes": ["int"]},
  Sample: {"time": ["int"], "phase": ["str"], "device": [{"record": "Parts"}], "host": [{"record": "Parts"}], "in_layers": ["int", 0]},
  Checklist: {"checks": [{"list": {"record": "Check"}}], "changes": [{"list": {"list": "str"}}], "never_ran": [{"list": {"record": "Frame"}}], "more_never_ran": ["int"]},
  Check: {"stage": ["str"], "result": ["str"], "detail": ["str"]},
  Model: {"label": ["str"]},
  Module: {"model": [{"id": "models"}], "path": ["str"], "class_name": ["str"], "parent": [{"id": "modules"}, -1]},
  Parameter: {"key": ["str"], "model": [{"id": "models"}], "names": [{"list": "str"}], "owners": [{"list": {"id": "modules"}}], "shape": [{"list": "int"}], "dtype": ["str"], "itemsize": ["int"], "system": ["str"], "shards": ["int", 1], "trainable": ["bool", true], "persistent": ["bool", false], "offload": ["str", ""], "placement": ["str", ""], "gathered_shards": ["int", 1], "replaced": ["bool", false], "unit": [{"id": "modules"}, -1]},
  Group: {"name": ["str"], "ranks": [{"list": "int"}]},
  Stack: {"frames": [{"list": {"id": "frames"}}], "parent": [{"id": "stacks"}, -1]},
  Change: {"state": ["str"], "cause": ["str"], "module": [{"id": "modules"}, -1]},
  Call: {"shapes": [{"list": {"list": "int"}}, []], "backward": ["bool", false], "raised": ["bool", false]},
  PhaseChange: {"phase": ["str"]},
  Collective: {"group": [{"id": "groups"}], "operation": ["str"], "numel": ["int", 0], "dtype": ["str", ""], "nbytes": ["int", 0], "root": ["int", -1], "parameters": [{"list": {"id": "parameters"}}, []], "module": [{"id": "modules"}, -1], "purpose": ["str", ""], "handling": ["str", ""], "timeout": ["float", 0.0], "own_timeout": ["bool", false], "raised": ["bool", false]},
  Use: {"access": ["str"], "operator": ["str"], "state": ["str"], "guard": ["str", "none"], "route": ["str", "direct"], "seen": [{"list": "int"}, []], "operands": [{"list": {"list": "int"}}, []], "module": [{"id": "modules"}, -1], "phase": ["str", "between"], "engine": ["bool", false], "engine_forward": ["bool", false], "needs_grad": ["bool", false], "whole": ["bool", false], "shared": ["bool", false], "gathered_by": ["str", "none"], "gathered_stack": [{"id": "stacks"}, -1], "released_by": ["str", "none"], "released_stack": [{"id": "stacks"}, -1], "origin_stack": [{"id": "stacks"}, -1], "opaque": ["str", ""], "allowed": ["bool", false], "repaired": ["bool", false], "interrupted": ["bool", false], "reading": ["str", ""], "reaches": [{"list": "int"}, []], "copied_by": ["str", ""], "named_by": [{"id": "modules"}, -1], "method": ["str", ""], "excuse": ["str", ""], "taken_stack": [{"id": "stacks"}, -1]},
  Resaved: {},
  GatherContext: {"parameters": [{"list": {"id": "parameters"}}], "entering": ["bool"], "modifier_rank": [{"optional": "int"}, null], "raised": ["bool", false], "by": ["str", "GatheredParameters"]},
  WriteFate: {"fate": ["str"], "cause": ["str", "none"]},
  Engine: {"name": ["str"], "module": [{"id": "modules"}], "stage": ["int", -1], "config": ["str", "{}"]},
  Replacement: {"module": [{"id": "modules"}], "attribute": ["str"], "holder": ["str"], "holder_stack": [{"id": "stacks"}, -1], "by": ["str", ""], "untied": ["bool", false], "allowed": ["bool", false], "added": ["bool", false]},
  Unsharded: {"parameters": [{"list": {"id": "parameters"}}], "reason": ["str"], "system": ["str", ""], "by": ["str", ""]},
  Replica: {"group": [{"id": "groups"}], "shape": [{"list": "int"}], "step": ["int", -1], "digest": ["str", ""], "unreduced": ["bool", false]},
  BeforeSharding: {"group": [{"id": "groups"}], "digest": ["str"]},
  LoadedValues: {"parameters": [{"list": {"id": "parameters"}}], "digests": [{"list": "str"}], "changed": [{"list": {"id": "parameters"}}], "events_ago": ["int", 0], "allowed": ["bool", false]},
  Gradients: {"parameters": [{"list": {"id": "parameters"}}]},
  Update: {"parameters": [{"list": {"id": "parameters"}}], "skipped": ["bool", false]},
  StepSize: {"optimizer": ["int"], "step": ["int"], "rates": [{"list": "float"}], "size": ["float", -1.0], "driven": ["int", 0], "changed": ["int", 0]},
  Movement: {"optimizer": ["int"], "class_name": ["str"], "dtype": ["str"], "moved": [{"list": {"id": "parameters"}}, []], "idle": [{"list": {"id": "parameters"}}, []], "stuck": [{"list": {"id": "parameters"}}, []], "plain": ["bool", false], "cast_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false]},
  Rounded: {"module": [{"id": "modules"}], "name": ["str"], "dtype": ["str"], "by": ["str"], "harm": ["str"], "operator": ["str", ""], "use_stack": [{"id": "stacks"}, -1], "error": ["float", 0.0], "allowed": ["bool", false]},
  CutGradient: {"group": [{"id": "groups"}], "operation": ["str"], "use_stack": [{"id": "stacks"}], "reduction": ["str", ""], "digest": ["str", ""], "raised": ["bool", false], "allowed": ["bool", false]},
  ReadyTwice: {"module": [{"id": "modules"}], "parameters": [{"list": {"id": "parameters"}}, []], "reentrant": ["bool", false], "checkpoint_stack": [{"id": "stacks"}, -1], "checkpoints": ["int", 0], "earlier_backward": ["bool", false]},
  HiddenAttribute: {"module": [{"id": "modules"}], "attribute": ["str"], "wrapper": ["str"]},
  InputDtype: {"module": [{"id": "modules"}], "given": ["str"], "weights": ["str"], "from_caller": ["bool", false], "cast_stack": [{"id": "stacks"}, -1]},
  UnlikeWeights: {"module": [{"id": "modules"}], "parameters": [{"list": {"id": "parameters"}}], "odd": ["str"], "usual": ["str"], "by_training": ["bool", false]},
  SchedulerStep: {"by_engine": ["bool", false], "allowed": ["bool", false]},
  SyncedLog: {"name": ["str"]},
  RunningBuffer: {"module": [{"id": "modules"}], "name": ["str"], "digest": ["str"], "use_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false]},
  GradientUse: {"intent": ["str"], "state": ["str"], "operator": ["str", ""], "parameters": [{"list": {"id": "parameters"}}, []], "step_stack": [{"id": "stacks"}, -1], "backward_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false], "limit": ["float", -1.0], "result_used": ["bool", false]},
  Untrained: {"parameters": [{"list": {"id": "parameters"}}], "obstacle": ["str"], "optimizer": ["str", ""], "built_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false]},
  FlatStep: {"parameters": [{"list": {"id": "parameters"}}], "optimizer": ["str"], "operator": ["str"], "by_shape": ["bool", false], "allowed": ["bool", false]},
  Inputs: {"turn": ["int"], "digests": [{"list": "int"}], "shape": [{"list": "int"}, []], "rows": [{"list": "int"}, []], "view": ["bool", false], "patterned": ["bool", false], "allowed": ["bool", false]},
  Draw: {"turn": ["int"], "operator": ["str"], "digest": ["int"], "shape": [{"list": "int"}], "like": ["bool", false], "inside": ["bool", false], "allowed": ["bool", false]},
  Epoch: {"number": ["int"], "source": [{"record": "Source"}], "sampler": ["int", 0], "splits": [{"list": {"record": "Split"}}, []], "shuffled": ["bool", false], "replacement": ["bool", false], "workers": ["int", 0], "batch_size": ["int", 1], "indices": [{"list": "int"}, []], "batches": [{"list": {"list": "int"}}, []], "fetched": ["int", 0], "backwards": ["int", 0], "ended": ["bool", false], "weights": ["int", 0], "sampler_stack": [{"id": "stacks"}, -1], "loader_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false]},
  Source: {"size": ["int", -1], "digest": ["int", 0], "whole": ["int", 0], "subset_size": ["int", -1], "subset": ["int", 0], "bare": ["bool", false]},
  Split: {"by": ["str"], "parts": ["int"], "part": ["int"], "seed": ["int", 0], "deals": ["bool", false]},
  Bypass: {"module": [{"id": "modules"}]},
  Plan: {"module": [{"id": "modules"}], "matched": [{"list": "str"}, []], "unmatched": [{"list": "str"}, []]},
  Unwritten: {"module": [{"id": "modules"}], "name": ["str"], "by": ["str"], "operator": ["str", ""], "use_stack": [{"id": "stacks"}, -1], "buffer": ["bool", false], "saved": ["bool", true], "partly": ["bool", false], "twin": ["str", ""], "loader": ["str", ""], "load_stack": [{"id": "stacks"}, -1], "missed": ["str", ""], "stray_key": ["str", ""], "integer": ["bool", false], "allowed": ["bool", false]},
  Load: {"module": [{"id": "modules"}], "by": ["str"]},
  UnmatchedKeys: {"module": [{"id": "modules"}], "parameters": [{"list": {"id": "parameters"}}], "by": ["str"], "matched": ["int"], "unused": ["int"], "renamed": ["int", 0], "key": ["str", ""], "name": ["str", ""], "by_wrappers": ["bool", false], "nested": ["str", ""], "direct": ["bool", false], "allowed": ["bool", false]},
  Unrestored: {"optimizer": ["str"], "parameters": [{"list": {"id": "parameters"}}], "lost": ["str"], "names": [{"list": "str"}, []], "step_stack": [{"id": "stacks"}, -1], "allowed": ["bool", false]},
  Raised: {"type_name": ["str"], "message": ["str"], "module": [{"id": "modules"}, -1], "in_collective": ["bool", false], "out_of_memory": ["bool", false], "needs_gpu": ["str", ""], "operator": ["str", ""], "held": ["str", ""], "stopped_by_trial": ["str", ""]},
  Refusal: {"rule": ["str"], "message": ["str"], "operator": ["str"], "name": ["str", ""], "holder": ["str", ""], "shape": [{"list": "int"}, []], "device": ["str", ""], "origin_stack": [{"id": "stacks"}, -1], "other_device": ["str", ""], "other_stack": [{"id": "stacks"}, -1]},
  Stall: {"snapshots": [{"list": {"record": "Snapshot"}}, []]},
  Snapshot: {"events_ago": ["int"], "lines": [{"list": "int"}], "changes": [{"list": {"record": "Variable"}}, []]},
  Variable: {"depth": ["int"], "name": ["str"], "value": ["str"]},
  LightCall: {},
  Sighting: {"module_class": ["str", ""], "seconds": ["float", 0.0], "moved": ["bool", false], "ran": ["bool", false], "stopped": ["bool", false]},
  Checksum: {"module": [{"id": "modules"}], "norm": ["float"], "projection": ["float"], "dtype": ["str"], "finite": ["bool", true], "gradient": ["bool", false], "part": ["int", -1]},
  Memory: {"module": [{"id": "modules"}], "parameters": ["int"], "gradients": ["int"], "master": ["int"], "optimizer": ["int"], "buffers": ["int", 0]},
  OrderDropped: {"module": [{"id": "modules"}, -1]},
  Footprint: {"step": ["int"], "samples": [{"list": {"record": "Sample"}}], "layers": ["int", 0], "reserved": [{"optional": {"record": "Reserved"}}, null], "step_growth": ["int", 0], "call_growth": ["int", 0]},
  Reserved: {"by_allocator": ["int"], "overhead": ["int"], "when_full": ["int", 0], "expandable": ["bool", false]},
  Rows: {"were_all_read": ["bool"], "vary": ["bool"], "most_tokens": ["int", 0]},
  Peak: {"step": ["int"], "sample": [{"record": "Sample"}], "module": [{"id": "modules"}, -1], "request": ["int", 0], "fails": ["bool", false]},
  LargeTensors: {"part": ["str"], "count": ["int"], "nbytes": ["int"], "shape": [{"list": "int"}, []], "dtype": ["str", ""], "module": [{"id": "modules"}, -1]},
  Asked: {"operator": ["str"], "answer": ["str"]},
  Halted: {"why": ["str"], "count": ["int"], "growth": ["int", 0]},
  StageChange: {"stage": ["str"]},
  Blind: {"what": ["str"], "child": ["bool", false], "command": ["str", ""], "gap": ["str", ""], "missed_patch": ["bool", false]},
  Unrepaired: {"why": ["str"], "parameter": [{"id": "parameters"}, -1]},
  Skipped: {"first_step": ["int"], "last_step": ["int"], "events": ["int"], "iterations": ["int", 0]},
  Finished: {"by": ["str", ""], "snapshots": [{"list": {"record": "Snapshot"}}, []]},
  Line: {"ranks": [{"list": "int"}], "text": ["str"], "error": ["bool", false], "chatter": ["bool", false]},
  StoredRank: {"rank": ["int"], "events": [{"record": "Columns"}], "shards": [{"list": {"record": "Shard"}}, []], "exit": [{"optional": {"record": "Exit"}}, null], "fault": [{"list": {"record": "Frame"}}, []]},
  Columns: {"count": ["int"], "time": ["str"], "subject": ["str"], "detail": ["str"], "stack": ["str"], "kind": ["str"]},
  Shard: {"parameter": [{"id": "parameters"}], "shape": [{"list": "int"}], "start": ["int"], "stop": ["int"], "dim": ["int", -1], "padding": ["int", 0], "device": ["str", "cpu"], "offsets": [{"list": "int"}, []]},
  Exit: {"status": [{"optional": "int"}, null], "signal": ["str", ""], "by_launcher": ["bool", false], "last_words": ["str", ""]},
  ViewerPayload: {"document": ["str", ""], "note": ["str", ""], "reports": [{"list": {"record": "Report"}}, []]},
  Report: {"format": ["str"], "text": ["str"]},
};
