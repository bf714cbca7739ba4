"""What is measured. A new benchmark is an `Operation`, and an entry here."""

from dataclasses import dataclass, replace

import torch

from bench.speed import classic, objectives, vocabulary
from bench.speed import operations as ops
from bench.speed import smaller_operations as small
from bench.speed.data import Layout
from bench.speed.grpo_step import GRPO_STEP
from bench.speed.operations import Operation


@dataclass(frozen=True)
class Workload:
    """A row of the first table: every side, on one layout."""

    operation: Operation
    layout: Layout
    speedup: float | None = None  # A target: at least this over eager and torch.compile.
    speedup_over_verl: float | None = None  # Likewise, where verl is installed.
    slowdown_from_floor: float | None = None  # To be within this meets any target.

    def __str__(self) -> str:
        return f"{self.operation.name}, {self.layout}"


@dataclass(frozen=True)
class Sweep:
    """Rows of the second table: rlguard alone, on layouts that are compared with the first."""

    operation: Operation
    layouts: list[Layout]

    def __str__(self) -> str:
        return f"{self.operation.name}, layouts"


TOKENS = Layout((512, 8192))
TEN_TIMES = Layout((5120, 8192))
ROWS = replace(TOKENS, dim=-1)
COLUMNS = replace(TOKENS, dim=0)
VERL_TOKENS = replace(TOKENS, mask_dtype=torch.int64)  # As verl holds it; its GAE refuses bool.
LOGITS = Layout((64, 151_936))

WORKLOADS = [
    Workload(ops.PPO, TOKENS, speedup=2.5, slowdown_from_floor=1.15),
    Workload(ops.PPO, Layout((8, 1024)), speedup=3),
    *(
        Workload(loss, TOKENS, speedup=2, slowdown_from_floor=1.15)
        for loss in (
            *(ops.GSPO, ops.CISPO, ops.SAPO, ops.GMPO, ops.REINFORCE),
            *(ops.K3, ops.VALUE_LOSS, ops.AGGREGATE),
        )
    ),
    Workload(ops.GAE, VERL_TOKENS, speedup_over_verl=150),
    Workload(ops.ROLLOUT_METRICS, TOKENS, speedup_over_verl=10),
    Workload(ops.ROLLOUT_METRICS, VERL_TOKENS, speedup_over_verl=10),
    Workload(ops.ROLLOUT_CORRECTION, VERL_TOKENS),
    Workload(GRPO_STEP, VERL_TOKENS, slowdown_from_floor=1.8),
    Workload(ops.MASKED_STATS, TOKENS, speedup=4, slowdown_from_floor=1.15),
    Workload(ops.MASKED_MEAN, TOKENS),
    Workload(ops.WHITEN, TOKENS),
    Workload(ops.MASKED_LOG_RATIO, TOKENS),
    Workload(ops.L2_NORMALIZE, ROWS),
    Workload(ops.PEARSON, TOKENS),
    Workload(ops.GROUP_NORMALIZE, Layout((512, 8)), speedup=3),
    Workload(ops.APPLY_TEMPERATURE, LOGITS, slowdown_from_floor=1.15),
    Workload(
        vocabulary.TOKEN_LOG_PROBS,
        Layout((256, 151_936), dtype=torch.bfloat16),
        speedup=7,
    ),
    # With AVX-512, torch.compile does not vectorise rows this short.
    Workload(replace(vocabulary.TOKEN_LOG_PROBS, compiled=False), Layout((2**18, 4))),
    Workload(vocabulary.CATEGORICAL_KL, LOGITS, speedup=3),
    Workload(vocabulary.SAMPLE_TOP_P, LOGITS, speedup=40),
    Workload(vocabulary.SAMPLE_TOP_K, LOGITS, speedup=5),
    Workload(vocabulary.SAMPLE_TOP_P, Layout((2**18, 4))),
    Workload(small.SCAN, Layout(small.GRADIENTS_SHAPE), slowdown_from_floor=1.15),
    Workload(small.CATEGORICAL_JS, LOGITS),
    Workload(small.LINEAR_LOG_PROBS, Layout((32_768, 256))),
    Workload(small.HALF_MASKED_HEAD, Layout((32_768, 256)), speedup=1.6),
    Workload(small.RUNNING_UPDATE, TOKENS, speedup=2),
    Workload(small.RUNNING_STATS, TOKENS),
    *(Workload(operation, Layout((4096, 1024))) for operation in (small.RETURNS, small.VTRACE)),
    *(
        Workload(operation, TOKENS)
        for operation in (small.SCREEN, small.LOG1MEXP, small.TANH_NORMAL)
    ),
]

# Each operation again at the sizes of classic RL, where a call's overhead decides.
WORKLOADS += [
    Workload(
        replace(each.operation, name=f"small {name}", peers={}, compiled=False),
        Layout(shape, each.layout.dim),
        speedup=1,
    )
    for name, each in {each.operation.name: each for each in WORKLOADS}.items()
    if not name.startswith(("gradient scan", "linear"))  # Their shapes are a model's.
    for shape in ((1, 64) if "top-k" in name else (8, 8), (32, 64))
]

FURTHER = [
    *((operation, TOKENS) for operation in (*objectives.ON_TOKENS, *classic.STATISTICS)),
    *((operation, LOGITS) for operation in objectives.ON_LOGITS),
    *((operation, Layout((2**16, 17))) for operation in classic.GAUSSIANS),
    (objectives.WEIGHTED_BASELINE, Layout((512, 8))),
    (classic.N_STEP, Layout((4096, 128))),
    (classic.RETRACE, Layout((32, 4096))),
    (classic.TWO_HOT, Layout((64, 64))),
    (classic.PROJECTION, Layout((512, 51))),
]
WORKLOADS += [
    Workload(replace(operation, name=f"further: {operation.name}"), layout, speedup=1.5)
    for operation, layout in FURTHER
]


def shapes(usual: Layout) -> list[Layout]:
    awkward = [(1, 2**22), (2**20, 4), (2**16, 64), (513, 8191), (113_359, 37)]
    return [replace(usual, shape=shape) for shape in awkward]


def dtypes(usual: Layout) -> list[Layout]:
    return [replace(usual, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]


def all_layouts(usual: Layout) -> list[Layout]:
    masks = [replace(usual, mask_dtype=dtype) for dtype in (torch.int64, torch.float32)]
    nans = [replace(usual, nan_share=share) for share in (0.01, 0.5)]
    others = [replace(usual, subnormal=True), replace(usual, shape=TEN_TIMES.shape)]
    return [usual, *shapes(usual), *masks, *dtypes(usual), *nans, *others]


LEADING_DIMENSION = [COLUMNS, replace(COLUMNS, shape=(2**20, 4))]

SWEEPS = [
    Sweep(small.COPY, [TOKENS, TEN_TIMES]),
    Sweep(ops.PPO, all_layouts(TOKENS)),
    Sweep(ops.MASKED_STATS, all_layouts(TOKENS)),
    Sweep(
        replace(ops.MASKED_STATS, name="masked_stats by row"),
        [ROWS, *shapes(ROWS), *LEADING_DIMENSION],
    ),
    Sweep(ops.WHITEN, all_layouts(TOKENS)),
    Sweep(replace(ops.WHITEN, name="whiten by row"), [ROWS, *shapes(ROWS), *LEADING_DIMENSION]),
    Sweep(ops.L2_NORMALIZE, [ROWS, *shapes(ROWS), *dtypes(ROWS), *LEADING_DIMENSION]),
    Sweep(
        small.RETURNS_ALONG,
        [replace(ROWS, shape=(2048, 2048)), replace(COLUMNS, shape=(2048, 2048))],
    ),
    Sweep(ops.MASKED_LOG_RATIO, all_layouts(TOKENS)),
    Sweep(ops.APPLY_TEMPERATURE, [TOKENS, *shapes(TOKENS), *dtypes(TOKENS)]),
]
