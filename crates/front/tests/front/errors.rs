use smalti_front::ErrorKind;

use crate::{PLAIN, PLAIN_KERNELS, compile};

fn refusal(body: &str) -> smalti_front::Diagnostic {
    let source = format!(
        "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(p, n):\n    i = tl.arange(0, 16)\n    {}\n",
        body.replace('\n', "\n    ")
    );
    compile(&source, "kernel", "p=*fp16, n=i32").expect_err(body)
}

#[test]
fn mistakes() {
    let bodies = [
        "def inner(): pass",
        "for k in range(n): i[k]",
        "tl.dot(tl.zeros((16, 32), tl.float16), tl.zeros((16, 16), tl.float16))",
        "for k in range(0, n, 0): pass",
        "total = 0\nfor k in range(n): total += tl.load(p + i)",
        "for k in range(n): last = k\ntl.store(p, last)",
        "size = 16\ntl.arange(0, size)",
        "i & 0xFFFFFFFF",
        "tl.sigmoid(tl.load(p))",
        "kernel(p, n)",
    ];
    insta::assert_snapshot!(bodies.map(|body| refusal(body).to_string()).join("\n\n"));
}

#[test]
fn limits() {
    let bodies = [
        "tl.zeros((2048, 1024), tl.float32)".to_owned(),
        "for k in tl.static_range(1 << 40): pass".to_owned(),
        "t = ()\nfor k in tl.static_range(99): t = (t, t)".to_owned(),
        "if n: return\n".repeat(300),
        format!("n{}", " + n".repeat(100_000)),
        format!("{}n", "-".repeat(100_000)),
        format!("{}n{}", "(n,".repeat(50_000), ")".repeat(50_000)),
    ];
    for body in bodies {
        assert_eq!(refusal(&body).kind, ErrorKind::Limit, "{body:.60}");
    }
}

/// Whatever the source, the result is valid IR or a diagnostic that prints.
#[test]
fn mutated_sources() {
    let words: Vec<_> = PLAIN.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..600 {
        // Words with the same ending keep most mutants parsable.
        let (mut mutant, at) = (words.clone(), below(words.len()));
        let alike: Vec<_> = words.iter().filter(|word| word.chars().last() == words[at].chars().last()).collect();
        mutant[at] = alike[below(alike.len())];
        let before = words[..at].concat();
        let begun = PLAIN_KERNELS.iter().filter(|(name, _)| before.contains(&format!("def {name}"))).count();
        let (kernel, signature) = PLAIN_KERNELS[begun.saturating_sub(1)];
        match compile(&mutant.concat(), kernel, signature) {
            Ok(_) => accepted += 1,
            Err(error) => refused += usize::from(error.to_string().starts_with("error")),
        }
    }
    assert!(accepted + refused == 600 && accepted > 50 && refused > 50, "{accepted} and {refused}");
}
