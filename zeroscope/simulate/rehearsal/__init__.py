"""A rehearsal inside a rank: a small model, a short schedule, and the state that a resumed job is compared in."""
