"""What holds for every later call of the process."""

import operator

import torch

# As `GemmCall` takes them: the most multiprocessors, dependent launch, and the alignment of groups.
current: tuple[int | None, bool, int] = (None, True, 128)


def _present() -> int:
    if not torch.cuda.is_available():
        return 132
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_num_sms(num_sms: int) -> None:
    """Keeps GEMMs to this many multiprocessors, to leave room for communication. 0 lifts the limit."""
    global current
    if not 0 <= operator.index(num_sms) <= _present():
        raise ValueError(f"num_sms must be from 0 to {_present()}, not {num_sms}")
    current = (operator.index(num_sms) or None, current[1], current[2])


def get_num_sms() -> int:
    """With no limit and no GPU, an H100's 132."""
    return current[0] or _present()


def set_pdl(enabled: bool) -> None:
    """Whether a GEMM may set itself up while the kernel before it finishes. It is on at first."""
    global current
    current = (current[0], bool(enabled), current[2])


def get_pdl() -> bool:
    return current[1]


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Promises that the groups of the contiguous form start on multiples of this many rows."""
    global current
    if not 0 < operator.index(alignment) < 2**30 or alignment % 64:
        raise ValueError(f"alignment must be a positive multiple of 64, not {alignment}")
    current = (current[0], current[1], operator.index(alignment))


def get_mk_alignment_for_contiguous_layout() -> int:
    return current[2]
