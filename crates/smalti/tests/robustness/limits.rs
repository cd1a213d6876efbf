//! Each stated limit is refused by name, and a kernel of each kind that is merely large compiles.

use crate::compile_everywhere;

/// A kernel `k(p, n)` whose body works on the tile `x`, after some helpers.
fn compile(helpers: &str, body: &str) -> Result<(), String> {
    let body = body.replace('\n', "\n    ");
    let source = format!(
        "import triton\nimport triton.language as tl\n{helpers}\n@triton.jit\ndef k(p, n):\n    \
         i = tl.arange(0, 128)\n    x = tl.load(p + i)\n    {body}\n    tl.store(p + i, x)\n"
    );
    compile_everywhere(&source, "k", "p=*fp32:16, n=i32").unwrap_or_else(|bug| panic!("{bug:.400}\n{body:.400}"))
}

fn nested(header: &str, depth: usize) -> String {
    (0..depth).map(|level| format!("{header}\n{}", " ".repeat(level + 1))).collect::<String>() + "x = x * x + n"
}

const RECURSIVE: &str = "@triton.jit\ndef f(x, depth: tl.constexpr):\n    return f(x * x, depth - 1) if depth else x";
const FORKING: &str = "@triton.jit\ndef f(x, d: tl.constexpr):\n    return f(f(x, d - 1), d - 1) if d else x";

#[test]
fn what_is_past_a_limit_is_refused() {
    let cases = [
        ("", "x = tl.zeros((1024, 1025), tl.float32)".into(), "1048576 elements"),
        ("", "x = tl.zeros((1,) * 33, tl.float32)".into(), "32 axes"),
        ("", "for _ in tl.static_range(10**15):\n    pass".into(), "1000000"),
        (FORKING, "x = f(x, 60)".into(), "1000000"),
        (RECURSIVE, "x = f(x, 64)".into(), "more than 64 deep"),
        ("", nested("if n > 0:", 201), "200"),
        ("", "if n == 0:\n    return\n".repeat(201), "200"),
        ("", format!("x = {}x", "-".repeat(100_000)), "500"),
        ("", format!("x = {}x{}", "(".repeat(100_000), ",)".repeat(100_000)), "nest"),
        ("", format!("x = x{}", " + x".repeat(100_000)), "500"),
        ("", "x = x + 1\n".repeat(200_000), "bytes"),
        ("", "t: tl.constexpr = (1,) * 10**12".into(), "65536"),
        ("", "t: tl.constexpr = 'ab' * 10**12".into(), "65536"),
        ("", "t: tl.constexpr = 7**10**12".into(), "128 bits"),
    ];
    for (helpers, body, words) in cases {
        let refusal = compile(helpers, &body).expect_err(words);
        assert!(refusal.contains(words), "{words}: {refusal:.300}");
    }
}

/// `SMALTI_GROWTH=8` multiplies each size, and `--nocapture` shows the times.
#[test]
fn large_kernels_compile() {
    let growth: usize = std::env::var("SMALTI_GROWTH").map_or(1, |text| text.parse().expect("a whole number"));
    let size = 250 * growth;
    let unrolled = |body: &str| format!("for j in tl.static_range({size}):\n    {}", body.replace('\n', "\n    "));
    let names: String = (0..size).map(|number| format!("a{number}, ")).collect();
    let many_parameters = format!("@triton.jit\ndef f({names}):\n    return a0 + a{}", size - 1);
    let variables: String = (0..size).map(|number| format!("a{number} = x + {number}\n")).collect();
    let updates: String = (0..size).map(|number| format!("    a{number} *= x\n    x += a{number}\n")).collect();
    let cases = [
        ("arithmetic", "", unrolled("x = x * x + j")),
        ("indices", "", unrolled("i = i * n + j")),
        ("loads", "", unrolled("x += tl.load(p + i + j * n, i < n)")),
        ("stores", "", unrolled("tl.store(p + i + j * n, x)")),
        ("loads and stores", "", unrolled("p += n\ntl.store(p + i, tl.load(p + i + 1) + x)")),
        ("reductions", "", unrolled("x -= tl.sum(x)")),
        ("branches", "", unrolled("if n > j:\n    x = x * x")),
        ("loops", "", unrolled("for _ in range(n):\n    x = x * x + j")),
        ("carried values", "", format!("{variables}for _ in range(n):\n{updates}")),
        ("variables", "", format!("{variables}{}", "if n > 0:\n    x = x * x\n".repeat(100))),
        ("parameters", &many_parameters, format!("x = f({})", "x, ".repeat(size))),
        ("calls", RECURSIVE, unrolled("x = f(x, 8)")),
        ("deepest calls", RECURSIVE, "x = f(x, 63)".into()),
        ("deepest branches", "", nested("if n > 0:", 199)),
        ("deepest loops", "", nested("for _ in range(n):", 199)),
    ];
    for (name, helpers, body) in cases {
        let began = std::time::Instant::now();
        assert_eq!(compile(helpers, &body), Ok(()), "{name}");
        eprintln!("{name}: {:.0?}", began.elapsed());
    }
}
