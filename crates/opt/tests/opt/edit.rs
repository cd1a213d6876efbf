use smalti_ir::{parse, verify};
use smalti_opt::edit::{ValueMap, clone_inst, remove_dead_code, use_counts};

const LOOP: &str = "kernel k(%p: ptr, %n: i32, %on: i1) {
  %sum, %junk = for %n, %n, %n, %n, %n : i32, i32 (%i: i32, %a: i32, %b: i32) {
    %next, %other = if %on : i32, i32 {
      %added = add %a, %i : i32
      yield %added, %b
    } {
      %loaded = load %p, %on, %b : i32
      yield %a, %loaded
    }
    yield %next, %other
  }
  %polled = load<volatile> %p, %on, %n : i32
  store %p, %on, %sum
}";

#[test]
fn a_carried_value_that_only_feeds_itself_dies() {
    let mut func = parse(LOOP).unwrap();
    remove_dead_code(&mut func);
    verify(&func).unwrap();
    insta::assert_snapshot!(func);
}

#[test]
fn a_clone_has_its_own_values_and_reads_through_the_map() {
    let mut func = parse(LOOP).unwrap();
    let (body, original) = (func.body, func[func.body].insts[0]);
    let (n, sum) = (func[body].params[1], func[original].results[0]);
    let mut map = ValueMap::from_iter([(n, sum)]);
    let copy = clone_inst(&mut func, original, &mut map);
    func[body].insts.push(copy);
    verify(&func).unwrap();
    assert_eq!(map[&sum], func[copy].results[0]);
    assert_eq!([n, sum].map(|value| use_counts(&func)[value]), [6, 6]);
}
