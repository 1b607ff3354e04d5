"""Has torch choose the operators and dtypes that it would on a GPU, through kernels registered with its dispatcher."""

from zeroscope.capture.uses.callers import CallerRole, declare_role

declare_role(__name__, CallerRole.DISPATCH)
