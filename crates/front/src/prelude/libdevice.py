"""The functions of `extra.libdevice` that are not instructions of the IR."""

import intrinsics

import smalti.language as tl


def exp(x):
    return tl._exp(intrinsics.wide_float(x))


def exp2(x):
    return tl.exp2(x)


def expm1(x):
    return tl._expm1(intrinsics.wide_float(x))


def log(x):
    return tl.log(x)


def log2(x):
    return tl.log2(x)


def log10(x):
    return tl.log(x) * 0.4342944819032518


def log1p(x):
    return tl._log1p(intrinsics.wide_float(x))


def tanh(x):
    return tl._tanh(intrinsics.wide_float(x))


def erf(x):
    return tl.erf(x)


def sin(x):
    return tl.sin(x)


def cos(x):
    return tl.cos(x)


def tan(x):
    return tl.div_rn(tl.sin(x), tl.cos(x))


def fast_expf(x):
    return tl.exp(x)


def fast_logf(x):
    return tl.log(x)


def fast_log2f(x):
    return tl.log2(x)


def fast_sinf(x):
    return tl.sin(x)


def fast_cosf(x):
    return tl.cos(x)


def rcp_rn(x):
    return tl.div_rn(1.0, intrinsics.wide_float(x))


def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


def fmod(x, y):
    return intrinsics.wide_float(x) % y


def copysign(x, y):
    return tl._copy_sign(intrinsics.wide_float(x), tl.cast(y, x.dtype))


def signbit(x):
    return (tl._bits(intrinsics.wide_float(x)) < 0).to(tl.int32)


def isnan(x):
    return intrinsics.wide_float(x) != x


def isinf(x):
    return tl.abs(intrinsics.wide_float(x)) == float("inf")


def finitef(x):
    return tl.abs(intrinsics.wide_float(x)) < float("inf")


def isfinited(x):
    return tl.abs(intrinsics.wide_float(x)) < float("inf")
