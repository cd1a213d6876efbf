use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Error, interpret, parse, verify};

/// Runs `body` on an array `%p` of I32, which `%at` points into and `%all` masks.
fn run<const N: usize>(body: &str, mut array: [i32; N], grid: [u32; 3]) -> Result<[i32; N], Error> {
    let text = format!(
        "file \"k.py\"
        kernel k(%p: ptr) {{
          %yes = const<true> : i1
          %all = const<true> : i1[{N}]
          %i = iota : i32[{N}]
          %base = broadcast %p : ptr[{N}]
          %at = offset<4> %base, %i : ptr[{N}]
          %x = load %at, %all, %i : i32[{N}]
          {body}
        }}"
    );
    let start = array.as_mut_ptr() as u64;
    let launch = PlainLaunch { grid, arguments: vec![start], allocations: vec![Some(start..start + 4 * N as u64)] };
    // SAFETY: the allocation is `array`, and these kernels make no pointers of their own.
    unsafe { interpret(&parse(&text).unwrap(), &launch) }.map(|()| array)
}

#[test]
fn the_text_form_round_trips() {
    let text = r#"file "a \"b\".py"
kernel "odd name"(%p: ptr div 16, %0 "n[0]": i32) {
  %1 = const<0.1> : bf16[3x5] @0:7:2
  %2 = const<0x7fc00001> : f32
  %3 = const<-inf> : f64
  %4 = const<false> : i1
  %5 = load<volatile, cg, evict_last> %p, %4, %0 : i32
  %6 = while %5 : i32 (%7: i32) {
    yield %4
  } (%8: i32) {
    %9 = atomic<compare_exchange, acq_rel, device> %p, %4, %0, %8 : i32
    yield %9
  }
  if %4 {
    barrier
  } {
  }
}
"#;
    let func = parse(text).unwrap();
    verify(&func).unwrap();
    assert_eq!(format!("{func:#}"), text.replace("0.1>", "0.100097656>"));
    for end in 0..text.len() - 1 {
        assert!(parse(&text[..end]).is_err());
    }
}

#[test]
fn parse_errors_give_the_line() {
    let error = |body: &str| parse(&format!("kernel k() {{\n{body}\n}}")).unwrap_err().to_string();
    assert_eq!(error("%0 = abs %x : i32"), "line 2: %x is not defined");
    assert_eq!(error("%0 = iota : i33[4]"), "line 2: there is no type `i33`");
    assert_eq!(error("%0 = const<256> : i8"), "line 2: there is no operation `const` with the attributes <256>");
    assert_eq!(error(&"if {".repeat(100_000)), "line 2: regions nest more than 200 deep");
}

#[test]
fn the_verifier_names_the_instruction_and_the_rule() {
    for (body, expected) in [
        (
            "%y = add %x, %all : i32[4]",
            "the operands should be (i32[4], i32[4]), not (i32[4], i1[4]), in `%6 = add %5, %1 : i32[4]`",
        ),
        ("%y = fadd %x, %x : i32[4]", "it is not defined on i32"),
        ("%y = broadcast %x : i32[4x4]", "i32[4] does not broadcast to i32[4x4]"),
        ("%y = reshape %x : i32[5]", "i32[4] does not reshape to i32[5]"),
        ("%y = permute<1> %x : i32[4]", "the order should name each axis of i32[4] once"),
        ("%y = trunc %x : i64[4]", "it does not convert i32 to i64"),
        ("%y = load %at, %all, %all : i1[4]", "memory holds no i1"),
        ("%y = dot<ieee> %x, %x, %x : i32[4]", "do not make a matrix product"),
        ("%y = iota : i32[0]", "i32[0] must have 1 to 16777216 elements"),
        ("%y = if %yes : i32[4] {\nyield %x\n} {\n}", "what the region yields should be (i32[4]), not ()"),
        ("if %yes {\n%y = iota : i32[4]\n} {\n}\nstore %at, %all, %y", "operand 2 is not defined before this point"),
        ("%y = reduce<0> %x : i32 (%a: i32, %b: i32) {\nbarrier\nyield %a\n}", "the region may hold only scalar"),
    ] {
        let error = run(body, [0; 4], [1; 3]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_access_out_of_bounds_is_a_located_error() {
    let body = "%far = offset<4> %at, %x : ptr[4]\nstore %far, %all, %i @0:12:5";
    assert_eq!(
        run(body, [0, 0, 2, 0], [1; 3]).unwrap_err().to_string(),
        "k.py:12:5: program (0, 0, 0) writes out of bounds: element 2 of the tile is at byte 16 of an array of 16 \
         bytes, in `store %6, %1, %2`"
    );
    let masked = "%far = offset<4> %at, %x : ptr[4]\n%near = sle %x, %i : i1[4]\n\
        %y = load %far, %near, %i : i32[4]\nstore %at, %all, %y";
    assert_eq!(run(masked, [0, 1, 99, -3], [1; 3]), Ok([0, 99, 2, 0]));
}

#[test]
fn programs_run_in_ascending_order() {
    let body = "%one = const<1> : i32\n%ticket = atomic<add, relaxed, device> %p, %yes, %one : i32
        %next = offset<4> %p, %one : ptr\n%slot = offset<4> %next, %ticket : ptr
        %y = program_id<1> : i32\nstore %slot, %yes, %y";
    assert_eq!(run(body, [0; 7], [2, 3, 1]), Ok([6, 0, 0, 1, 1, 2, 2]));
}

#[test]
fn loops_count_as_python_does() {
    for (start, end, step, trips) in [(7, -1, -2, 4), (2, 5, -1, 0), (0, 5, 0, 0), (i32::MAX - 5, i32::MAX, 4, 2)] {
        let body = format!(
            "%start = const<{start}> : i32\n%end = const<{end}> : i32\n%step = const<{step}> : i32
            %y = for %start, %end, %step, %x : i32[2] (%k: i32, %sum: i32[2]) {{
              %next = add %sum, %i : i32[2]
              yield %next
            }}
            store %at, %all, %y"
        );
        assert_eq!(run(&body, [0; 2], [1; 3]), Ok([0, trips]));
    }
}

#[test]
fn tiles_combine_along_their_axes() {
    let on_matrix = |body: &str| {
        let body = format!("%m = reshape %x : i32[2x3]\n{body}\n%flat = reshape %y : i32[6]\nstore %at, %all, %flat");
        run(&body, [1, 2, 3, 4, 5, 6], [1; 3]).unwrap()
    };
    assert_eq!(on_matrix("%y = permute<1, 0> %m : i32[3x2]"), [1, 4, 2, 5, 3, 6]);
    let digits = "(%a: i32, %b: i32) {\n%ten = const<10> : i32\n%high = mul %a, %ten : i32\n%c = add %high, %b : i32\nyield %c\n}";
    assert_eq!(on_matrix(&format!("%y = scan<0> %m : i32[2x3] {digits}")), [1, 2, 3, 14, 25, 36]);
    assert_eq!(on_matrix(&format!("%y = scan<1, reverse> %m : i32[2x3] {digits}")), [321, 32, 3, 654, 65, 6]);
    let sums = "%s = reduce<1> %m : i32[2] (%a: i32, %b: i32) {\n%c = add %a, %b : i32\nyield %c\n}
        %column = reshape %s : i32[2x1]\n%y = broadcast %column : i32[2x3]";
    assert_eq!(on_matrix(sums), [6, 6, 6, 15, 15, 15]);
    let dot = "%a = trunc %m : i8[2x3]\n%b = const<-2> : i8[3x3]\n%y = dot<ieee> %a, %b, %m : i32[2x3]";
    assert_eq!(on_matrix(dot), [-11, -10, -9, -26, -25, -24]);
}

#[test]
fn an_f32_dot_keeps_every_bit() {
    let body = "%f = bitcast %x : f32[1]\n%a = reshape %f : f32[1x1]\n%one = const<1> : f32[1x1]
        %d = dot<tf32> %a, %one, %a : f32[1x1]\n%y = reshape %d : f32[1]\nstore %at, %all, %y";
    let x = 1.0 + f32::EPSILON;
    assert_eq!(run(body, [x.to_bits() as i32], [1; 3]), Ok([(2.0 * x).to_bits() as i32]));
}
