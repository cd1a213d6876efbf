"""Random numbers. Every function here is also in the `language` module itself."""

from ._builtin import builtins

globals().update(
    builtins(
        "",
        "pair_uniform_to_normal philox philox_impl rand rand4x randint randint4x randn randn4x uint_to_uniform_float",
    )
)
