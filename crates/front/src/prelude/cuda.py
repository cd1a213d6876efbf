"""The special registers of an NVIDIA GPU. Other targets refuse them."""

import smalti.language as tl


def globaltimer():
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", (), tl.int64, False, 1)


def smid():
    return tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", (), tl.int32, True, 1)
