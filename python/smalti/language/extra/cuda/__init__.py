"""Functions that Triton offers on NVIDIA GPUs."""

from ..._builtin import builtins
from . import libdevice as libdevice

globals().update(builtins("extra.cuda.", "gdc_launch_dependents gdc_wait globaltimer num_threads num_warps smid"))
