"""One adapter for each system that shards or replicates a model."""
