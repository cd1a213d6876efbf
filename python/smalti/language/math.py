"""Elementwise mathematics. Every name here is also in the `language` module itself."""

from ._builtin import builtins

globals().update(builtins("", "abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sin sqrt sqrt_rn umulhi"))
