"""Small training programs with one fault each, for `zeroscope demo`. They download nothing."""

DEMOS = {
    "codebook": ("unguarded-read", "a ZeRO-3 codebook is read outside the engine's forward"),
    "lost-write": ("lost-write", "new token embeddings are initialised in a gather that drops the write, silently"),
    "hang": ("rank-divergence", "only rank 0 evaluates a ZeRO-3 model, so the job would hang"),
    "tensor-parallel": ("layout-mismatch", "a tensor-parallel plan leaves out one projection of a gated block"),
}
"""Each demo's name, with the kind of finding that it shows and its story."""
