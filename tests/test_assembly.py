"""Inline PTX against the meaning that the manual gives each instruction."""

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl

N = 128


@smalti.jit
def each(inputs, out, programs: tl.constexpr):
    i = tl.arange(0, 128)
    operands = [tl.load(x + i) for x in inputs]
    letters: tl.constexpr = ("", "h", "r", "", "l")
    given: tl.constexpr = ("," + letters[operands[0].dtype.primitive_bitwidth // 16]) * len(operands)
    dtype: tl.constexpr = out.dtype.element_ty
    constraints: tl.constexpr = "=" + letters[dtype.primitive_bitwidth // 16] + given
    for row in tl.static_range(len(programs)):
        result = tl.inline_asm_elementwise(programs[row], constraints, operands, dtype, True, 1)
        tl.store(out + row * 128 + i, result)


def run(programs, *inputs, dtype=None):
    """The results of each program. A bare opcode is given the operands in order."""
    operands = ", ".join(f"${number}" for number in range(len(inputs) + 1))
    programs = tuple(text if ";" in text else f"{text} {operands};" for text in programs)
    out = np.zeros((len(programs), N), dtype or inputs[0].dtype)
    each[(1,)](tuple(np.ascontiguousarray(x) for x in inputs), out, programs)
    return out


def check(meanings, *inputs, dtype=None):
    """Each meaning takes and gives Python numbers. An integer result wraps."""
    for (text, meaning), got in zip(meanings.items(), run(meanings, *inputs, dtype=dtype), strict=True):
        expected = [meaning(*point) for point in zip(*(x.tolist() for x in inputs), strict=True)]
        if got.dtype.kind == "u":
            expected = [value % 2 ** (8 * got.itemsize) for value in expected]
        np.testing.assert_array_equal(got, np.array(expected, got.dtype), text)


def words(seed, bits=32):
    random = np.random.default_rng(seed)
    edges = [0, 1, 7, 8, 31, 32, 33, 64, 255, 256, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1]
    small = random.integers(0, 40, 50).tolist()
    return random.permutation(
        np.array(
            edges + small + [int.from_bytes(random.bytes(bits // 8), "little") for _ in range(65)], f"u{bits // 8}"
        )
    )


def floats(seed):
    random = np.random.default_rng(seed)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e9, -3e9, 7e4, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 500]
    return random.permutation(np.append(edges, random.normal(0, 3, N - len(edges)))).astype(np.float32)


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_integer_arithmetic(target, bits):
    def s(x):
        return signed(x, bits)

    count = f"{{ .reg .b32 n; cvt.u32.u{bits} n, $2;"
    meanings = {
        f"add.s{bits}": lambda a, b: a + b,
        f"sub.u{bits}": lambda a, b: a - b,
        f"mul.lo.s{bits}": lambda a, b: a * b,
        f"mul.hi.u{bits}": lambda a, b: a * b >> bits,
        f"mul.hi.s{bits}": lambda a, b: s(a) * s(b) >> bits,
        f"mad.hi.s{bits} $0, $1, $2, -3;": lambda a, b: (s(a) * s(b) >> bits) - 3,
        f"min.s{bits}": lambda a, b: min(s(a), s(b)),
        f"max.u{bits}": max,
        f"div.u{bits} $0, $1, 010;": lambda a, b: a // 8,
        f"rem.s{bits} $0, $1, 0b111;": lambda a, b: abs(s(a)) % 7 * (-1 if s(a) < 0 else 1),
        f"abs.s{bits} $0, $1; neg.s{bits} $0, $0;": lambda a, b: -abs(s(a)),
        f"{{ .reg .b{bits} t; not.b{bits} t, $1; xor.b{bits} $0, t, ${{2}}; }}": lambda a, b: ~a ^ b,
        f"{count} shl.b{bits} $0, $1, n; }}": lambda a, b: a << min(b % 2**32, 64),
        f"{count} shr.s{bits} $0, $1, n; }}": lambda a, b: s(a) >> b % 2**32,
        f"{count} shr.b{bits} $0, $1, n; }}": lambda a, b: a >> b % 2**32,
        f"{{ .reg .pred p, q; setp.lt.s{bits} p|q, $1, $2; selp.b{bits} $0, 5, 6, q; }}": lambda a, b: (
            5 + (s(a) < s(b))
        ),
        f"cvt.sat.s8.s{bits} $0, $1;": lambda a, b: max(-128, min(s(a), 127)),
        f"cvt.sat.u8.s{bits} $0, $1;": lambda a, b: max(0, min(s(a), 255)),
        f"cvt.s{bits}.s8 $0, $1;": lambda a, b: signed(a, 8),
    }
    check(meanings, words(0, bits), words(1, bits))


def bit_field(a, start, length, is_signed):
    start, length = start % 256, length % 256
    sign = a >> min(start + length - 1, 31) & 1 if is_signed and length else 0
    return sum((a >> start + i & 1 if i < length and start + i < 32 else sign) << i for i in range(32))


def permute(a, b, selector):
    choices = [selector >> 4 * i for i in range(4)]
    picked = [(b << 32 | a) >> 8 * (choice & 7) & 255 for choice in choices]
    return sum(
        (255 * (byte >> 7) if c & 8 else byte) << 8 * i for i, (byte, c) in enumerate(zip(picked, choices, strict=True))
    )


def test_operations_on_bits(target):
    meanings = {
        "shf.l.wrap.b32": lambda a, b, n: (b << 32 | a) << n % 32 >> 32,
        "shf.r.clamp.b32": lambda a, b, n: (b << 32 | a) >> min(n, 32),
        "prmt.b32": permute,
        "lop3.b32 $0, $1, $2, $3, 0xCA;": lambda a, b, c: a & b | ~a & c,
        "bfe.u32": lambda a, b, c: bit_field(a, b, c, False),
        "bfe.s32": lambda a, b, c: bit_field(a, b, c, True),
        "bfi.b32 $0, $1, $2, $3, 5;": lambda a, b, c: b & ~(31 << c % 256) | (a & 31) << c % 256,
        "bfind.u32 $0, $1;": lambda a, b, c: a.bit_length() - 1,
        "bfind.s32 $0, $1;": lambda a, b, c: max(signed(a), ~signed(a)).bit_length() - 1,
        "add.sat.s32 $0, $1, $2;": lambda a, b, c: max(-(2**31), min(signed(a) + signed(b), 2**31 - 1)),
        "set.hs.u32.u32 $0, $1, $2;": lambda a, b, c: -(a >= b),
        "dp4a.s32.u32": lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
        "{ .reg .b64 w; mul.wide.s32 w, $1, $2; mov.b64 {_, $0}, w; }": lambda a, b, c: signed(a) * signed(b) >> 32,
        "{ .reg .b8 t<4>; mov.b32 {t0, t1, t2, t3}, $1; /* swap */ mov.b32 $0, {t3, t2, t1, t0}; } // bytes": (
            lambda a, b, c: int.from_bytes(a.to_bytes(4, "little"), "big")
        ),
        "{ .reg .b32 t; mov.b32 t, $1; { .reg .b32 t; mov.b32 t, 9; } mov.b32 $0, t; }": lambda a, b, c: a,
    }
    check(meanings, words(0), words(1), words(2))


def flushed(x):
    return 0.0 if abs(x) < 2.0**-126 else x


@np.errstate(all="ignore")
def test_float_arithmetic(target):
    def test(relation):
        return f"{{ .reg .pred p; setp.{relation}.f32 p, $1, $2; @p mov.f32 $0, 1.; @!p mov.f32 $0, 0fC0000000; }}"

    meanings = {
        "add.f32": lambda a, b: a + b,
        "mul.rn.ftz.f32": lambda a, b: flushed(flushed(a) * flushed(b)),
        "sub.sat.f32": lambda a, b: np.fmin(np.fmax(a - b, 0), 1),
        "div.rn.f32": np.divide,
        "fma.rn.f32 $0, $1, $2, -0.5;": lambda a, b: a * b - 0.5,
        "min.f32": np.fmin,
        "max.NaN.f32": np.maximum,
        "max.NaN.xorsign.abs.f32": lambda a, b: np.maximum(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b),
        "copysign.f32": lambda a, b: np.copysign(b, a),
        "cvt.rzi.f32.f32 $0, $1;": lambda a, b: np.trunc(a),
        test("ne"): lambda a, b: 1 if a < b or a > b else -2,
        test("geu"): lambda a, b: -2 if a < b else 1,
        test("nan"): lambda a, b: 1 if a != a or b != b else -2,
    }
    check(meanings, floats(0), floats(1))


@np.errstate(all="ignore")
def test_approximations(target):
    x = floats(0)
    x[:2] = -130.5, 1e-3
    wide = x.astype(float)
    relative = {"ex2": np.exp2(wide), "rcp": 1 / wide, "sqrt": np.sqrt(wide), "rsqrt": 1 / np.sqrt(wide)}
    results = run([f"{name}.approx.f32" for name in [*relative, "lg2", "tanh"]], x)
    np.testing.assert_allclose(results[:4], np.array(list(relative.values()), np.float32), 2**-21, 2**-148)
    np.testing.assert_allclose(results[4], np.log2(wide), 2**-22, 2**-22)
    np.testing.assert_allclose(results[5], np.tanh(wide), 2**-11)
    x = np.linspace(-2 * np.pi, 2 * np.pi, N, dtype=np.float32)
    np.testing.assert_allclose(run(["sin.approx.f32", "cos.approx.ftz.f32"], x), [np.sin(x), np.cos(x)], 0, 2**-20.5)


def bits_of(x, dtype):
    """PTX gives one NaN, with every bit but the sign set."""
    narrow = torch.as_tensor(x).to(dtype)
    bits = narrow.view({1: torch.uint8, 2: torch.uint16}[narrow.itemsize]).numpy().astype(np.uint32)
    return np.where(narrow.float().isnan(), 2 ** (8 * narrow.itemsize - 1) - 1, bits)


def test_conversions(target):
    a, b = floats(0), floats(1)
    to_word = "{{ .reg .b16 h; {} h, $1, $2; cvt.u32.u16 $0, h; }}".format
    expected = {
        "cvt.rn.f16x2.f32": (lambda x: bits_of(x, torch.float16), 16),
        "cvt.rn.relu.satfinite.f16x2.f32": (lambda x: bits_of(np.clip(x, 0, 65504) + 0, torch.float16), 16),
        "cvt.rn.bf16x2.f32": (lambda x: bits_of(x, torch.bfloat16), 16),
        "cvt.rz.bf16x2.f32": (lambda x: np.where(x == x, x.view(np.uint32) >> 16, 0x7FFF), 16),
        to_word("cvt.rn.satfinite.e4m3x2.f32"): (lambda x: bits_of(np.clip(x, -448, 448), torch.float8_e4m3fn), 8),
        to_word("cvt.rn.satfinite.e5m2x2.f32"): (lambda x: bits_of(np.clip(x, -57344, 57344), torch.float8_e5m2), 8),
    }
    for (text, (narrow, shift)), got in zip(expected.items(), run(expected, a, b, dtype=np.uint32), strict=True):
        np.testing.assert_array_equal(got, narrow(a) << shift | narrow(b), text)

    meanings = {
        "cvt.rni.s32.f32": lambda x: round(max(-(2**31), min(x, 2**31 - 1))) if x == x else 0,
        "cvt.rzi.sat.s8.f32": lambda x: int(max(-128, min(x, 127))) if x == x else 0,
        "cvt.rpi.u16.f32": lambda x: int(np.ceil(max(0, min(x, 65535)))) if x == x else 0,
    }
    check(meanings, a, dtype=np.uint32)
    ties = np.arange(N, dtype=np.uint32) * 0x800 + 0x3F800000
    check({"cvt.rna.tf32.f32": lambda x: (x + 0x1000) // 0x2000 * 0x2000}, ties)


def test_packed_halves(target):
    a, b = (torch.randn(2 * N) * 3 for _ in range(2))
    for name, dtype in ("f16x2", torch.float16), ("bf16x2", torch.bfloat16):
        x, y = a.to(dtype), b.to(dtype)
        expected = {
            f"add.{name}": x + y,
            f"mul.rn.{name}": x * y,
            f"max.{name}": torch.maximum(x, y),
            f"fma.rn.relu.{name} $0, $1, $2, $1;": (x.double() * y.double() + x.double()).relu().to(dtype),
            f"neg.{name} $0, $1;": -x,
            f"set.lt.{name}.{name}": (x < y).to(dtype),
        }
        results = run(expected, x.view(torch.int32).numpy(), y.view(torch.int32).numpy())
        torch.testing.assert_close(
            torch.from_numpy(results).view(dtype), torch.stack([*expected.values()]), rtol=0, atol=0
        )


def test_floats_of_four_bits(target):
    if target.name == "cuda":
        pytest.skip("Hopper has no such instruction")
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def nearest(x):
        code = min(range(8), key=lambda code: (abs(values[code] - min(abs(x), 6)), code % 2))
        return np.copysign(values[code], x) if x == x else 6

    there = "{ .reg .b8 q; .reg .f16x2 w; .reg .f16 l, h; cvt.rn.satfinite.e2m1x2.f32 q, $1, $2;"
    back = " cvt.rn.f16x2.e2m1x2 w, q; mov.b32 {l, h}, w; cvt.f32.f16 $0, "
    check(
        {there + back + "h; }": lambda a, b: nearest(a), there + back + "l; }": lambda a, b: nearest(b)},
        floats(0),
        floats(1),
    )


@pytest.mark.parametrize("shape", [(4, 256), (1, 2), (3, 5)])
def test_packs_and_several_results(target, shape):
    @smalti.jit
    def kernel(x, y, low, total, M: tl.constexpr, N: tl.constexpr):
        i = tl.arange(0, M)[:, None] * N + tl.arange(0, N)
        text: tl.constexpr = """{
            .reg .b8 b<4>;
            mov.b32 {b0, b1, b2, b3}, $5;
            cvt.rn.f32.u8 $1, b0; cvt.rn.f32.u8 $2, b1; cvt.rn.f32.u8 $3, b2; cvt.rn.f32.u8 $4, b3;
            add.f32 $1, $1, $6; add.f32 $2, $2, $7; add.f32 $3, $3, $8; add.f32 $4, $4, $9;
            and.b32 $0, $5, 0x0f0f0f0f;
        }"""
        operands = [tl.load(x + i), tl.load(y + i)]
        a, b = tl.inline_asm_elementwise(
            text, "=r,=&f,=&f,=&f,=&f,r,f,f,f,f", operands, (tl.uint8, tl.float32), True, 4
        )
        tl.store(low + i, a)
        tl.store(total + i, b)

    x, y = torch.randint(256, shape, dtype=torch.uint8, device=target), torch.randn(shape, device=target)
    low, total = torch.empty_like(x), torch.empty_like(y)
    kernel[(1,)](x, y, low, total, *shape)
    assert torch.equal(low, x & 15) and torch.equal(total, x + y)


def test_memory_under_a_predicate_and_a_tied_operand(target):
    @smalti.jit
    def kernel(x, y, out):
        i = tl.arange(0, 128)
        text: tl.constexpr = """{
            .reg .pred p; .reg .b32 t;
            setp.lt.s32 p, $3, 100;
            @p ld.global.nc.v2.s16 {$0, t}, [$1];
            @p st.global.b16 [$2 + 2], t;
        }"""
        operands = [x + 2 * i, y + 2 * i, i, tl.full((128,), -7, tl.int32)]
        tl.store(out + i, tl.inline_asm_elementwise(text, "=r,l,l,r,0,~{memory}", operands, tl.int32, False, 1))

    x = torch.randint(-999, 999, (100, 2), dtype=torch.int16, device=target)
    y, out = torch.zeros_like(x), torch.zeros(128, dtype=torch.int32, device=target)
    kernel[(1,)](x, y, out)
    assert out.tolist() == x[:, 0].tolist() + [-7] * 28
    assert torch.equal(y[:, 1], x[:, 1]) and not y[:, 0].any()


@pytest.mark.parametrize(
    ("text", "constraints", "message"),
    [
        ("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", r"`shfl\.sync\.idx\.b32` is not supported"),
        ("prmt.b32.f4e $0, $1, $1, 1;", "=r,r", r"`prmt\.b32\.f4e` is not supported"),
        ("mov.u32 $0, %laneid;", "=r,r", "special register `%laneid`"),
        ("again: bra again;", "=r,r", "labels and branches"),
        ("mov.b32 $0, t;", "=r,r", "`t` is not declared"),
        ("mov.b64 $0, $1;", "=r,r", "has 32 bits"),
        ("mov.b32 $0, $1;", "=r,r,r", "name 1 output and 2 input"),
        ("mov.b32 $0, $1;", "=r,h", "too few"),
        ("mov.b32 $0, $1", "=r,r", "semicolon"),
    ],
)
def test_what_is_not_understood_is_refused_at_its_line(monkeypatch, text, constraints, message):
    @smalti.jit
    def kernel(p, text: tl.constexpr, constraints: tl.constexpr):
        tl.store(p, tl.inline_asm_elementwise(text, constraints, [tl.load(p)], tl.int32, True, 1))

    monkeypatch.setenv("SMALTI_TARGET", "cpu")
    line = kernel.fn.__code__.co_firstlineno + 2
    with pytest.raises(smalti.CompilationError, match=rf"test_assembly\.py:{line}:.*{message}"):
        kernel[(1,)](np.zeros(1, np.int32), text, constraints)


@pytest.mark.parametrize("name", ["smid", "globaltimer"])
def test_special_registers_exist_only_on_a_gpu(target, name):
    @smalti.jit
    def kernel(p, name: tl.constexpr):
        tl.store(p, getattr(tl.extra.cuda, name)())

    p = torch.tensor([-1], device=target)
    if target.name == "cuda":
        kernel[(1,)](p, name)
        assert p.item() >= 0
    else:
        with pytest.raises(smalti.CompilationError, match=f"%{name}"):
            kernel[(1,)](p, name)


@smalti.jit
def larger_in_size(a, b):
    return tl.inline_asm_elementwise("max.xorsign.abs.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


def test_in_a_combining_function(target):
    @smalti.jit
    def kernel(p):
        tl.store(p, tl.reduce(tl.load(p + tl.arange(0, 4)), 0, larger_in_size))

    p = torch.tensor([1.0, -2, 7, 3], device=target)
    kernel[(1,)](p)
    assert p[0] == -7
