"""Executes the assembly that RADV prints, from gfx8 to gfx12, in NumPy.

It knows the instructions that our kernels compile to, and stops at any other. It reports an access outside a launch's
tensors, and a race in shared memory. It knows nothing of time, and trusts the compiler's waits.
"""

from .dispatch import Dispatch, Profile, execute
from .memory import GlobalMemory
from .waves import Fault

__all__ = ["Dispatch", "Fault", "GlobalMemory", "Profile", "execute"]
