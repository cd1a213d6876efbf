//! Which dots run on the tensor cores, and how the warpgroups share each.

use smalti_ir::{DotPrecision, Func, Inst, Op, Scalar, Value};

use smalti_simt::Architecture;

use crate::Options;
use crate::layout::{Digit, Layout, digits};
use crate::options::Feature;
use crate::panels::Panels;
use crate::structure::Structure;

pub const GROUP_WARPS: u32 = 4;
/// On NVIDIA's chips.
pub const GROUP_THREADS: u32 = 128;
/// The rows of one WGMMA.
pub const SLAB_ROWS: u32 = 64;
/// The bytes of K that one WGMMA takes.
pub const STEP_BYTES: u32 = 32;
/// A split of N falls on whole panels of any operand or output.
const SPLIT_COLUMNS: u32 = 64;
/// More accumulators than this leave a thread too few registers for the rest.
const MOST_ACCUMULATORS: u32 = 192;

#[derive(Clone, Copy, Debug)]
pub struct DotShape {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub elem: Scalar,
}

/// The shape of a dot that the tensor cores can do, or why they cannot.
pub fn tensor_core_shape(func: &Func, dot: Inst, architecture: Architecture) -> Result<DotShape, String> {
    let (a, acc) = (func.ty(func[dot].args[0]), func.ty(func[dot].args[2]));
    let (&[m, k], &[_, n]) = (a.shape.as_slice(), acc.shape.as_slice()) else {
        return Err("the dot has a batch axis".into());
    };
    let columns = match (a.elem, &func[dot].op) {
        (Scalar::F64, _) => return Err("they are not used for float64".into()),
        _ if architecture.is_amd() => 16,
        (Scalar::F32, Op::Dot(DotPrecision::Ieee)) => return Err("the precision is \"ieee\"".into()),
        (_, _) if n > 256 => SPLIT_COLUMNS,
        (Scalar::I8, _) => 16,
        _ => 8,
    };
    let depth = STEP_BYTES / a.elem.bytes();
    match () {
        () if !k.is_multiple_of(depth) => Err(format!("K is {k}, not a multiple of {depth}")),
        () if !n.is_multiple_of(columns) => Err(format!("N is {n}, not a multiple of {columns}")),
        () => Ok(DotShape { m, n, k, elem: a.elem }),
    }
}

/// The registers in which a thread holds its part of one slab of these dots' results.
pub fn accumulators(func: &Func, dots: &[(Inst, DotShape)]) -> u32 {
    // What a loop carries is all alive at once.
    let columns = |&value: &Value| match func.ty(value) {
        ty if ty.rank() == 2 && ty.elem.bytes() == 4 => ty.shape[1],
        _ => 0,
    };
    let loops = func.insts_within(func.body).into_iter().filter(|&inst| func[inst].op == Op::For);
    let carried = loops.map(|inst| func[inst].results.iter().map(columns).sum());
    carried.chain(dots.iter().map(|(_, dot)| dot.n)).max().unwrap_or(0) / 2
}

/// How many warpgroups compute, for a kernel with these dots. Two keep the tensor cores busy in turns.
pub fn warpgroups(func: &Func, dots: &[(Inst, DotShape)], options: &Options) -> u32 {
    let accumulators = accumulators(func, dots);
    match dots.iter().map(|(_, dot)| dot.m.div_ceil(SLAB_ROWS)).max().unwrap_or(1) {
        1 if accumulators <= MOST_ACCUMULATORS => 1,
        3 if accumulators <= if options.allows(Feature::Hopper) { 128 } else { 64 } => 3,
        _ => 2,
    }
}

/// One dot on the tensor cores.
#[derive(Clone, Debug)]
pub struct Mma {
    pub shape: DotShape,
    /// The warpgroups split the rows, then the columns. Any that remain repeat the work.
    pub row_groups: u32,
    pub column_groups: u32,
    /// Of one warpgroup.
    pub slabs: u32,
    pub columns: u32,
    /// The columns of one instruction.
    pub width: u32,
    /// The columns that the lanes of a warp cover together.
    block: u32,
    pub layout: Layout,
}

impl Mma {
    pub fn new(shape: DotShape, architecture: Architecture, groups: u32, splits_columns: bool) -> Self {
        let all_slabs = shape.m.div_ceil(SLAB_ROWS);
        let by_columns = splits_columns && shape.n.is_multiple_of(groups * SPLIT_COLUMNS);
        let row_groups = if all_slabs > 1 && !by_columns { groups } else { 1 };
        let spare = groups / row_groups;
        let column_groups = if shape.n.is_multiple_of(spare * SPLIT_COLUMNS) { spare } else { 1 };
        let (slabs, columns) = (all_slabs.div_ceil(row_groups), shape.n / column_groups);
        let width = [256, 192, 128, 64].into_iter().find(|&width| columns > 256 && columns.is_multiple_of(width));

        let along = |axis, size, stride| digits(size, Some(axis), stride);
        let (block, within_block, lanes) = if architecture.is_amd() {
            // A lane holds four neighbours of one row, which are the sums of an MFMA whose operands have swapped sides.
            (16, along(1, 4, 1), [along(0, 16, 1), along(1, 4, 4)])
        } else {
            // A lane holds a pair of columns, in two rows that are 8 apart.
            (8, [along(1, 2, 1), along(0, 2, 8)].concat(), [along(1, 4, 2), along(0, 8, 1)])
        };
        let registers = [within_block, along(1, columns / block, block), along(0, slabs, SLAB_ROWS)];
        let threads = [
            lanes.concat(),
            along(0, 4, 16),
            along(0, row_groups, slabs * SLAB_ROWS),
            along(1, column_groups, columns),
            digits(spare / column_groups, None, 0),
        ];
        let layout =
            Layout { shape: [shape.m, shape.n][..].into(), registers: registers.concat(), threads: threads.concat() };
        Self { shape, row_groups, column_groups, slabs, columns, width: width.unwrap_or(columns), block, layout }
    }

    pub fn padded_rows(&self) -> u32 {
        self.row_groups * self.slabs * SLAB_ROWS
    }

    /// The layout in which registers can be the left operand: that of an accumulator K wide. For types that are not
    /// 16 bits wide the two differ, and the operand goes through shared memory.
    pub fn fragment_layout(&self) -> Option<Layout> {
        (self.shape.elem.bytes() == 2).then_some(())?;
        let is_split = |digit: &Digit| digit.is_on(1) && digit.stride >= self.block;
        let threads = self.layout.threads.iter().map(|d| if is_split(d) { digits(d.size, None, 0)[0] } else { *d });
        let mut registers = self.layout.registers[..2].to_vec();
        registers.extend(digits(self.shape.k / self.block, Some(1), self.block));
        registers.extend(digits(self.slabs, Some(0), SLAB_ROWS));
        let shape = [self.shape.m, self.shape.k][..].into();
        Some(Layout { shape, registers, threads: threads.collect() })
    }

    /// Whether WGMMA can read operand `side` from `panels`, where `k_axis` is the tile's axis along K.
    pub fn can_read(&self, side: usize, panels: &Panels, k_axis: usize) -> bool {
        let whole_slabs = side == 1 || self.shape.m == self.padded_rows();
        let transposable = self.shape.elem.bytes() == 2 && whole_slabs;
        panels.outer.is_some() && panels.row_bytes() >= STEP_BYTES && (panels.inner == k_axis || transposable)
    }
}

/// A dot's operand, seen through transpositions and added or dropped unit axes.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub value: Value,
    /// The axis of `value` that runs along K.
    pub k_axis: usize,
}

pub fn source(func: &Func, dot: Inst, side: usize) -> Source {
    behind(func, Source { value: func[dot].args[side], k_axis: 1 - side })
}

/// The load that brings an operand anew for each run of its dot, perhaps a trip ahead or in another type, and the value
/// in which it arrives.
pub fn stream(structure: &Structure, dot: Inst, side: usize) -> Option<(Inst, Source)> {
    let (func, mut source) = (structure.func, source(structure.func, dot, side));
    while let Some(cast) = func.producer(source.value).filter(|inst| matches!(inst.op, Op::Cast(_))) {
        source = behind(func, Source { value: cast.args[0], ..source });
    }
    let carried = structure.carrier(source.value).map(|(outer, index)| structure.tied(outer, index));
    let mut definers = carried.unwrap_or_else(|| vec![source.value]).into_iter().filter_map(|it| structure.definer(it));
    let is_fresh =
        |&inst: &Inst| matches!(func[inst].op, Op::Load(_)) && structure.block_of(inst) == structure.block_of(dot);
    Some((definers.find(is_fresh)?, source))
}

fn behind(func: &Func, mut source: Source) -> Source {
    while let Some(inst) = func.producer(source.value).filter(|inst| inst.op.is_rearrangement()) {
        let (from, to) = (&func.ty(inst.args[0]).shape, &func.ty(source.value).shape);
        let long =
            |shape: &[u32]| (0..shape.len()).filter(|&a| shape[a] > 1).map(|a| (a, shape[a])).collect::<Vec<_>>();
        let (from, to) = (long(from), long(to));
        source.k_axis = match &inst.op {
            Op::Permute(order) => order[source.k_axis].into(),
            Op::Reshape if from.iter().map(|axis| axis.1).eq(to.iter().map(|axis| axis.1)) => {
                from[to.iter().take_while(|axis| axis.0 != source.k_axis).count()].0
            }
            _ => break,
        };
        source.value = inst.args[0];
    }
    source
}
