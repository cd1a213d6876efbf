//! Loads, stores and atomics on the user's memory.
//!
//! A vector access takes one of three paths: whole, masked at the edge of a run, or a lane at a time. None touches an
//! address whose mask is off.

use smalti_ir::{AtomicOp, BinaryOp, Inst, InstData, MemoryOrder, Scalar, Value};

use super::Emitter;
use super::nest::Nest;
use super::run::Run;
use super::window::Access;
use crate::c::{Lanes, Type};
use crate::index::{self, Index};

impl Emitter<'_> {
    pub(super) fn load(&mut self, data: &InstData, index: &Index, volatile: bool) -> String {
        let (elem, lanes) = (self.func.ty(data.results[0]).elem, self.lanes(index));
        let (held, stored) = (Type::holding(elem, lanes), Type::in_memory(elem, lanes));
        let (pointer, mask, other) = (data.args[0], data.args[1], data.args[2]);
        if lanes == 1 {
            let [pointer, mask, other] = [pointer, mask, other].map(|arg| self.element(arg, index));
            let read = if volatile {
                format!("*(volatile {stored} *){pointer}")
            } else {
                format!("load_{stored}((char *){pointer})")
            };
            return self.code.define(held, &format!("{mask} ? {read} : {other}"));
        }
        if let Some(address) = self.address_in_window(&self.access(data, index)) {
            return self.code.define(held, &format!("load_{stored}({address})"));
        }
        let gather = |this: &mut Self| this.build_vector(held, index, |this, lane| this.load(data, lane, false));
        let Some(run) = self.run(pointer, mask, index, elem) else { return gather(self) };
        let result = self.code.declare(held);
        self.three_paths(
            &run,
            &format!("{result} = load_{stored}({});", run.address),
            |this, is_live, mask| {
                let other = this.element(other, index);
                format!("{result} = {is_live} ? load_some_{stored}({}, {mask}, {other}) : {other};", run.address)
            },
            |this| {
                let gathered = gather(this);
                this.code.line(format_args!("{result} = {gathered};"));
            },
        );
        result
    }

    /// A vector of narrow floats as F32, or of I8 as I32, if it can be widened on its way from a window.
    pub(super) fn load_widened(&mut self, value: Value, index: &Index) -> Option<String> {
        let access = self.plain_load(value, index)?;
        let (address, lanes) = (self.address_in_window(&access)?, self.nest.lanes);
        let (format, wide) = match access.elem {
            Scalar::I8 => ("signed", Scalar::I32),
            elem => (Lanes { elem, lanes }.format_name()?, Scalar::F32),
        };
        let ty = Type::holding(wide, lanes);
        Some(self.code.define(ty, &format!("load_{format}_{ty}({address})")))
    }

    pub(super) fn store(&mut self, inst: Inst, volatile: bool) {
        let args = &self.func[inst].args;
        let (pointer, mask, value) = (args[0], args[1], args[2]);
        let elem = self.func.ty(value).elem;
        let mut nest = self.best_nest(&[value], |nest| self.is_surely_contiguous(pointer, &nest.index(), elem));
        if volatile {
            nest.lanes = 1;
        }
        let access = Access { pointer, mask, elem, index: nest.index() };
        nest.store = Some(access.clone());
        self.each_element(nest, self.plan.guests(inst), |this, index| {
            let (lanes, element) = (this.lanes(index), this.element(value, index));
            let stored = Type::in_memory(elem, lanes);
            let store_one = |this: &mut Self, index: &Index, element: &str| {
                let ([pointer, mask], stored) =
                    ([pointer, mask].map(|arg| this.element(arg, index)), stored.with_lanes(1));
                this.code.line(match volatile {
                    true => format!("if ({mask}) *(volatile {stored} *){pointer} = {element};"),
                    false => format!("if ({mask}) store_{stored}((char *){pointer}, {element});"),
                });
            };
            if lanes == 1 {
                return store_one(this, index, &element);
            }
            if let Some(address) = this.address_in_window(&access) {
                return this.code.line(format_args!("store_{stored}({address}, {element});"));
            }
            let scatter = |this: &mut Self| {
                let vector = this.code.define(this.held(value, lanes), &element);
                this.each_lane(index, |this, lane| store_one(this, lane, &format!("{vector}[l]")));
            };
            let Some(run) = this.run(pointer, mask, index, elem) else { return scatter(this) };
            this.three_paths(
                &run,
                &format!("store_{stored}({}, {element});", run.address),
                |_, is_live, mask| format!("if ({is_live}) store_some_{stored}({}, {mask}, {element});", run.address),
                scatter,
            );
        });
    }

    /// `masked` gets a test that is false if no lane is live, and the mask.
    fn three_paths(
        &mut self,
        run: &Run,
        whole: &str,
        masked: impl FnOnce(&mut Self, &str, &str) -> String,
        by_lane: impl FnOnce(&mut Self),
    ) {
        let Run { valid, position, start, end, .. } = run;
        let (lanes, mask_type) = (self.nest.lanes, Type::mask(self.nest.lanes));
        if run.irregular.is_empty() {
            let started = start.as_ref().map(|start| format!("{start} <= {position} && ")).unwrap_or_default();
            self.code.line(format_args!("if (LIKELY({started}{position} + {lanes} <= {end})) {whole}"));
            self.code.open(format_args!("else if (LIKELY({valid}))"));
        } else {
            self.code.open(format_args!("if (LIKELY({valid}))"));
        }
        let start = start.as_ref().map_or("0".to_owned(), |start| format!("{start} - {position}"));
        let span = format!("span_{mask_type}({start}, {end} - {position})");
        let mask =
            run.irregular.iter().fold(span, |all, (value, index)| format!("{all} & {}", self.element(*value, index)));
        let statement = masked(self, &format!("{position} < {end}"), &mask);
        self.code.line(statement);
        self.code.close();
        self.code.open("else");
        by_lane(self);
        self.code.close();
    }

    pub(super) fn atomic(&mut self, data: &InstData, op: AtomicOp, order: MemoryOrder) {
        let result = data.results[0];
        let ty = self.func.ty(result);
        if ty.is_scalar() {
            let old = self.atomic_element(&data.args, &Index::default(), op, order);
            self.scalars.insert(result, old);
            return;
        }
        let axis = index::last_long_axis(&ty.shape);
        let buffer = self.allocate(result, axis);
        self.each_element(Nest { shape: ty.shape.clone(), axis, lanes: 1, ..Nest::default() }, &[], |this, index| {
            let old = this.atomic_element(&data.args, index, op, order);
            this.write(&buffer, index, &old);
        });
        self.keep(result, buffer);
    }

    fn atomic_element(&mut self, args: &[Value], index: &Index, op: AtomicOp, order: MemoryOrder) -> String {
        let elem = self.func.ty(args[2]).elem;
        let (held, word) = (Type::holding(elem, 1), Type::in_memory(elem, 1).unsigned());
        let args: Vec<_> = args.iter().map(|&arg| self.element(arg, index)).collect();
        let (pointer, value) = (format!("({word} *){}", args[0]), held.to_bits(&args[args.len() - 1]));
        let (order, on_failure) = match order {
            MemoryOrder::Relaxed => ("__ATOMIC_RELAXED", "__ATOMIC_RELAXED"),
            MemoryOrder::Acquire => ("__ATOMIC_ACQUIRE", "__ATOMIC_ACQUIRE"),
            MemoryOrder::Release => ("__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
            MemoryOrder::AcquireRelease => ("__ATOMIC_ACQ_REL", "__ATOMIC_ACQUIRE"),
        };
        let old = self.code.define(word, "0");
        let native = |name: &str| format!("{old} = __atomic_{name}({pointer}, {value}, {order});");
        let swap =
            |new: &str| format!("__atomic_compare_exchange_n({pointer}, &{old}, {new}, 0, {order}, {on_failure})");
        let old_value = held.of_bits(&format!("({}){old}", held.unsigned()));
        let retried = |op: BinaryOp| {
            let new = held.to_bits(&Lanes { elem, lanes: 1 }.binary(op, &old_value, &args[2]));
            format!("{{ {old} = __atomic_load_n({pointer}, __ATOMIC_RELAXED); while (!{}); }}", swap(&new))
        };
        let update = match op {
            AtomicOp::Add => native("fetch_add"),
            AtomicOp::And => native("fetch_and"),
            AtomicOp::Or => native("fetch_or"),
            AtomicOp::Xor => native("fetch_xor"),
            AtomicOp::Exchange => native("exchange_n"),
            AtomicOp::FAdd => retried(BinaryOp::FAdd),
            AtomicOp::SMin => retried(BinaryOp::SMin),
            AtomicOp::UMin => retried(BinaryOp::UMin),
            AtomicOp::SMax => retried(BinaryOp::SMax),
            AtomicOp::UMax => retried(BinaryOp::UMax),
            AtomicOp::CompareExchange => format!("{old} = {}, {};", held.to_bits(&args[2]), swap(&value)),
        };
        self.code.line(format_args!("if ({}) {update}", args[1]));
        self.code.define(held, &old_value)
    }
}
