//! Seeded edits of a kernel's source: of characters, tokens, expressions and statements.

use std::ops::Range;

use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{Expr, Stmt};
use ruff_text_size::Ranged;

const OPERATORS: &str = "+ - * / // % ** << >> & | ^ < <= > >= == != @ and or is in = += , : . ~ not";
const NUMBERS: &str = "0 1 2 3 -1 -2 5 7 17 31 33 63 64 96 255 256 4096 65536 1048577 2147483647 2147483648 -2147483648 \
    4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 2**127 -2**127 10**100 1<<4000 \
    0.0 -0.0 0.5 1e38 1e308 1e-320 1e999 float('nan') 1j";
const TYPES: &str = "int1 int8 uint8 int16 uint16 int32 uint32 int64 uint64 float8e4nv float8e5 float8e4b15 float16 \
    bfloat16 float32 float64 void constexpr pi32_t";
const ARGUMENTS: &str = "i1 i8 u8 i16 i32 u32 i64 u64 i32:16 fp16 bf16 fp32 fp64 *i1 *i8 *u16 *i32:16 *i64 *fp8e4nv:16 \
    *fp8e5 *fp16:16 *bf16:16 *fp32:16 *fp64:16 None True 'text' tl.float16 0 1 2 3 -1 16 48 256 2147483648 0.5";
const VALUES: &str = "None True False () [] '' 'a' ... tl tl.load {} (1,) ((),) lambda:0 b'x' f'{tl}' *() slice(1) \
    tl.arange(0,1) tl.arange(0,3) tl.zeros((),tl.int1) tl.zeros((1,1,1),tl.float64) tl.program_id(2) range(3)";
/// `$` is the expression.
const WRAPPERS: &str = "-$ ~$ $[None] $[:,None] $[None,:] $[0] $[-1] $[::2] $.T $.dtype $.shape $.type $() ($,) [$,$] *$ \
    $.to(tl.int1) $.to(tl.int8) $.to(tl.uint64) $.to(tl.bfloat16) $.to(tl.float64) $.to(tl.float8e5) $*$ $//0 $%0 $<<$ \
    $.to(tl.pointer_type(tl.int8)) tl.sum($) tl.max($,0) tl.cumsum($) tl.ravel($) tl.trans($) tl.sort($) tl.join($,$) \
    tl.dot($,$) tl.load($) tl.where($,$,$) tl.multiple_of($,16) tl.max_contiguous($,64) tl.constexpr($) int($) len($)";
const FUNCTIONS: &str = "sum max min argmax cumsum cumprod sort topk flip trans ravel split join cat interleave gather \
    histogram dot dot_scaled load store atomic_add atomic_max atomic_cas where maximum clamp fma exp log sin umulhi \
    cdiv arange full zeros zeros_like reshape permute broadcast_to expand_dims reduce range static_range device_print \
    device_assert rand randint4x softmax advance extra.libdevice.jn extra.libdevice.ldexp extra.cuda.smid";
const HEADERS: [&str; 7] = [
    "if tl.program_id(0) > 1:",
    "if False:",
    "for _ in range(tl.num_programs(0)):",
    "for _ in range(2):",
    "for _ in tl.static_range(3):",
    "while tl.program_id(0) > 9:",
    "def inner():",
];
const STATEMENTS: [&str; 7] = ["return", "return 1", "pass", "break", "assert 0", "tl.debug_barrier()", "raise x"];
const CHARACTERS: [&str; 16] =
    ["é", "𝔁", "\u{202e}", "\u{feff}", "\u{301}", "\0", "\t", "\r", "\x0c", "\n", "\\", "'", "(", "}", "#", ";"];

/// SplitMix64, so that a seed always names the same case.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((x ^ x >> 31) % end as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    fn word(&mut self, words: &str) -> String {
        self.pick(&words.split_whitespace().collect::<Vec<_>>()).into()
    }
}

/// Where the parts of a function are in the source.
#[derive(Default)]
struct Parts {
    statements: Vec<Range<usize>>,
    expressions: Vec<Range<usize>>,
    names: Vec<Range<usize>>,
    numbers: Vec<Range<usize>>,
    operators: Vec<Range<usize>>,
    callees: Vec<Range<usize>>,
}

impl Visitor<'_> for Parts {
    fn visit_stmt(&mut self, stmt: &Stmt) {
        self.statements.push(stmt.range().into());
        visitor::walk_stmt(self, stmt);
    }

    fn visit_expr(&mut self, expr: &Expr) {
        self.expressions.push(expr.range().into());
        match expr {
            Expr::Name(name) if name.id != "tl" => self.names.push(expr.range().into()),
            Expr::NumberLiteral(_) => self.numbers.push(expr.range().into()),
            Expr::BinOp(sum) => self.operators.push(sum.left.end().into()..sum.right.start().into()),
            Expr::Call(call) => self.callees.push(call.func.range().into()),
            _ => {}
        }
        visitor::walk_expr(self, expr);
    }
}

/// One edit within the function `kernel`. None if the source no longer parses, or has nothing for that kind of edit.
pub fn source(random: &mut Random, text: &str, kernel: &str) -> Option<String> {
    let module = ruff_python_parser::parse_module(text).ok()?.into_syntax();
    let def = module.body.iter().filter_map(Stmt::as_function_def_stmt).find(|def| def.name.as_str() == kernel)?;
    let mut parts = Parts::default();
    parts.visit_body(&def.body);
    let kind = random.below(20);
    let places = match kind {
        0..=2 => &parts.numbers,
        3 | 4 => &parts.operators,
        5 | 6 => &parts.names,
        7 => &parts.callees,
        8..=15 => &parts.expressions,
        _ => &parts.statements,
    };
    let (mut place, other) = (!places.is_empty()).then(|| (random.pick(places), random.pick(places)))?;
    let (old, other) = (&text[place.clone()], &text[other]);
    let indent = format!("\n{}", " ".repeat(place.start - text[..place.start].rfind('\n')? - 1));
    let new = match kind {
        0..=2 => random.word(NUMBERS),
        3 | 4 => old.replace(old.trim_matches(['(', ')', ' ', '\n']), &random.word(OPERATORS)),
        5 | 6 | 8 => other.into(),
        7 => format!("tl.{}", random.word(FUNCTIONS)),
        9 => [random.word(VALUES), random.word(NUMBERS), format!("tl.{}", random.word(TYPES))][random.below(3)].clone(),
        10 | 11 => random.word(WRAPPERS).replace('$', &format!("({old})")),
        12 => format!("({old}).to(tl.{})", random.word(TYPES)),
        13 => {
            let (before, after) = random.pick(&[("(", ")"), ("-", ""), ("tl.abs(", ")"), ("[", "][0]"), ("", " + 1")]);
            let depth = random.pick(&[2, 40, 150, 490, 3000]);
            format!("{}({old}){}", before.repeat(depth), after.repeat(depth))
        }
        14 | 15 => {
            // A character of any token, those of inline PTX too.
            let (at, character) = random.pick(&old.char_indices().collect::<Vec<_>>());
            place = place.start + at..place.start + at + character.len_utf8() * random.below(2);
            if kind == 14 { random.pick(&CHARACTERS).into() } else { random.word("0 1 2 8 x s f , . $ - {") }
        }
        16 => random.pick(&STATEMENTS).into(),
        17 => format!("{other}{indent}{old}"),
        18 => String::new(),
        _ => {
            let (header, depth) = (random.pick(&HEADERS), random.pick(&[1, 1, 1, 1, 2, 5]));
            (0..depth).fold(old.to_owned(), |body, _| format!("{header}{indent}    {}", body.replace('\n', "\n    ")))
        }
    };
    Some([&text[..place.start], &new, &text[place.end..]].concat())
}

/// Gives one parameter, or all of its type, another type or value.
pub fn signature(random: &mut Random, text: &str) -> String {
    let entry = random.pick(&text.split(", ").collect::<Vec<_>>());
    let (name, old) = entry.split_once('=').expect("each entry is NAME=VALUE");
    let (new, all) = (random.word(ARGUMENTS), random.below(2) == 0);
    let changed = text
        .split(", ")
        .filter_map(|entry| entry.split_once('='))
        .map(|(own, value)| format!("{own}={}", if own == name || all && value == old { &new } else { value }));
    changed.collect::<Vec<_>>().join(", ")
}
