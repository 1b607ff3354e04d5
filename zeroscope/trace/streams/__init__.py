"""A rank's stream: writing it, finding it, and joining several into one run."""
