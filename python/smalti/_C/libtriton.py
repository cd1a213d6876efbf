"""There is no MLIR, so there is no context to make or to load dialects into."""

from types import SimpleNamespace

ir = SimpleNamespace(context=lambda: None, load_dialects=lambda context: None)
