"""The DeepSpeed adapter."""

from zeroscope.capture.uses.callers import CallerRole, declare_role

declare_role(__name__, CallerRole.RUNTIME)
