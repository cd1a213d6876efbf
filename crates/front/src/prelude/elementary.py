"""Exponentials."""


def exp(x):
    return intrinsics.exp(x)


def exp2(x):
    return intrinsics.exp2(x)
