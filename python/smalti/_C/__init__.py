"""Where Triton keeps its C++ side. smalti has only what PyTorch calls before it asks for `ASTSource.make_ir`."""

from . import libtriton as libtriton
