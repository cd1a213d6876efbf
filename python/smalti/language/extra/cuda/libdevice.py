"""Another name for `extra.libdevice`."""

from ..libdevice import *  # noqa: F403
