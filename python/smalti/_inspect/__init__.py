"""`smalti explain` and `smalti run --sanitize`."""

from .. import _native


def observe_as_told(order: str) -> None:
    """Does what one of those commands asks of the processes below it, through the variable SMALTI_OBSERVER."""
    if order == "run":
        _native.observe(lambda launch: launch.run(), False)
    else:
        from . import sanitizer

        reach, _, log = order.partition(":")
        sanitizer.install(reach, log)
