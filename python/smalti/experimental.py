"""Where Triton keeps Gluon. Importing it fails as a missing package does, so that libraries fall back."""

raise ModuleNotFoundError(
    "Gluon (triton.experimental) is out of scope for smalti, which compiles the Triton language and chooses layouts, "
    "shared memory and warp roles itself. Use the library's plain Triton kernel.",
    name="triton.experimental",
)
