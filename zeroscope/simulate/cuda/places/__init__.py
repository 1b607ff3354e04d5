"""Where each tensor would be in the GPU job, though all are on the CPU here, and what CUDA refuses because of that.

A storage never changes its place, so the place is kept on it. It is certain only where it follows from calls that name
a device without doubt. A place that is not certain never leads to an error.
"""

from zeroscope.capture.uses.callers import CallerRole, declare_role

declare_role(__name__, CallerRole.DISPATCH)
