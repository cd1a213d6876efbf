"""What a GPU has an instruction for: operations on bits, conversions, directed rounding and quick approximations."""

import intrinsics
import libdevice

import smalti.language as tl


def _ptx(opcode, dtype, *operands):
    text: tl.constexpr = f"{opcode} " + ("$0, $1", "$0, $1, $2", "$0, $1, $2, $3")[len(operands) - 1] + ";"
    result: tl.constexpr = "=r" if dtype.primitive_bitwidth == 32 else "=l"
    each: tl.constexpr = ",r" if operands[0].dtype.primitive_bitwidth == 32 else ",l"
    return tl.inline_asm_elementwise(text, result + each * len(operands), operands, dtype, True, 1)


def _rounded(opcode, x, *others):
    # The operands of an instruction take the widest type among them.
    x = intrinsics.wide_float(x)
    for i in tl.static_range(len(others)):
        x = libdevice._alike(x, others[i])[0]
    return _ptx(f"{opcode}.f{x.dtype.primitive_bitwidth}", x.dtype, x, *[tl.where(False, x, y) for y in others])


def _converted(opcode, x, source, dtype):
    return _ptx(opcode, dtype, libdevice._typed(x, source))


def _word(x):
    return libdevice._typed(x, tl.int32, tl.uint32)


def _integer(x):
    return libdevice._typed(x, tl.int32, tl.uint32, tl.int64, tl.uint64)


def _single(x):
    return libdevice._typed(x, tl.float32)


def popc(x):
    x = _integer(x)
    return _ptx(f"popc.b{x.dtype.primitive_bitwidth}", tl.int32, x)


def clz(x):
    x = _integer(x)
    return _ptx(f"clz.b{x.dtype.primitive_bitwidth}", tl.int32, x)


def ffs(x):
    x = _integer(x)
    return x.dtype.primitive_bitwidth - clz(x & -x)


def brev(x):
    x = _integer(x)
    return _ptx(f"brev.b{x.dtype.primitive_bitwidth}", x.dtype, x)


def byte_perm(x, y, selector):
    return _ptx("prmt.b32", tl.int32, _word(x), _word(y), _word(selector) & 0x7777)


def _integers(x, y):
    return _integer(tl.where(True, x, y)), tl.where(False, x, y)


def mulhi(x, y):
    x, y = _integers(x, y)
    return _ptx(f"mul.hi.{'s' if x.dtype.is_int_signed() else 'u'}{x.dtype.primitive_bitwidth}", x.dtype, x, y)


def mul24(x, y):
    x, y = _integers(x, y)
    return (_word(x) << 8 >> 8) * (y << 8 >> 8)


def hadd(x, y):
    x, y = _integers(x, y)
    return (x & y) + ((x ^ y) >> 1)


def rhadd(x, y):
    x, y = _integers(x, y)
    return (x | y) - ((x ^ y) >> 1)


def sad(x, y, z):
    x, y = _integers(x, y)
    return tl.maximum(_word(x), y) - tl.minimum(x, y) + _word(z).to(x.dtype)


def int_as_float(x):
    return _word(x).to(tl.float32, bitcast=True)


def uint_as_float(x):
    return int_as_float(x)


def float_as_int(x):
    return tl._bits(_single(x))


def float_as_uint(x):
    # Signed, as in Triton.
    return float_as_int(x)


def longlong_as_double(x):
    return libdevice._typed(x, tl.int64, tl.uint64).to(tl.float64, bitcast=True)


def double_as_longlong(x):
    return tl._bits(libdevice._typed(x, tl.float64))


def double2loint(x):
    return double_as_longlong(x).to(tl.int32)


def double2hiint(x):
    return (double_as_longlong(x) >> 32).to(tl.int32)


def hiloint2double(high, low):
    return longlong_as_double((_word(high).to(tl.int64) << 32) | _word(low).to(tl.uint32).to(tl.int64))


def rcp64h(x):
    return _converted("rcp.approx.ftz.f64", x, tl.float64, tl.float64)


def fast_expf(x):
    return tl.exp(x)


def fast_exp10f(x):
    return tl.exp2(_single(x) * 3.321928094887362)


def fast_log2f(x):
    x = intrinsics.wide_float(x)
    return _ptx("lg2.approx.ftz.f32", x.dtype, x) if x.dtype.is_fp32() else tl.log2(x)


def fast_logf(x):
    return fast_log2f(x) * 0.6931471805599453


def fast_log10f(x):
    return fast_log2f(x) * 0.3010299956639812


def fast_powf(x, y):
    return tl.exp2(fast_log2f(x) * y)


def fast_sinf(x):
    x = intrinsics.wide_float(x)
    return _ptx("sin.approx.ftz.f32", x.dtype, x) if x.dtype.is_fp32() else tl.sin(x)


def fast_cosf(x):
    x = intrinsics.wide_float(x)
    return _ptx("cos.approx.ftz.f32", x.dtype, x) if x.dtype.is_fp32() else tl.cos(x)


def fast_tanf(x):
    return fast_sinf(x) / fast_cosf(x)
