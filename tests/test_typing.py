"""The type of each kind of expression. Every expectation here is what Triton 3.6 gives."""

import numpy as np
import pytest

import smalti
import smalti.language as tl

# Each is a 32 x 32 tile in the kernel. It also has `p`, a pointer to fp32, and `n`, an int32 scalar.
TILES = dict(i1="int1", i8="int8", i32="int32", i64="int64", u8="uint8", u32="uint32", u64="uint64")
TILES |= dict(f8="float8e4nv", e5="float8e5", f16="float16", bf16="bfloat16", f32="float32", f64="float64")

# Statements end in "; ".
TYPES = {
    "int1": ["i1 + i1", "i1 * True", "not i1", "~i1", "f16 < 3"],
    "int8": ["i8 * 2", "i1 + i8", "i8 << 1", "tl.where(i1, i8, -2)", "tl.abs(i8)", "tl.cdiv(i8, 4)"],
    "uint8": ["i8 + u8", "u8 * 2", "-u8", "tl.xor_sum(u8, 0)"],
    "int32": ["i1 * 2", "i32 + u8", "tl.minimum(i8, 2)", "tl.sum(i8, 0)", "tl.max(u8, 1)", "tl.dot(i8, i8)"],
    "uint32": ["i32 + u32", "u32 * 0xFFFFFFFF", "tl.sum(i1, 0)", "tl.cumsum(u8, 0)", "tl.minimum(i32, 0xFFFFFFFF)"],
    "int64": ["i64 + u32", "i1 * 2**40", "i32 >> i64", "min(n.to(tl.int64), n)"],
    "uint64": ["i64 + u64", "tl.sum(u64, 0)"],
    "fp16": [
        *["f16 * 2.0", "f16 + bf16", "i64 + f16", "f8 + e5", "f8 / e5", "tl.where(i1, f16, 2.0)"],
        *["tl.sum(f16, 0)", "tl.cumsum(f16, 0)", "tl.max(f16, 1, return_indices=True)[0]", "tl.minimum(f16, 2)"],
        *["c: tl.constexpr = 2.0; f16 * c", "tl.dot(f16, f16, out_dtype=tl.float16)"],
    ],
    "bf16": ["bf16 + bf16", "bf16 * 300", "tl.sum(bf16, 0)", "tl.fma(bf16, bf16, bf16)"],
    "fp32": [
        *["i32 / i32", "i64 / i64", "f16 / f16", "2 / bf16", "f16 % f16", "i32 + bf16", "i8 * 2.0", "f32 * 1e300"],
        *["c = 2.0; f16 * c", "tl.minimum(f16, 2.0)", "tl.maximum(bf16, bf16)", "tl.clamp(f16, -1.0, 1.0)"],
        *["tl.max(f16, 1)", "tl.cumsum(bf16, 0)", "tl.softmax(f16)", "tl.dot(f8, f8)", "tl.core.to_tensor(2.0)"],
        "tl.dot(bf16, bf16, out_dtype=tl.float16)",
    ],
    "fp64": ["f32 + f64", "i32 * 1e300", "tl.minimum(f32, 1e-40)", "tl.dot(f64, f64)"],
}
MISTAKES = {
    "out of range": ["i8 * 300", "i32 * 0xFFFFFFFF", "u8 * -2", "tl.where(i1, i8, 300)"],
    "different signedness": ["i32 / u32", "i32 // u32", "u8 % i8"],
    "takes integers": ["f32 // f32", "f32 & 1", "~f16"],
    "takes booleans": ["not i32", "i32 and i32"],
    "fp32 or fp64": ["tl.exp(f16)", "tl.sigmoid(bf16)", "tl.sqrt(i32)"],
    "compile-time integer": ["c = 4; tl.arange(0, c)"],
    "does not take run-time": ["n ** 2"],
}


def compile_with(text, record):
    @smalti.jit
    def kernel(p, n, record: tl.constexpr):
        pass

    *statements, expression = text.split("; ")
    tiles = [f"{name} = tl.zeros((32, 32), tl.{dtype})" for name, dtype in TILES.items()]
    lines = ["def kernel(p, n, record):", *tiles, *statements, f"record(({expression}).dtype)"]
    kernel._unsafe_update_src("\n    ".join(lines))
    return kernel.warmup(np.zeros(1, np.float32), 5, record, grid=(1,))


@pytest.fixture(autouse=True)
def _interpret(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "interp")


@pytest.mark.parametrize(("text", "name"), [(text, name) for name, texts in TYPES.items() for text in texts])
def test_the_type_of(text, name):
    found = []
    compile_with(text, lambda dtype: found.append(dtype))
    assert found == [tl.dtype(name)]


@pytest.mark.parametrize(("text", "cause"), [(text, cause) for cause, texts in MISTAKES.items() for text in texts])
def test_a_mistake_in_types(text, cause):
    with pytest.raises(smalti.CompilationError, match=cause):
        compile_with(text, print)
