"""The DeepSpeed adapter. Each of DeepSpeed's private names appears in one of its files."""

from zeroscope.capture.uses.callers import CallerRole, declare_role

declare_role(__name__, CallerRole.RUNTIME)
