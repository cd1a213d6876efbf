//! The registers, and the running of one statement on them.

use rustc_hash::FxHashMap;
use smalti_ir::{Op, Scalar};

use crate::opcode::{DataType, Opcode};
use crate::read::{Instruction, Operand, Statement};
use crate::term::{Term, integer_of};
use crate::{Result, compare, convert, float, integer, memory};

const MOST_NESTING: usize = 64;

struct Register<'a> {
    bits: u32,
    /// Of any type of that width.
    value: Option<Term<'a>>,
}

#[derive(Default)]
struct Scope<'a> {
    registers: FxHashMap<String, Register<'a>>,
    /// The count and the width of each `name<count>`. Its registers are made when first named.
    families: FxHashMap<String, (u64, u32)>,
}

pub struct Machine<'a> {
    scopes: Vec<Scope<'a>>,
    /// The input operands that share an output's register.
    tied: FxHashMap<String, String>,
    always: Term<'a>,
    /// Where the current instruction has an effect.
    pub active: Term<'a>,
}

impl<'a> Machine<'a> {
    /// `outputs` has the bits that each output register must hold.
    pub fn new(always: Term<'a>, constraints: &str, outputs: &[u32], inputs: &[Term<'a>]) -> Result<Self> {
        let constraints: Vec<_> = constraints.split(',').map(str::trim).filter(|word| !word.starts_with('~')).collect();
        let written = constraints.iter().take_while(|constraint| constraint.starts_with('=')).count();
        if (written, constraints.len() - written) != (outputs.len(), inputs.len()) {
            let (outputs, inputs, read) = (outputs.len(), inputs.len(), constraints.len() - written);
            bail!(
                "the constraints name {written} output and {read} input registers, \
                 but the types and `pack` make {outputs} and {inputs}"
            );
        }
        let mut machine = Self { scopes: vec![Scope::default()], tied: FxHashMap::default(), always, active: always };
        let operands = outputs.iter().map(|&bits| (bits, None));
        let operands = operands.chain(inputs.iter().map(|&input| (input.elem().bits(), Some(input))));
        for (number, (constraint, (needed, input))) in constraints.iter().zip(operands).enumerate() {
            let mut name = format!("${number}");
            let bits = match constraint.trim_start_matches(['=', '&']) {
                "b" => 1,
                "c" | "h" => 16,
                "r" | "f" => 32,
                "l" | "N" | "d" => 64,
                "n" | "i" if input.is_some() => 64,
                digits if input.is_some() && digits.parse().is_ok_and(|output: usize| output < written) => {
                    machine.tied.insert(name, format!("${digits}"));
                    name = format!("${digits}");
                    machine.register(&name)?.bits
                }
                _ => bail!("the constraint `{constraint}` is not supported"),
            };
            if bits < needed {
                bail!("the constraint `{constraint}` has {bits} bits, too few for the {needed} of operand {number}");
            }
            let is_immediate = matches!(*constraint, "n" | "i");
            let value = input.map(|input| widened(input, is_immediate && needed > 1, bits));
            machine.scopes[0].registers.insert(name, Register { bits, value });
        }
        Ok(machine)
    }

    pub fn outputs(self, count: usize) -> Vec<Term<'a>> {
        let unwritten = self.always.constant(Scalar::I64, 0);
        (0..count).map(|number| self.scopes[0].registers[&format!("${number}")].value.unwrap_or(unwritten)).collect()
    }

    pub fn run(&mut self, statement: &Statement) -> Result<()> {
        let depth = self.scopes.len();
        match statement {
            Statement::Open if depth > MOST_NESTING => bail!("braces nest more than {MOST_NESTING} deep"),
            Statement::Open => self.scopes.push(Scope::default()),
            Statement::Close if depth == 1 => bail!("a `}}` closes nothing"),
            Statement::Close => self.scopes.truncate(depth - 1),
            Statement::Declare(ty, names) => {
                let Some(bits) = DataType::parse(ty).map(DataType::bits) else {
                    bail!("registers of type `.{ty}` are not supported on this target")
                };
                let scope = &mut self.scopes[depth - 1];
                for (name, count) in names {
                    match count {
                        _ if name.starts_with('$') => bail!("`{name}` cannot be declared"),
                        Some(count) => drop(scope.families.insert(name.clone(), (*count, bits))),
                        None => drop(scope.registers.insert(name.clone(), Register { bits, value: None })),
                    }
                }
            }
            Statement::Instruction(instruction) => {
                self.execute(instruction).map_err(|reason| format!("{reason}, in `{}`", instruction.text))?;
            }
        }
        Ok(())
    }

    fn execute(&mut self, Instruction { guard, opcode, operands, .. }: &Instruction) -> Result<()> {
        self.active = guard.as_ref().map_or(Ok(self.always), |guard| self.read(guard, DataType::PREDICATE))?;
        let mut opcode = Opcode::new(opcode);
        let name = opcode.name;
        match name {
            "mov" => self.mov(opcode.take_type()?, operands)?,
            "cvt" => convert::cvt(self, &mut opcode, operands)?,
            "ld" | "ldu" | "st" => memory::access(self, &mut opcode, operands)?,
            "setp" | "set" => compare::set(self, &mut opcode, operands)?,
            "selp" => compare::select(self, opcode.take_type()?, operands)?,
            "cvta" if opcode.take("global") => {
                opcode.take("to");
                self.mov(opcode.take_type()?, operands)?;
            }
            "trap" => self.effect(Op::Assert { message: "inline PTX ran `trap`".into() }, &[!self.active]),
            "griddepcontrol" if opcode.take("wait") => self.effect(Op::AwaitPriorGrid, &[]),
            "griddepcontrol" if opcode.take("launch_dependents") => self.effect(Op::StartNextGrid, &[]),
            "prefetch" | "prefetchu" | "nanosleep" => opcode.ignore_modifiers(),
            _ => match opcode.take_type()? {
                ty if ty.elem.is_float() => float::arithmetic(self, &mut opcode, ty, operands)?,
                ty => integer::arithmetic(self, &mut opcode, ty, operands)?,
            },
        }
        opcode.finish()
    }

    pub fn effect(&self, op: Op, args: &[Term]) {
        let args: Vec<_> = args.iter().map(|arg| arg.value).collect();
        self.always.build(|builder| builder.inst(op.clone(), &args, &[], &[]));
    }

    fn mov(&mut self, ty: DataType, operands: &[Operand]) -> Result<()> {
        let part = |count: usize| match count {
            1 | 2 | 4 if ty.bits() >= 8 * count as u32 => Ok(DataType::plain(integer_of(ty.bits() / count as u32))),
            _ => bail!("{} bits do not split into {count} registers", ty.bits()),
        };
        let [result, source] = exactly(operands)?;
        let value = match source {
            Operand::Vector(items) => {
                let part = part(items.len())?;
                Term::join(&items.iter().map(|item| self.read(item, part)).collect::<Result<Vec<_>>>()?)
            }
            _ => self.read(source, ty)?,
        };
        let Operand::Vector(items) = result else { return self.write(result, value, false) };
        let part = part(items.len())?.elem;
        items.iter().enumerate().try_for_each(|(index, item)| self.write(item, value.part(index, part), false))
    }

    fn register(&mut self, name: &str) -> Result<&mut Register<'a>> {
        let name = self.tied.get(name).map_or(name, String::as_str);
        // `r12` may be of `r<13>` or of `r1<3>`.
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
        for scope in self.scopes.iter_mut().rev() {
            let mut members = (stem..name.len()).take(20).filter_map(|at| {
                let &(count, bits) = scope.families.get(&name[..at])?;
                name[at..].parse().is_ok_and(|number: u64| number < count).then_some(bits)
            });
            if let Some(bits) = scope.registers.get(name).map(|register| register.bits).or_else(|| members.next()) {
                return Ok(scope.registers.entry(name.into()).or_insert(Register { bits, value: None }));
            }
        }
        if name.starts_with('%') {
            bail!("the special register `{name}` is not supported on this target");
        }
        bail!("`{name}` is not declared")
    }

    /// A packed type is read as one integer. Of a wider register, the low bits are read.
    pub fn read(&mut self, operand: &Operand, ty: DataType) -> Result<Term<'a>> {
        let elem = if ty.lanes == 1 { ty.elem } else { integer_of(ty.bits()) };
        let bits = match *operand {
            Operand::Register(ref name) => return self.read_register(name, elem),
            Operand::Not(ref name) if elem == Scalar::I1 => return Ok(!self.read_register(name, elem)?),
            Operand::Integer(value) if elem.is_float() => elem.from_f64(value as i64 as f64),
            Operand::Integer(value) if elem == Scalar::I1 => u64::from(value != 0),
            Operand::Integer(value) => value,
            Operand::Single(bits) if elem.bits() == 32 => bits.into(),
            Operand::Single(bits) if elem == Scalar::F64 => f64::from(f32::from_bits(bits)).to_bits(),
            Operand::Double(value) if elem.is_float() => elem.from_f64(value),
            Operand::Double(value) if elem == Scalar::I64 => value.to_bits(),
            _ => bail!("an operand does not suit the instruction"),
        };
        Ok(self.always.constant(elem, bits))
    }

    pub fn read_register(&mut self, name: &str, elem: Scalar) -> Result<Term<'a>> {
        let (always, register) = (self.always, self.register(name)?);
        check_width(name, register.bits, elem.bits())?;
        Ok(register.value.unwrap_or_else(|| always.constant(integer_of(elem.bits()), 0)).fit(elem))
    }

    /// Each lane of an operand.
    pub fn read_lanes(&mut self, operand: &Operand, ty: DataType) -> Result<Vec<Term<'a>>> {
        let whole = self.read(operand, ty)?;
        Ok(if ty.lanes == 1 { vec![whole] } else { vec![whole.part(0, ty.elem), whole.part(1, ty.elem)] })
    }

    /// A wider register is filled with the sign or with zeros.
    pub fn write(&mut self, operand: &Operand, value: Term<'a>, signed: bool) -> Result<()> {
        let name = match operand {
            Operand::Register(name) => name,
            Operand::Sink => return Ok(()),
            _ => bail!("the result must be a register"),
        };
        let (inactive, register) =
            ((self.active.value != self.always.value).then(|| !self.active), self.register(name)?);
        check_width(name, register.bits, value.elem().bits())?;
        let value = widened(value, signed, register.bits);
        register.value = Some(match (inactive, register.value) {
            (Some(inactive), Some(old)) => value.unless(inactive, old.fit(value.elem())),
            _ => value,
        });
        Ok(())
    }

    /// Runs `function` on each lane of the sources, which follow the result among the operands and all have one type.
    pub fn by_lane(
        &mut self,
        ty: DataType,
        operands: &[Operand],
        mut function: impl FnMut(&[Term<'a>]) -> Result<Term<'a>>,
    ) -> Result<()> {
        let Some((result, sources)) = operands.split_first() else { bail!("the operands are missing") };
        let sources = sources.iter().map(|source| self.read_lanes(source, ty)).collect::<Result<Vec<_>>>()?;
        let lanes = (0..ty.lanes).map(|lane| function(&sources.iter().map(|source| source[lane]).collect::<Vec<_>>()));
        let lanes = lanes.collect::<Result<Vec<_>>>()?;
        self.write(result, if ty.lanes == 1 { lanes[0] } else { Term::join(&lanes) }, ty.signed)
    }
}

fn widened(value: Term<'_>, signed: bool, bits: u32) -> Term<'_> {
    if value.elem().bits() == bits { value } else { value.bits().resize(signed, integer_of(bits)) }
}

fn check_width(name: &str, register: u32, needed: u32) -> Result<()> {
    if register < needed || needed == 1 && register != 1 {
        bail!("`{name}` has {register} bits, and the instruction takes {needed}");
    }
    Ok(())
}

pub fn exactly<const N: usize>(operands: &[Operand]) -> Result<&[Operand; N]> {
    operands.try_into().map_err(|_| format!("the instruction takes {N} operands, not {}", operands.len()))
}
