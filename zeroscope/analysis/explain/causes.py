"""The sentence that explains each cause of a finding."""

from __future__ import annotations

from typing import Final, NamedTuple

from zeroscope.trace.causes import FindingCause


class Why(NamedTuple):
    cause: FindingCause
    text: str


def because(cause: FindingCause, **facts: object) -> Why:
    """`facts` are the names and numbers that the cause's sentence leaves open."""
    return Why(cause, SENTENCES[cause].format(**facts))


SENTENCES: Final = {
    FindingCause.UNKNOWN: "",
    # Why a weight was not whole when it was used
    FindingCause.NOT_GATHERED: "nothing had gathered the weight",
    FindingCause.FORWARD_CALLED_DIRECTLY: "calling `.forward()` skips the module's hooks, which gather its weights",
    FindingCause.ALIAS_OF_PLACEHOLDER: (
        "this tensor was taken from the weight before the gather, while the weight was empty, and a later gather "
        "does not fill it"
    ),
    FindingCause.NO_HOOKS_YET: (
        "nothing gathered the weights of {owner} for this line, and no engine has put hooks on that module yet"
    ),
    FindingCause.PREFETCH_UNFINISHED: (
        "a prefetch had started to gather the weight, but only a call of {owner} waits for that gather to finish"
    ),
    FindingCause.STORED_REFERENCE: (
        "{owner} was not being called, and the weight came from `parameters()` or a stored reference. Inside "
        "forward, DeepSpeed gathers on access only when you write `module.weight`"
    ),
    FindingCause.HOOKS_DID_NOT_HOLD: (
        "`{running}` was running, but its hooks had not gathered this weight, or had released it already"
    ),
    FindingCause.OTHER_MODULES_WEIGHT: (
        "`{running}` was called outside the engine's forward. Its hooks gather only its own weights, and this weight "
        "belongs to {owner}"
    ),
    FindingCause.RELEASED_INSIDE_BLOCK: (
        "a forward or an optimizer step inside the `GatheredParameters` block released the weight before the block "
        "ended"
    ),
    FindingCause.INSIDE_OPTIMIZER_STEP: "the optimizer step works on shards, so no weight is gathered during it",
    FindingCause.BLOCK_ENDED: "the `GatheredParameters` block had ended, which released the weight",
    FindingCause.OUTSIDE_ENGINE_FORWARD: (
        "{code} ran outside the engine's forward, and ZeRO-3 gathers the weights of {owner} only while that module "
        "is being called"
    ),
    FindingCause.SUMMONED_ON_RANK_0_ONLY: "`summon_full_params(rank0_only=True)` gathers the weights on rank 0 only",
    FindingCause.STORED_FSDP1_PARAMETER: (
        "during forward FSDP1 puts the whole weights on the modules, but a reference that was stored earlier still "
        "points at this rank's shard"
    ),
    FindingCause.MADE_FROM_SHARD: (
        "this tensor was made from this rank's part of the weight, and a later gather does not fill it"
    ),
    FindingCause.OTHER_FSDP1_UNIT: (
        "{unit} is a unit of its own (it has its own FSDP wrapper). It is gathered only while it is being called, "
        "and this line ran outside that call"
    ),
    FindingCause.OUTSIDE_FSDP1_WRAPPER: (
        "FSDP1 gathers the unit {unit} only for a call of its wrapper, and this line ran outside such a call"
    ),
    FindingCause.ENTERED_BY_OTHER_METHOD: (
        "the FSDP2 unit that holds {owner} was entered through `{method}`, but its hooks gather the weights only "
        "when the module itself is called"
    ),
    FindingCause.OUTSIDE_FSDP2_FORWARD: (
        "outside a forward, an FSDP2 weight is a DTensor that holds only this rank's shard"
    ),
    FindingCause.FSDP2_UNIT_NOT_CALLED: (
        "FSDP2 gathers a unit (a module given to `fully_shard`) only while that module is being called, and this "
        "line ran outside a call of the unit that holds {owner}"
    ),
    FindingCause.TRANSFORMERS_LOADER: (
        "Transformers builds the model under `zero.Init`, and this part of its code gathers nothing"
    ),
    FindingCause.REPARAMETRIZED_WHILE_PARTITIONED: (
        "`{function}` makes new parameters from the weight's values, and the weight was partitioned already. "
        "`zero.Init` partitions a layer as soon as it is built"
    ),
    # no-engine
    FindingCause.NO_HOOKS: "no hooks gather its weights",
    FindingCause.CALLED_BEFORE_INITIALIZE: "the model was called before `deepspeed.initialize` put hooks on it",
    FindingCause.NOT_A_SUBMODULE: (
        "another model's forward calls it, but it is not among that model's modules, so it has no hooks"
    ),
    FindingCause.ENGINE_BELOW_STAGE_3: (
        "its weights are partitioned, but its engine runs ZeRO stage {stage}, which gathers nothing"
    ),
    FindingCause.NEVER_GIVEN_TO_ENGINE: (
        "it was built under `zero.Init` (which Transformers enters by itself under ZeRO-3), and never given to an "
        "engine. Only `deepspeed.initialize` adds the hooks that gather its weights"
    ),
    # lucky-use
    FindingCause.NOT_YET_RELEASED: "the weight was gathered {how} and not yet released",
    FindingCause.SINGLE_RANK: "on one rank the gathered weight is the shard itself, so the write is kept",
    FindingCause.PERSISTENT: (
        "the weight is persistent: ZeRO-3 keeps it gathered because its {numel:,} elements are within {setting}"
    ),
    FindingCause.PREFETCHED: "a prefetch within {setting} had gathered the weight before its module ran",
    FindingCause.WITHIN_REUSE_DISTANCE: (
        "ZeRO-3 left the weight gathered, because its next use is within {setting} elements"
    ),
    FindingCause.KEPT_BY_SHARDING_STRATEGY: (
        "the sharding strategy left the unit {unit} gathered after it was last called"
    ),
    # placeholder-shape
    FindingCause.SIZE_OF_PLACEHOLDER: (
        "an empty tensor (the placeholder) stands in for a partitioned weight, and reading a size does not gather "
        "the weight"
    ),
    FindingCause.SIZE_OF_FLAT_SHARD: (
        "FSDP1 leaves this rank's flattened piece in place of the weight, and reading a size does not gather the weight"
    ),
    # lost-write
    FindingCause.RELEASE_STORES_NOTHING: "releasing a gathered weight does not copy it back into the shards",
    FindingCause.TRANSFORMERS_UNAWARE_OF_ZERO: (
        "`zero.Init` partitions each layer as soon as it is built, and Transformers sets the initial values "
        "afterwards. Transformers gathers the weights to initialise them only if it knows that ZeRO-3 is on"
    ),
    FindingCause.PARTITIONED_DURING_CONSTRUCTION: (
        "`zero.Init` partitions each layer as soon as its own `__init__` ends, so the weight is already empty in the "
        "rest of the parent's `__init__`"
    ),
    FindingCause.WRITE_TO_OLD_GATHER: (
        "this tensor is an alias (a view, `.data` or `.detach()`) from a gather that has ended, and it shares no "
        "memory with the shards"
    ),
    FindingCause.WRITER_IS_NOT_MODIFIER_RANK: (
        "the block ends by sending the copy of its `modifier_rank`, rank {modifier}, to every rank"
    ),
    FindingCause.OVERWRITTEN_BY_MASTER_COPY: (
        "the optimizer took an fp32 master copy at `deepspeed.initialize`, and each step writes that copy over the "
        "weight"
    ),
    FindingCause.NO_MODIFIER_RANK: (
        "a `GatheredParameters` block with no `modifier_rank` is read-only: changes are thrown away when it ends"
    ),
    FindingCause.WRITE_DURING_FORWARD: (
        "a hook gathers a weight for reading only: changes are thrown away when it releases the weight"
    ),
    FindingCause.PARTITION_NOT_TOLD: "`partition()` throws changes away unless it is given `has_been_updated=True`",
    FindingCause.WRITE_TO_RESIDENT_COPY: (
        "the weight happened to be gathered, but only as a copy of its shards, and changes are thrown away when it "
        "is released"
    ),
    FindingCause.FOREIGN_OPTIMIZER: (
        "only the engine's own optimizer can update the shards; this optimizer holds the empty placeholders"
    ),
    FindingCause.FLAT_PARAMETER_REPOINTED: (
        "after each gather FSDP1 points the flat parameter at its own shard again, which has the old values"
    ),
    FindingCause.SUMMON_WRITTEN_ON_SOME_RANKS: (
        "`summon_full_params` broadcasts nothing: each rank stores only its own elements, and some ranks did not write"
    ),
    FindingCause.RESHARD_STORES_NOTHING: (
        "{system} gathers a unit for reading only: changes are thrown away at the resharding after a forward or "
        "backward"
    ),
    FindingCause.NO_WRITEBACK: (
        "the block has `writeback=False`, which `rank0_only=True` requires too, so changes are thrown away when it ends"
    ),
    # stale-alias
    FindingCause.GATHERED_MEMORY_FREED: (
        "{system} frees a unit's gathered weights after their use, even while another tensor still points at that "
        "memory"
    ),
    FindingCause.ALIAS_FROM_BEFORE_PARTITIONING: (
        "partitioning moves a weight to new memory, so an alias (a view, `.data` or `.detach()`) from before does "
        "not see later updates"
    ),
    FindingCause.ALIAS_OF_OLD_GATHER: (
        "each gather puts the weight in new memory, so an alias (a view, `.data` or `.detach()`) from an earlier "
        "gather does not see later updates"
    ),
    FindingCause.ROOT_UNIT_STILL_GATHERED: (
        "the root unit stays gathered after a forward until a backward, and a write to a shard does not reach that "
        "gathered copy"
    ),
    # empty-save
    FindingCause.STATE_DICT_GATHERS_NOTHING: (
        "`state_dict()` gathers nothing, so it returns the empty tensor that stands in for each partitioned weight"
    ),
    FindingCause.COPY_GATHERS_NOTHING: "copying does not gather a sharded weight, and nothing fills the copy later",
    FindingCause.OPTIMIZER_SHARD_SAVED: (
        "each rank's optimizer keeps the state of its own shards, and the other ranks saved nothing"
    ),
    FindingCause.DTENSOR_SHARD_SAVED: "a DTensor holds only this rank's part, and the other ranks saved nothing",
    FindingCause.DTENSOR_GIVEN_TO_SAFETENSORS: (
        "`state_dict()` gathers nothing: its values are DTensors, of which each rank has a shard, and safetensors "
        "writes only whole, plain tensors"
    ),
    FindingCause.AUTOTP_SLICE_SAVED: (
        "AutoTP leaves each rank a slice as a plain tensor, and the other ranks saved nothing"
    ),
    FindingCause.LOCAL_EXPERTS_SAVED: (
        "each rank has different experts under the same names, and the other ranks saved nothing"
    ),
    FindingCause.SAVED_WITHOUT_FSDP1_WRAPPER: (
        "only the wrapper's own `state_dict()` gathers the weights, and no other rank saved its part"
    ),
    # released-before-backward
    FindingCause.FROZEN_AND_RECOMPUTED: (
        "activation checkpointing ran the forward again, and the module's hook then released the weight, because the "
        "weight is frozen"
    ),
    FindingCause.OUTPUT_HIDES_TENSORS: (
        "{module} returns a `{output_class}`. DeepSpeed gathers weights for backward through hooks on the returned "
        "tensors, and cannot find tensors inside such an object"
    ),
    FindingCause.USED_OUTSIDE_MODULES: (
        "the weight was used outside every module's forward, so no hook gathers it again for backward, and the "
        "{gather} is over"
    ),
    FindingCause.TENSOR_NOT_RETURNED: (
        "the gradient came through a tensor that {module} did not return, and only returned tensors carry the hook "
        "that gathers its weights for backward"
    ),
    # replaced-parameter
    FindingCause.TIED_BY_MEMORY_ONLY: (
        "they are two `Parameter` objects that share memory, and ZeRO-3 keeps a tie only where both modules hold the "
        "same object"
    ),
    FindingCause.UNTIED_BY_TO_EMPTY: "nothing tied them again, so they were trained as two weights",
    FindingCause.UNKNOWN_TO_ENGINE: (
        "{holder} knows only the parameters that it was given, so a new parameter is not synchronised or updated"
    ),
    FindingCause.OPTIMIZER_HOLDS_OLD: "{holder} still steps the old parameters, so the new ones are never trained",
    FindingCause.TIE_SPLIT_ACROSS_UNITS: (
        "each unit copies its weights into a flat parameter of its own, so the two are trained separately"
    ),
    FindingCause.SET_ON_WRAPPER: (
        "`FullyShardedDataParallel` passes reads of an attribute on to its model, but not assignments"
    ),
    FindingCause.ADDED_AFTER_WRAPPING: (
        "FSDP1 manages only the weights that the model had when it was wrapped: no unit shards this weight or "
        "averages its gradient"
    ),
    # not-sharded
    FindingCause.NEVER_RELEASED: "nothing ends this gather, so every rank keeps the whole weight",
    FindingCause.MODULE_NOT_REGISTERED: (
        "a module in a plain list or dict is not among its parent's modules, so it is neither sharded nor trained"
    ),
    FindingCause.SINGLE_UNIT: (
        "`fully_shard` was called once, so the whole model is one unit, and FSDP2 gathers all weights of a unit "
        "together for forward and backward"
    ),
    FindingCause.OUTSIDE_UNITS: (
        "no `fully_shard` call covers these weights, so FSDP2 neither shards them nor averages their gradients, and "
        "each rank trains its own copy"
    ),
    FindingCause.LOADED_BEFORE_REQUEST: (
        "`from_pretrained` partitions a model as it loads it only if a ZeRO-3 configuration exists by then"
    ),
    FindingCause.REQUEST_UNMET: "{setting} asks for {system}, but no model was given to it",
    FindingCause.OTHER_SYSTEM_TOOK_MODEL: (
        "{setting} asks for {system}, but no model was given to it; {other} took the model in its place"
    ),
    FindingCause.NO_COMMUNICATION: "no collective carried weights, gradients or activations between the ranks",
    FindingCause.NO_PROCESS_GROUP: "no process group joins the ranks",
    FindingCause.SETTINGS_EXCEED_MODEL: "{limits} elements, and these weights have {numel:,}",
    FindingCause.STAGE_NOT_SET: "DeepSpeed does not read the ZeRO stage from `{key}`",
    FindingCause.GROUP_OF_ONE: "the process group that it was partitioned over has one member",
    FindingCause.MOSTLY_PERSISTENT: (
        "weights within `stage3_param_persistence_threshold` ({limit:,} elements) are not released"
    ),
    # needless-gather
    FindingCause.PREFETCH_ORDER_DROPPED: (
        "without a recorded order of modules nothing is prefetched or reused, and each module waits for its gather"
    ),
    FindingCause.GATHERED_FOR_EACH_TOKEN: (
        "each token takes a forward of its own, and the weights are released after each forward"
    ),
    # rank-divergence
    FindingCause.TIMEOUT_CAUGHT: "the wait had a time-out, and the program caught its exception",
    FindingCause.REPAIR_ON_SOME_RANKS: (
        "`--keep-going` repairs a use by gathering the weight, and every rank must enter that gather at the same use"
    ),
    FindingCause.METRIC_ON_SOME_RANKS: (
        "with `sync_dist=True`, Lightning later reduces the metric in a collective, on just the ranks that logged it"
    ),
    FindingCause.EXTRA_COLLECTIVE: (
        "ranks match collectives by their order alone, so the extra one was matched with the other ranks' next "
        "collective, and every later pair was one apart"
    ),
    FindingCause.DIFFERENT_WEIGHTS: (
        "ranks match collectives by their order alone, and these are equal in size, so shards of different weights "
        "were silently mixed"
    ),
    FindingCause.DIFFERENT_COLLECTIVES: ("ranks match collectives by their order alone, and here that pairs {pair}"),
    FindingCause.COLLECTIVE_NOT_JOINED: "a collective ends only when every rank of its group has issued it",
    FindingCause.WAITING_IN_DIFFERENT_PLACES: (
        "a collective ends only when every rank of its group has issued it, and these ranks {wait} in different ones"
    ),
    FindingCause.DIFFERENT_MODULE_ORDER: (
        "ZeRO-3 prefetches by the order of modules, and checks that the order is the same on all ranks"
    ),
    FindingCause.DIFFERENT_BACKWARD_GRAPHS: (
        "the ranks began the same backward, but their losses depend on different calls or weights; {effect}"
    ),
    # layout-mismatch
    FindingCause.CODE_EXPECTS_FULL_WIDTH: "a column-wise layer gives each rank only its own slice of the output",
    FindingCause.LAYER_EXPECTS_SLICE: (
        "the layer is sharded by rows and expects a slice of its input, but {source} gave the full width"
    ),
    FindingCause.LAYER_EXPECTS_FULL_WIDTH: (
        "the layer is not sharded and expects the full width, but {source} gave a slice"
    ),
    FindingCause.SLICED_BY_HAND: (
        "no tensor-parallel plan shards these layers, but one width is 1/{pieces} of the other, which suggests a "
        "slice made by hand"
    ),
    FindingCause.PLAN_ENTRY_UNMATCHED: "`parallelize_module` skips an entry that matches nothing",
    FindingCause.DTENSOR_MIXED_WITH_TENSOR: "an operator cannot take both DTensors and plain tensors",
    FindingCause.FLAT_PARTITION: (
        "DeepSpeed joins each parameter group into one flat vector, and gives the optimizer this rank's piece of it "
        "as a single 1-D weight"
    ),
    # replica-mismatch
    FindingCause.BUFFER_FROM_OWN_BATCHES: (
        "only gradients are averaged. Each rank updates this buffer from its own batches, so the ranks train with "
        "different values, and a checkpoint keeps one rank's"
    ),
    FindingCause.SHAPES_DIFFER: (
        "DDP averages gradients element by element, so every rank must have weights of the same shapes"
    ),
    FindingCause.LOADED_ON_SOME_RANKS: (
        "each rank cuts its shard from its own copy, and the copies differed at that moment"
    ),
    FindingCause.LOAD_NOT_SENT: "a load changes only its own rank's weights, and nothing sent them to the others",
    FindingCause.LOADED_DIFFERENT_VALUES: (
        "a load changes only its own rank's weights, and the ranks were given different state dicts"
    ),
    FindingCause.HYBRID_SHARD_OF_ONE: (
        "with one rank in each sharding group, FSDP1 falls back from a hybrid strategy to `NO_SHARD` over that group, "
        "and averages no gradients across the replicas"
    ),
    FindingCause.UNFROZEN_AFTER_WRAPPING: (
        "they were frozen when DDP wrapped the model, and DDP averages only the gradients of weights that were "
        "trainable then"
    ),
    FindingCause.OUTSIDE_WRAPPED_MODEL: (
        "an optimizer has them, but they are outside the wrapped model, so nothing averages their gradients"
    ),
    FindingCause.TP_REPLICAS_UNSYNCHRONISED: (
        "tensor parallelism never synchronises the weights that it does not shard, so they stay equal only if they "
        "start equal and get equal gradients"
    ),
    FindingCause.TP_GRADIENTS_DIFFER: (
        "the copies started equal, so the ranks must have updated them differently. Tensor parallelism does not "
        "reduce the gradients of weights that it does not shard"
    ),
    FindingCause.DDP_WRAPPER_BYPASSED: (
        "DDP averages gradients only for a forward that went through it, so each rank stepped with its own gradients"
    ),
    FindingCause.GRADIENTS_NOT_AVERAGED: "no backward before this step averaged the gradients",
    FindingCause.CHANGED_ON_SOME_RANKS: (
        "the gradients were averaged, so some rank changed its weights, gradients or optimizer in its own way"
    ),
    FindingCause.REPLICAS_STARTED_APART: (
        "unlike DDP, FSDP broadcasts nothing by default, and the replicas differed before the first step"
    ),
    FindingCause.CHANGED_AFTER_INITIALIZE: (
        "`deepspeed.initialize` made them equal, and no later change on one rank is sent to the others"
    ),
    # wrong-gradient
    FindingCause.GRADIENT_MOVED: (
        "during backward ZeRO moves each gradient out of `.grad` into the optimizer's partitions"
    ),
    FindingCause.GRADIENT_CONSUMED: "the engine's step applies the gradients and then clears them",
    FindingCause.GRADIENT_NOT_REDUCED_YET: (
        "at ZeRO stages 1 and 2 a gradient is available only after the last backward of an accumulation"
    ),
    FindingCause.GRADIENT_IS_A_SHARD: (
        "a rank has only its own shard of each gradient, and nothing here adds up the ranks' results"
    ),
    FindingCause.STEP_USES_OTHER_COPY: (
        "the optimizer adds each gradient to an fp32 sum of its own, and steps with that sum"
    ),
    FindingCause.GRADIENT_STILL_SCALED: "under fp16 the engine divides by the loss scale only inside its step",
    FindingCause.DDP_WAITS_FOR_UNUSED_WEIGHT: (
        "DDP averages gradients in buckets, and waits for the gradient of every weight that was trainable when it "
        "wrapped the model"
    ),
    FindingCause.COLLECTIVE_CUTS_GRADIENT: (
        "`{operation}` is no part of autograd: its result is a constant, so no gradient goes back through it to the "
        "weights that made its input"
    ),
    FindingCause.REDUCTION_HAS_NO_BACKWARD: (
        "`{operation}` is no part of autograd. Every rank's loss now depends on the tensor that was sent, but backward "
        "gives each rank's tensor only the gradient of that rank's own loss"
    ),
    FindingCause.SUM_OVER_RANKS_THEN_AVERAGED: (
        "`{operation}` is no part of autograd, so each rank gets the gradient of its own term of the sum. {engine} "
        "then averages those gradients, where the sum needs them added"
    ),
    FindingCause.WEIGHT_IN_SEVERAL_BACKWARDS: (
        "a reentrant checkpoint runs a backward pass of its own. A weight that is also used outside that checkpoint, "
        "or in a second one, gets a gradient in each pass, and DDP takes only one"
    ),
    FindingCause.CHECKPOINT_HIDES_USE: (
        "a reentrant checkpoint builds no graph in forward, so `find_unused_parameters=True` takes the weights inside "
        "it for unused and marks them ready. Then their gradients arrive"
    ),
    FindingCause.WEIGHT_USED_OUTSIDE_FORWARD: (
        "the output of the wrapper's forward does not depend on this weight, so `find_unused_parameters=True` marked "
        "it ready. But the loss uses it outside that forward, and its gradient arrived"
    ),
    FindingCause.SECOND_BACKWARD_OF_FORWARD: (
        "DDP takes one gradient for each weight after a forward, and an earlier backward had given it this weight's"
    ),
    FindingCause.CLEAR_MISSES_PARTITIONS: (
        "backward had moved the gradient into the optimizer's partitions, which this call does not reach"
    ),
    FindingCause.OTHER_ENGINES_BACKWARD: (
        "an engine keeps every gradient that reaches its weights until its own next step"
    ),
    FindingCause.CLEARED_DURING_ACCUMULATION: (
        "the engine adds up `gradient_accumulation_steps` micro-batches, and this call leaves it only the last"
    ),
    FindingCause.CLIPPED_DURING_ACCUMULATION: (
        "under `no_sync` the gradient is this rank's own sum so far. Each rank scales it by another factor, and the "
        "earlier micro-batches are scaled again and again"
    ),
    FindingCause.ACCUMULATED_TWICE: (
        "the engine updates only at every `gradient_accumulation_steps`-th call of `step()`, and the loop skips "
        "calls of `step()` as well"
    ),
    # never-trained
    FindingCause.FROZEN_WHEN_OPTIMIZER_BUILT: "they were frozen when the optimizer was built, so it was not given them",
    FindingCause.OPTIMIZER_HOLDS_GATHERED_COPIES: (
        "the optimizer was built while the weights were gathered, as they are after a forward with no backward, and "
        "took those temporary tensors in place of the shards"
    ),
    FindingCause.OPTIMIZER_HOLDS_OTHER_TENSORS: (
        "backward gave gradients to these weights, and the optimizer was built from other tensors"
    ),
    FindingCause.NO_GRADIENTS_AT_STEP: (
        "a backward had run, but it did not reach them, or their gradients were cleared before the step"
    ),
    FindingCause.CLIENT_OPTIMIZER_STEPPED: (
        "`deepspeed.initialize` replaced this optimizer's weights with master copies, and only `engine.step()` gives "
        "those copies gradients"
    ),
    FindingCause.ENGINE_NEVER_STEPPED: (
        "each engine steps only its own weights, and this engine's `step()` was never called"
    ),
    FindingCause.ACCUMULATION_NEVER_ENDED: (
        "the engine updates at every `gradient_accumulation_steps`-th call of `step()`, and there were fewer calls"
    ),
    FindingCause.SCHEDULE_ENDED_EARLY: "the schedule had run its course long before the training did{also}",
    FindingCause.FROZEN_AT_INITIALIZE: (
        "they were frozen at `deepspeed.initialize`, and the engine trains only the weights that are trainable at "
        "that moment"
    ),
    # lost-precision
    FindingCause.UPDATE_BELOW_SPACING: (
        "`{optimizer}` steps {dtype} values, with no copy in float32. An update of less than about 1/{ratio:,} of a "
        "value rounds away, and the learning rate is {rate}"
    ),
    FindingCause.ROUNDED_FREQUENCIES: (
        "its values are frequencies: they are multiplied, and the products go into `{operator}`. They are off by up "
        "to {error:.2%}, and the angle's error grows with the other factor, such as a token's position"
    ),
    FindingCause.ROUNDED_ANGLES: "its values go into `{operator}` as angles, and are off by up to {error:.2f} radians",
    FindingCause.ROUNDED_WHOLE_NUMBERS: (
        "it holds whole numbers, and {dtype} has them all only up to {limit:,}. Beyond that, neighbours became equal: "
        "those that were used are off by up to {error:g}"
    ),
    FindingCause.ROUNDING_MAGNIFIED: (
        "a difference of nearly equal numbers leaves little but the rounding error: for some of its values, the "
        "result is off by {error:.0%}"
    ),
    FindingCause.IMAGINARY_PART_DROPPED: "a module's cast takes complex buffers too, and keeps only their real part",
    FindingCause.COUNTER_IN_NARROW_FLOAT: (
        "it holds whole numbers that rise from step to step, and {dtype} has them all only up to {limit:,}. There, "
        "adding 1 changes nothing"
    ),
    # uninitialized
    FindingCause.SKIPPED_BY_FROM_PRETRAINED: (
        "`from_pretrained` builds on the meta device, which drops the constructor's values; it loaded none for "
        "{names}, and `_init_weights` wrote {written}"
    ),
    FindingCause.RANK_LOADED_NOTHING: "{ranks} loaded nothing, and got no values from another rank",
    FindingCause.TIE_UNDONE: "`{allocator}` undid the tie of {name} to {tied_to}",
    FindingCause.NON_PERSISTENT_BUFFER: "a non-persistent buffer is in no state dict, so no load fills {names}",
    FindingCause.KEY_MISSING: "`{loader}` found no key for {names}",
    FindingCause.KEY_HAS_OTHER_PREFIX: "`{loader}` found no key for {names}, and left the key `{key}` unused",
    FindingCause.KEYS_NAMED_OTHERWISE: (
        "the checkpoint has `{key}` where the model has `{name}`, and a lenient load skips what does not match"
    ),
    FindingCause.STATE_DICT_IS_NESTED: (
        "the weights are one level down, under `{key}`, and `strict=False` skips what does not match"
    ),
    FindingCause.STATE_DICT_IS_EMPTY: "`strict=False` accepts a state dict with no keys",
    FindingCause.NO_KEY_MATCHES: (
        "no key is one of the model's names, such as `{name}`, and `strict=False` skips what does not match"
    ),
    FindingCause.NEVER_WRITTEN: "nothing put values into {names} between `{allocator}` and this use",
    FindingCause.OPTIMIZER_HAD_NO_STATE: (
        "`dcp.load` fills only the entries that its dict has, and the optimizer had no state yet"
    ),
    FindingCause.STATE_LOADED_INTO_COPY: "the dict's tensors are not the optimizer's own, and nothing put them back",
    FindingCause.SETTINGS_NOT_PUT_BACK: (
        "`dcp.load` fills tensors in place, but numbers reach the optimizer only when the dict is put back"
    ),
    # wrong-data
    FindingCause.LOADER_NOT_SPLIT: "nothing divides the data set among the ranks, so {result}",
    FindingCause.STREAM_NOT_SPLIT: (
        "an `IterableDataset` has no sampler, and this one yields the same samples on each of these ranks"
    ),
    FindingCause.SAME_PART: "`{sampler}` takes part {part} of {parts} on each of these ranks",
    FindingCause.SAME_PICKS: (
        "the samples are picked at random, from a generator that is in the same state on each of these ranks"
    ),
    FindingCause.BATCH_NOT_CUT: "the batch does not depend on the rank, so more ranks only compute the same gradient",
    FindingCause.STRIDE_TOO_SHORT: (
        "the ranks start at different places in the data, but each moves on by less than all of them have read"
    ),
    FindingCause.WORKERS_NOT_SPLIT: "each worker has its own copy of the `IterableDataset`, and reads all of it",
    FindingCause.SAMPLER_SEEDS_DIFFER: (
        "each rank shuffles the whole data set by `seed + epoch` and takes its slice of that order. That sum differs "
        "between the ranks, so the slices overlap, and other samples are in none"
    ),
    FindingCause.PARTS_OVERLAP: "the ranks do not take separate parts of one order of the data set",
    FindingCause.SUBSETS_DIFFER: "each rank made another `Subset` of the data set, and these overlap",
    FindingCause.SPLIT_TWICE: "{first} gives each rank its part of the data, and {second} divides that part again",
    FindingCause.TOO_MANY_PARTS: "`{sampler}` cuts the data into {parts} parts, and the ranks take only {taken}",
    FindingCause.EPOCH_NOT_SET: "`{sampler}` shuffles by `seed + epoch`, and only `set_epoch` changes its epoch",
    FindingCause.SHUFFLE_RESEEDED: "the sampler shuffles, but its generator starts each epoch in the same state",
    FindingCause.SAME_RANDOM_STATE: (
        "the ranks' samples differ, but their random generators are in the same state. So a step sees only as many "
        "different draws as on one rank"
    ),
    FindingCause.SLICES_NEED_ONE_BATCH: (
        "each of these ranks computes a slice of every layer's result, and the slices are added up. From different "
        "batches, the sum belongs to none of them"
    ),
    # unsharded-mismatch and out-of-memory
    FindingCause.FIRST_DIFFERENCE: "this is the first value that differs{measure}",
    FindingCause.PEAK_EXCEEDS_GPU: "a rank needs {peak} at its peak, {excess} too much",
    FindingCause.FRAGMENTED: "the tensors take {peak}, but the allocator's free memory lies in pieces between them",
    FindingCause.BREAKS_GPU_RULE: "{rule}",
    # world-size-mismatch
    FindingCause.RANKS_DIVIDE_BY_OWN_COUNTS: (
        "the ranks divide their losses by different counts, {counts}, and then the ranks are averaged. One rank "
        "divides by {total}. So a token or sample on rank {lightest} counts {times} times as much as one on rank "
        "{heaviest}"
    ),
    FindingCause.GLOBAL_COUNT_THEN_AVERAGED: "the loss is divided by the global count, and then the ranks are averaged",
    FindingCause.LOSS_DIVIDED_BY_RANKS: (
        "each rank's mean loss is divided by the number of ranks, and then the ranks are averaged"
    ),
    FindingCause.LOSS_MULTIPLIED_BY_RANKS: (
        "the loss is multiplied by the number of ranks, though averaging the ranks would give the mean without that"
    ),
    FindingCause.SUM_THEN_AVERAGED: "the loss is a sum over each rank's samples, and the ranks are averaged, not added",
    FindingCause.GRADIENTS_ADDED: "each rank's loss is its own mean, and the ranks' gradients are added, not averaged",
    FindingCause.GRADIENTS_DIVIDED_AGAIN: (
        "the loss is right, but the gradients are divided by the number of ranks once more than averaging takes"
    ),
    FindingCause.GRADIENT_SCALED: "the number of ranks enters the loss or its gradients once too often, or too seldom",
    FindingCause.SOME_GRADIENTS_SCALED: (
        "the other weights' gradients are right, so the factor comes in on the way back from the loss to these weights"
    ),
    FindingCause.SCHEDULER_MOVES_FOR_EACH_RANK: "the scheduler moves {times} for each move on one rank, and {effect}",
    FindingCause.SCHEDULE_TOO_SHORT: "the schedule is sized for fewer steps than the ranks take: the rate {effect}",
    FindingCause.SCHEDULE_TOO_LONG: (
        "the schedule is sized for the {alone} steps that one rank takes, and the ranks take only {steps}"
    ),
    # resume-mismatch
    FindingCause.WEIGHTS_NOT_RESTORED: (
        "the job read its checkpoint, but its first step began with other values than those that it had when it saved"
    ),
    FindingCause.OPTIMIZER_NOT_RESTORED: (
        "the weights were restored, but the optimizer's first step began without the state that it had built up"
    ),
    FindingCause.STEP_COUNT_NOT_RESTORED: (
        "the optimizer's state was restored, but not its count of steps, by which Adam scales that state"
    ),
    FindingCause.SCHEDULE_NOT_RESTORED: (
        "the weights and the optimizer were restored, but not the position in the learning rate's schedule"
    ),
    FindingCause.DATA_POSITION_NOT_RESTORED: (
        "the position in the data was not restored, so each restart repeats or skips batches"
    ),
    # crash. Where the title says it all, there is no sentence
    FindingCause.EXCEPTION: "",
    FindingCause.ATTRIBUTE_HIDDEN_BY_WRAPPER: (
        "`{attribute}` belongs to the model, and this is the `{wrapper}` around it, which hands no attributes on"
    ),
    FindingCause.INPUT_OF_OTHER_DTYPE: "{layer} has {weights} weights, and got a {given} input{by}",
    FindingCause.UNIT_OF_SEVERAL_DTYPES: (
        "FSDP gathers a unit's weights in one tensor, which has one dtype. This unit has {names} in {odd}, and the "
        "rest in {usual}"
    ),
    FindingCause.UNIT_PARTLY_FROZEN: (
        "FSDP1 makes one parameter of a unit's weights, which trains or does not. This unit has {names} {odd}, and "
        "the rest {usual}"
    ),
    FindingCause.NESTED_GATHER: (
        "DeepSpeed refuses a `GatheredParameters` block for a weight that an open block already holds{by}"
    ),
    FindingCause.REFUSED_BY_LIBRARY: "{reason}",
    FindingCause.FATAL_SIGNAL: "",
    FindingCause.EXIT_STATUS: "",
    FindingCause.STOPPED_BY_SIGNAL: "",
    FindingCause.HANG: "",
    FindingCause.RANK_SLOW: "the rank may only be slow: no deadlock is proven",
    FindingCause.RANK_SILENT: (
        "the rank's record stops: it is frozen or was killed, or this copy of its stream file is out of date"
    ),
    FindingCause.LATE_FOR_TIMEOUT: "the rank had not joined the collective when the time-out ran out",
    FindingCause.LATE_FOR_FAILURE: "the rank had not joined the collective when the others failed",
    FindingCause.REPAIR_FAILED: "{reason}",
    FindingCause.OUT_OF_MEMORY: "{error}",
    FindingCause.KILLED: "unless somebody sent this signal, the system ended the rank for lack of memory",
    FindingCause.EXITED_EARLY: "the process ended at once, with no exception and no exit handler",
    FindingCause.SILENT_WHILE_OTHERS_WAIT: (
        "the ranks that report a failed collective are those that joined it, so the suspect is a rank that does not"
    ),
    FindingCause.ALL_IN_ONE_COLLECTIVE: (
        "no rank that was seen stands apart. That leaves a rank that was not seen, the network or a GPU, and ranks "
        "that reach this collective with different tensors or after a different number of others"
    ),
    FindingCause.ENDED_FROM_OUTSIDE: "no rank had failed before that",
    FindingCause.VANISHED: (
        "the rank's record stops with no exception and no exit, as after a kill, and then a collective failed"
    ),
    FindingCause.ENDED_WHILE_BUSY: "no deadlock was proven: given time, the run may have gone on",
}
