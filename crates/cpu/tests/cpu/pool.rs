//! The thread pool.

use smalti_cpu::Options;
use smalti_ir::Scalar::*;
use smalti_ir::{AtomicOp, CompareOp, MemoryOrder, MemoryScope, Op};

use crate::build::Kernel;
use crate::harness::{Built, Memory, array};

const GRID: [u32; 3] = [7, 5, 9];
const PROGRAMS: u32 = GRID[0] * GRID[1] * GRID[2];

fn memory(grid: [u32; 3]) -> Memory {
    Memory::new(grid, &[array(I32, PROGRAMS + 1, |n| f64::from(n == 0))])
}

/// Each program waits for the one before it to publish a count, and publishes one more.
fn chain() -> Built {
    let (k, [counts]) = Kernel::new([Ptr]);
    let size = |axis| k.value(Op::NumPrograms(axis), &[], I32, &[]);
    let id = k.add(k.mul(k.add(k.mul(k.id(2), size(1)), k.id(1)), size(0)), k.id(0));
    let add = |index, value| {
        let op = Op::Atomic { op: AtomicOp::Add, order: MemoryOrder::AcquireRelease, scope: MemoryScope::Device };
        k.map(op, &[k.offset(counts, I32, index), k.always(), value])
    };
    let zero = k.int(0);
    let types = k.types(&[zero]);
    let test = k.region(&types, |seen| vec![k.compare(CompareOp::Eq, seen[0], zero)]);
    let seen = k.inst(Op::While, &[zero], &[test, k.region(&types, |_| vec![add(id, zero)])], &types)[0];
    add(k.add(id, k.int(1)), k.add(seen, k.int(1)));
    let mut built = Built::new(&k.finish(), &Options::host(), &memory(GRID));
    // As if each program were long, so that the workers take part and the claims get short.
    built.compiled.work = 1 << 20;
    built
}

fn counts_up(built: &Built) -> bool {
    let memory = memory(GRID);
    built.run(&memory);
    memory.contents()[0].1.iter().copied().eq(1..=u64::from(PROGRAMS) + 1)
}

#[test]
fn programs_may_wait_for_earlier_ones_while_several_threads_launch() {
    let built = chain();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!((0..10).all(|_| counts_up(&built))));
        }
    });
}

#[test]
fn an_empty_grid_runs_nothing() {
    let memory = memory([4, 0, 2]);
    let before = memory.contents();
    chain().run(&memory);
    assert_eq!(memory.contents(), before);
}

#[test]
fn a_forked_child_can_launch() {
    let built = chain();
    assert!(counts_up(&built));
    // SAFETY: the child only launches and exits, and the parent waits for that one child.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!counts_up(&built)));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}
