"""Runs `explain` or `sanitize`, as the first argument says."""

import sys

from . import explain, sanitizer

command, *arguments = sys.argv[1:]
sys.exit(explain.main(arguments) if command == "explain" else sanitizer.supervise(arguments[0], arguments[1:]))
