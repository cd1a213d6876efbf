"""What `import triton` finds under `smalti run`. It puts smalti in its own place."""

import sys

del sys.modules[__name__]

import smalti.as_triton  # noqa: E402, F401
