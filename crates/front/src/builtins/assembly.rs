//! Inline assembly. Its text is not read here.

use smalti_ir::{Op, Type, Values};

use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, scalar_of};
use crate::value::{Tile, Val};

pub fn inline_asm_elementwise(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [text, constraints, operands, dtype, pure, pack] =
        args.bind(6, ["asm", "constraints", "args", "dtype", "is_pure", "pack"])?;
    let (Val::Str(text), Val::Str(constraints)) = (&text, &constraints) else {
        bail!("`asm` and `constraints` must be strings, not {} and {}", text.kind(), constraints.kind());
    };
    let Ok(pack @ 1..=64) = u32::try_from(pack.int("`pack`")?) else {
        bail!("`pack` must be from 1 to 64, not {pack}")
    };
    let dtypes = dtype.items().iter().map(|dtype| dtype.dtype("`dtype`")).collect::<Result<Vec<_>>>()?;
    if dtypes.is_empty() {
        bail!("inline assembly must have at least one result");
    }
    let operands = cx.broadcast_all(operands.items())?;
    let shape = operands.first().map(|&tile| cx.shape(tile)).unwrap_or_default();
    let types = dtypes.iter().map(|&dtype| Ok(Type::tile(scalar_of(dtype)?, &shape))).collect::<Result<Vec<_>>>()?;
    let op = Op::Assembly {
        text: (**text).into(),
        constraints: (**constraints).into(),
        pure: pure.flag("`is_pure`")?,
        pack,
    };
    let inst = cx.builder().inst(op, &Values::from_iter(operands.iter().map(|tile| tile.value)), &[], &types);
    let results = cx.func[inst].results.iter().zip(dtypes).map(|(&value, dtype)| Tile { value, dtype });
    Ok(dtype.like(results.collect()))
}
