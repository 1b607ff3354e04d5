"""The causes that rules tell apart. `zeroscope.analysis.explain.causes` has the sentence for each."""

from __future__ import annotations

from enum import auto

from zeroscope.trace.catalog import OpenEnum


class FindingCause(OpenEnum):
    """Why a finding happened. It is stored as its name in lower case."""

    UNKNOWN = ""
    """As in a verdict of format 1 or 2."""

    # Why a weight was not whole when it was used
    NOT_GATHERED = auto()
    FORWARD_CALLED_DIRECTLY = auto()
    ALIAS_OF_PLACEHOLDER = auto()
    NO_HOOKS_YET = auto()
    PREFETCH_UNFINISHED = auto()
    STORED_REFERENCE = auto()
    HOOKS_DID_NOT_HOLD = auto()
    OTHER_MODULES_WEIGHT = auto()
    RELEASED_INSIDE_BLOCK = auto()
    INSIDE_OPTIMIZER_STEP = auto()
    BLOCK_ENDED = auto()
    OUTSIDE_ENGINE_FORWARD = auto()
    SUMMONED_ON_RANK_0_ONLY = auto()
    STORED_FSDP1_PARAMETER = auto()
    MADE_FROM_SHARD = auto()
    OTHER_FSDP1_UNIT = auto()
    OUTSIDE_FSDP1_WRAPPER = auto()
    ENTERED_BY_OTHER_METHOD = auto()
    OUTSIDE_FSDP2_FORWARD = auto()
    FSDP2_UNIT_NOT_CALLED = auto()
    TRANSFORMERS_LOADER = auto()
    REPARAMETRIZED_WHILE_PARTITIONED = auto()

    # no-engine
    NO_HOOKS = auto()
    CALLED_BEFORE_INITIALIZE = auto()
    NOT_A_SUBMODULE = auto()
    ENGINE_BELOW_STAGE_3 = auto()
    NEVER_GIVEN_TO_ENGINE = auto()

    # lucky-use
    NOT_YET_RELEASED = auto()
    SINGLE_RANK = auto()
    PERSISTENT = auto()
    PREFETCHED = auto()
    WITHIN_REUSE_DISTANCE = auto()
    KEPT_BY_SHARDING_STRATEGY = auto()

    # placeholder-shape
    SIZE_OF_PLACEHOLDER = auto()
    SIZE_OF_FLAT_SHARD = auto()

    # lost-write
    RELEASE_STORES_NOTHING = auto()
    TRANSFORMERS_UNAWARE_OF_ZERO = auto()
    PARTITIONED_DURING_CONSTRUCTION = auto()
    WRITE_TO_OLD_GATHER = auto()
    WRITER_IS_NOT_MODIFIER_RANK = auto()
    OVERWRITTEN_BY_MASTER_COPY = auto()
    NO_MODIFIER_RANK = auto()
    WRITE_DURING_FORWARD = auto()
    PARTITION_NOT_TOLD = auto()
    WRITE_TO_RESIDENT_COPY = auto()
    FOREIGN_OPTIMIZER = auto()
    FLAT_PARAMETER_REPOINTED = auto()
    SUMMON_WRITTEN_ON_SOME_RANKS = auto()
    RESHARD_STORES_NOTHING = auto()
    NO_WRITEBACK = auto()

    # stale-alias
    GATHERED_MEMORY_FREED = auto()
    ALIAS_FROM_BEFORE_PARTITIONING = auto()
    ALIAS_OF_OLD_GATHER = auto()
    ROOT_UNIT_STILL_GATHERED = auto()

    # empty-save
    STATE_DICT_GATHERS_NOTHING = auto()
    COPY_GATHERS_NOTHING = auto()
    OPTIMIZER_SHARD_SAVED = auto()
    DTENSOR_SHARD_SAVED = auto()
    DTENSOR_GIVEN_TO_SAFETENSORS = auto()
    AUTOTP_SLICE_SAVED = auto()
    LOCAL_EXPERTS_SAVED = auto()
    SAVED_WITHOUT_FSDP1_WRAPPER = auto()

    # released-before-backward
    FROZEN_AND_RECOMPUTED = auto()
    OUTPUT_HIDES_TENSORS = auto()
    USED_OUTSIDE_MODULES = auto()
    TENSOR_NOT_RETURNED = auto()

    # replaced-parameter
    TIED_BY_MEMORY_ONLY = auto()
    UNTIED_BY_TO_EMPTY = auto()
    UNKNOWN_TO_ENGINE = auto()
    OPTIMIZER_HOLDS_OLD = auto()
    TIE_SPLIT_ACROSS_UNITS = auto()
    SET_ON_WRAPPER = auto()
    ADDED_AFTER_WRAPPING = auto()

    # not-sharded
    NEVER_RELEASED = auto()
    MODULE_NOT_REGISTERED = auto()
    SINGLE_UNIT = auto()
    OUTSIDE_UNITS = auto()
    LOADED_BEFORE_REQUEST = auto()
    REQUEST_UNMET = auto()
    OTHER_SYSTEM_TOOK_MODEL = auto()
    NO_COMMUNICATION = auto()
    NO_PROCESS_GROUP = auto()
    SETTINGS_EXCEED_MODEL = auto()
    STAGE_NOT_SET = auto()
    GROUP_OF_ONE = auto()
    MOSTLY_PERSISTENT = auto()

    # needless-gather
    PREFETCH_ORDER_DROPPED = auto()
    GATHERED_FOR_EACH_TOKEN = auto()

    # rank-divergence
    TIMEOUT_CAUGHT = auto()
    REPAIR_ON_SOME_RANKS = auto()
    EXTRA_COLLECTIVE = auto()
    METRIC_ON_SOME_RANKS = auto()
    DIFFERENT_WEIGHTS = auto()
    DIFFERENT_COLLECTIVES = auto()
    COLLECTIVE_NOT_JOINED = auto()
    DIFFERENT_MODULE_ORDER = auto()
    DIFFERENT_BACKWARD_GRAPHS = auto()
    WAITING_IN_DIFFERENT_PLACES = auto()

    # layout-mismatch
    CODE_EXPECTS_FULL_WIDTH = auto()
    LAYER_EXPECTS_SLICE = auto()
    LAYER_EXPECTS_FULL_WIDTH = auto()
    SLICED_BY_HAND = auto()
    PLAN_ENTRY_UNMATCHED = auto()
    DTENSOR_MIXED_WITH_TENSOR = auto()
    FLAT_PARTITION = auto()

    # replica-mismatch
    SHAPES_DIFFER = auto()
    BUFFER_FROM_OWN_BATCHES = auto()
    LOADED_ON_SOME_RANKS = auto()
    LOAD_NOT_SENT = auto()
    LOADED_DIFFERENT_VALUES = auto()
    HYBRID_SHARD_OF_ONE = auto()
    UNFROZEN_AFTER_WRAPPING = auto()
    OUTSIDE_WRAPPED_MODEL = auto()
    TP_REPLICAS_UNSYNCHRONISED = auto()
    TP_GRADIENTS_DIFFER = auto()
    DDP_WRAPPER_BYPASSED = auto()
    GRADIENTS_NOT_AVERAGED = auto()
    CHANGED_ON_SOME_RANKS = auto()
    REPLICAS_STARTED_APART = auto()
    CHANGED_AFTER_INITIALIZE = auto()

    # wrong-gradient
    GRADIENT_MOVED = auto()
    GRADIENT_CONSUMED = auto()
    GRADIENT_NOT_REDUCED_YET = auto()
    GRADIENT_IS_A_SHARD = auto()
    STEP_USES_OTHER_COPY = auto()
    GRADIENT_STILL_SCALED = auto()
    DDP_WAITS_FOR_UNUSED_WEIGHT = auto()
    CLEAR_MISSES_PARTITIONS = auto()
    OTHER_ENGINES_BACKWARD = auto()
    CLEARED_DURING_ACCUMULATION = auto()
    ACCUMULATED_TWICE = auto()
    CLIPPED_DURING_ACCUMULATION = auto()
    COLLECTIVE_CUTS_GRADIENT = auto()
    REDUCTION_HAS_NO_BACKWARD = auto()
    SUM_OVER_RANKS_THEN_AVERAGED = auto()
    WEIGHT_IN_SEVERAL_BACKWARDS = auto()
    CHECKPOINT_HIDES_USE = auto()
    WEIGHT_USED_OUTSIDE_FORWARD = auto()
    SECOND_BACKWARD_OF_FORWARD = auto()

    # never-trained
    FROZEN_WHEN_OPTIMIZER_BUILT = auto()
    OPTIMIZER_HOLDS_GATHERED_COPIES = auto()
    OPTIMIZER_HOLDS_OTHER_TENSORS = auto()
    NO_GRADIENTS_AT_STEP = auto()
    CLIENT_OPTIMIZER_STEPPED = auto()
    ENGINE_NEVER_STEPPED = auto()
    ACCUMULATION_NEVER_ENDED = auto()
    FROZEN_AT_INITIALIZE = auto()
    SCHEDULE_ENDED_EARLY = auto()

    # lost-precision
    UPDATE_BELOW_SPACING = auto()
    ROUNDED_FREQUENCIES = auto()
    ROUNDED_ANGLES = auto()
    ROUNDED_WHOLE_NUMBERS = auto()
    ROUNDING_MAGNIFIED = auto()
    IMAGINARY_PART_DROPPED = auto()
    COUNTER_IN_NARROW_FLOAT = auto()

    # uninitialized
    SKIPPED_BY_FROM_PRETRAINED = auto()
    RANK_LOADED_NOTHING = auto()
    TIE_UNDONE = auto()
    NON_PERSISTENT_BUFFER = auto()
    KEY_MISSING = auto()
    KEY_HAS_OTHER_PREFIX = auto()
    KEYS_NAMED_OTHERWISE = auto()
    STATE_DICT_IS_NESTED = auto()
    STATE_DICT_IS_EMPTY = auto()
    NO_KEY_MATCHES = auto()
    NEVER_WRITTEN = auto()
    OPTIMIZER_HAD_NO_STATE = auto()
    STATE_LOADED_INTO_COPY = auto()
    SETTINGS_NOT_PUT_BACK = auto()

    # wrong-data
    LOADER_NOT_SPLIT = auto()
    STREAM_NOT_SPLIT = auto()
    SAME_PART = auto()
    SAME_PICKS = auto()
    BATCH_NOT_CUT = auto()
    STRIDE_TOO_SHORT = auto()
    WORKERS_NOT_SPLIT = auto()
    SAMPLER_SEEDS_DIFFER = auto()
    PARTS_OVERLAP = auto()
    SUBSETS_DIFFER = auto()
    SPLIT_TWICE = auto()
    TOO_MANY_PARTS = auto()
    EPOCH_NOT_SET = auto()
    SHUFFLE_RESEEDED = auto()
    SAME_RANDOM_STATE = auto()
    SLICES_NEED_ONE_BATCH = auto()

    # unsharded-mismatch and out-of-memory
    FIRST_DIFFERENCE = auto()
    PEAK_EXCEEDS_GPU = auto()
    FRAGMENTED = auto()

    # world-size-mismatch
    RANKS_DIVIDE_BY_OWN_COUNTS = auto()
    GLOBAL_COUNT_THEN_AVERAGED = auto()
    LOSS_DIVIDED_BY_RANKS = auto()
    LOSS_MULTIPLIED_BY_RANKS = auto()
    SUM_THEN_AVERAGED = auto()
    GRADIENTS_ADDED = auto()
    GRADIENTS_DIVIDED_AGAIN = auto()
    GRADIENT_SCALED = auto()
    SOME_GRADIENTS_SCALED = auto()
    SCHEDULER_MOVES_FOR_EACH_RANK = auto()
    SCHEDULE_TOO_SHORT = auto()
    SCHEDULE_TOO_LONG = auto()

    # device-mismatch
    BREAKS_GPU_RULE = auto()

    # resume-mismatch
    WEIGHTS_NOT_RESTORED = auto()
    OPTIMIZER_NOT_RESTORED = auto()
    STEP_COUNT_NOT_RESTORED = auto()
    SCHEDULE_NOT_RESTORED = auto()
    DATA_POSITION_NOT_RESTORED = auto()

    # crash
    EXCEPTION = auto()
    ATTRIBUTE_HIDDEN_BY_WRAPPER = auto()
    NESTED_GATHER = auto()
    REFUSED_BY_LIBRARY = auto()
    INPUT_OF_OTHER_DTYPE = auto()
    UNIT_OF_SEVERAL_DTYPES = auto()
    UNIT_PARTLY_FROZEN = auto()
    FATAL_SIGNAL = auto()
    EXIT_STATUS = auto()
    STOPPED_BY_SIGNAL = auto()
    HANG = auto()
    RANK_SLOW = auto()
    RANK_SILENT = auto()
    LATE_FOR_TIMEOUT = auto()
    LATE_FOR_FAILURE = auto()
    REPAIR_FAILED = auto()
    OUT_OF_MEMORY = auto()
    KILLED = auto()
    EXITED_EARLY = auto()
    VANISHED = auto()
    SILENT_WHILE_OTHERS_WAIT = auto()
    ALL_IN_ONE_COLLECTIVE = auto()
    ENDED_FROM_OUTSIDE = auto()
    ENDED_WHILE_BUSY = auto()
