//! Mutated kernels. `SMALTI_MUTATIONS=0..100000` runs more of them.

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::compile_everywhere;
use crate::mutate::{self, Random};

const PLAIN: &str = include_str!("../../../../benchmarks/plain.py");
const SPELLINGS: &str = include_str!("../../../../benchmarks/spellings.py");
const CORPUS: &str = include_str!("corpus.py");
/// Far above what any case needs, even on a busy machine.
const HANG: Duration = Duration::from_secs(60);

const MATMUL: &str = "a=*bf16:16, b=*bf16:16, c=*bf16:16, M=i32, N=i32:16, K=i32:16, a_row=i32:16, a_col=1, b_row=1, \
    b_col=i32:16, BM=64, BN=64, BK=64";
const KERNELS: [(&str, &str, &str); 13] = [
    (PLAIN, "add_kernel", "x=*fp32:16, y=*fp32:16, out=*fp32:16, n=i32, BLOCK=1024"),
    (PLAIN, "softmax_kernel", "x=*bf16:16, out=*bf16:16, width=i32, BLOCK=1024"),
    (PLAIN, "rms_norm_kernel", "x=*bf16, gain=*bf16, out=*bf16, width=i32, eps=fp32, BLOCK=96"),
    (PLAIN, "matmul_kernel", MATMUL),
    (SPELLINGS, "advancing_kernel", MATMUL),
    (SPELLINGS, "block_pointer_kernel", MATMUL),
    (
        PLAIN,
        "scaled_matmul_kernel",
        "a=*fp8e4nv:16, a_scale=*fp32, b=*fp8e4nv:16, b_scale=*fp32, c=*bf16:16, M=i32, N=i32:16, K=i32:16, as_row=1, \
         as_col=i32, BM=64, BN=128",
    ),
    (
        PLAIN,
        "attention_kernel",
        "q=*bf16:16, k=*bf16:16, v=*bf16:16, out=*bf16:16, L=i32, scale=fp32, D=64, BM=64, BN=32, CAUSAL=True",
    ),
    (CORPUS, "shapes", "x=*fp32:16, out=*fp16, n=i32, M=4, N=8"),
    (CORPUS, "control", "x=*bf16:16, lock=*i32, n=i32, step=i32, MODE='sum', BLOCK=128"),
    (CORPUS, "control", "x=*i8, lock=*i64, n=i32:16, step=2, MODE=None, BLOCK=2"),
    (CORPUS, "windows", "a=*fp16:16, b=*fp16:16, out=*fp32, m=i32, n=i32:16"),
    (CORPUS, "maths", "x=*fp32:16, bits=*i32:16, seed=i32"),
];

#[derive(Clone)]
struct Case {
    source: String,
    kernel: &'static str,
    signature: String,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let (source, kernel, signature) = random.pick(&KERNELS);
        let mut case = Self { source: source.into(), kernel, signature: signature.into() };
        for _ in 0..random.pick(&[1, 1, 1, 2, 2, 4]) {
            // Most edits are plain mistakes, so half the time it looks for one that reaches the back ends.
            let tries = random.pick(&[1, 12]);
            let edited = (1..=tries).map(|attempt| (attempt, case.edited(&mut random)));
            let mut kept = edited.filter(|(attempt, edited)| *attempt == tries || edited.passes_the_front_end());
            case = kept.next().expect("the last try is kept").1;
        }
        case
    }

    fn edited(&self, random: &mut Random) -> Self {
        let mut case = self.clone();
        // Only the compiler under test need parse deep nests.
        if random.below(6) == 0 || case.source.lines().any(|line| line.len() > 300) {
            case.signature = mutate::signature(random, &case.signature);
        } else if let Some(source) = mutate::source(random, &case.source, case.kernel) {
            case.source = source;
        }
        case
    }

    /// A panic counts, so that it is met again and reported.
    fn passes_the_front_end(&self) -> bool {
        let compile = || smalti_front::compile_source(&self.source, self.kernel, &self.signature).is_ok();
        smalti_runtime::catch_panics(compile).unwrap_or(true)
    }

    /// The lines that differ from the original, and the signature.
    fn summary(&self) -> String {
        let is_new =
            |line: &&str| ![PLAIN, SPELLINGS, CORPUS].iter().flat_map(|text| text.lines()).any(|old| old == *line);
        let lines = self.source.lines().filter(is_new).map(|line| format!("\n{line:.200}"));
        format!("{}({}){}", self.kernel, self.signature, lines.collect::<String>())
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SMALTI_MUTATIONS") else { return 0..600 };
    let ends = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    ends.expect("SMALTI_MUTATIONS is a range, such as 0..100000")
}

#[test]
fn the_originals_compile() {
    for (source, kernel, signature) in KERNELS {
        assert_eq!(compile_everywhere(source, kernel, signature), Ok(Ok(())), "{kernel}");
    }
}

#[test]
fn a_mutated_kernel_compiles_or_is_refused() {
    let (sender, outcomes) = mpsc::channel();
    thread::spawn(move || {
        let run = |case: Case| compile_everywhere(&case.source, case.kernel, &case.signature);
        seeds().try_for_each(|seed| sender.send(run(Case::new(seed))))
    });
    let (mut compiled, mut bugs) = (0, 0);
    for seed in seeds() {
        match outcomes.recv_timeout(HANG) {
            Ok(Ok(outcome)) => compiled += usize::from(outcome.is_ok()),
            Ok(Err(bug)) => {
                bugs += 1;
                eprintln!("seed {seed}: {bug:.400}\n{}\n", Case::new(seed).summary());
            }
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("the generator failed at seed {seed}"),
        }
    }
    eprintln!("{compiled} of {} compiled", seeds().count());
    assert_eq!(bugs, 0);
    assert!(compiled >= seeds().count() / 4, "too few cases reach the back ends");
}
