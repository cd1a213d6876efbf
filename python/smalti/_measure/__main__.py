"""Runs `check` or `bench`, as the first argument says."""

import importlib
import importlib.util
import sys

from ..errors import SmaltiError


def main() -> int:
    command, *arguments = sys.argv[1:]
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"error: smalti {command} compares with PyTorch, which is not installed")
    if command == "bench" and arguments[:1] == ["gemm"]:
        command, *arguments = arguments
    try:
        return int(importlib.import_module(f"{__package__}.{command}").main(arguments))
    except (SmaltiError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130


sys.exit(main())
