"""The warm start: a server that has made the slow imports, and forks each run from itself."""
