"""`smalti run`: becomes a Python whose search path, which its children inherit, starts with our `triton`."""

import os
import sys

if __name__ == "__main__":
    ours = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ours, os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
