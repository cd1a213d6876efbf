"""What holds for every later call of the process."""

import operator
from typing import NamedTuple

import torch


class Settings(NamedTuple):
    """In the order in which `GemmCall` reads them."""

    multiprocessors: int | None = None
    dependent_launch: bool = True
    alignment: int = 128
    split_k: bool = True


current = Settings()


def _present() -> int:
    if not torch.cuda.is_available():
        return 132
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_num_sms(num_sms: int) -> None:
    """Keeps GEMMs to this many multiprocessors, to leave room for communication. 0 lifts the limit."""
    global current
    if not 0 <= operator.index(num_sms) <= _present():
        raise ValueError(f"num_sms must be from 0 to {_present()}, not {num_sms}")
    current = current._replace(multiprocessors=operator.index(num_sms) or None)


def get_num_sms() -> int:
    """With no limit and no GPU, an H100's 132."""
    return current.multiprocessors or _present()


def set_pdl(enabled: bool) -> None:
    """Whether a GEMM may set itself up while the kernel before it finishes. It is on at first."""
    global current
    current = current._replace(dependent_launch=bool(enabled))


def get_pdl() -> bool:
    return current.dependent_launch


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Promises that the groups of the contiguous form start on multiples of this many rows."""
    global current
    if not 0 < operator.index(alignment) < 2**30 or alignment % 64:
        raise ValueError(f"alignment must be a positive multiple of 64, not {alignment}")
    current = current._replace(alignment=operator.index(alignment))


def get_mk_alignment_for_contiguous_layout() -> int:
    return current.alignment


def set_split_k(enabled: bool) -> None:
    """Whether GEMMs of few tiles may split K, as at first. Without that, a row's bits do not depend on M."""
    global current
    current = current._replace(split_k=bool(enabled))


def get_split_k() -> bool:
    return current.split_k
