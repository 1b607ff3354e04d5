"""The unsharded twin of `--verify`: the same program, with ZeRO, FSDP and tensor parallelism switched off."""
