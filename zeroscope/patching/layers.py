"""The order in which patches on one function are stacked."""

from enum import IntEnum


class Layer(IntEnum):
    """When a library is imported, the layers patch it in this order. So a call passes through them in reverse.

    Some stand-ins are made only once the program names CUDA, and lie over capture. Their modules call `declare_role`,
    so that capture looks past their frames.
    """

    STAND_IN = 0
    """What the program would have on its cluster: launchers, GPUs and files."""
    CAPTURE = 1
    """It sees the program's calls as they were made, before a stand-in changes them."""
    TWIN = 2
    """It takes the sharding out of a call, so capture records the run that is really made."""
