//! The C statements of loads, stores and atomics.

use smalti_num::{AtomicOp, CacheHint, MemoryOrder, MemoryScope, Scalar};

use super::scatter;
use crate::{Access, Space};

fn pointer(space: Space, ty: &str, address: &str, offset: i32) -> String {
    match space {
        Space::Global => format!("({ty} GLOBAL *)((u8 GLOBAL *)(u64){address} + {offset})"),
        Space::Shared => format!("({ty} SHARED *)(shared + (i32)({address} + {offset}))"),
    }
}

/// The type of the words together, and the place in memory.
fn place(access: Access, address: &str, words: usize) -> (String, String) {
    let ty = format!("u{}", 8 * access.word_bytes);
    let ty = if words > 1 { format!("{ty}x{words}") } else { ty };
    // A volatile access goes past the caches.
    let is_volatile = access.volatile || matches!(access.cache, Some(CacheHint::Volatile | CacheHint::WriteThrough));
    let qualified = if is_volatile { format!("volatile {ty}") } else { ty.clone() };
    (ty, format!("*{}", pointer(access.space, &qualified, address, access.offset)))
}

pub fn load(access: Access, address: &str, outputs: &[String]) -> String {
    let (ty, place) = place(access, address, outputs.len());
    match outputs {
        [output] => format!("{output} = {place};"),
        _ => format!("{{ {ty} v = {place}; {} }}", scatter(outputs)),
    }
}

pub fn store(access: Access, address: &str, words: &[String]) -> String {
    let (ty, place) = place(access, address, words.len());
    format!("{place} = ({ty}){{{}}};", words.join(", "))
}

pub fn atomic(
    space: Space,
    op: AtomicOp,
    ty: Scalar,
    (order, scope): (MemoryOrder, MemoryScope),
    inputs: &[String],
    output: Option<&String>,
) -> String {
    let kind = match op {
        AtomicOp::FAdd => 'f',
        AtomicOp::SMin | AtomicOp::SMax => 'i',
        _ => 'u',
    };
    let element = format!("{kind}{}", ty.bits());
    let (at, value) = (pointer(space, &element, &inputs[0], 0), &inputs[1]);
    let (order, on_failure) = match order {
        MemoryOrder::Relaxed => ("__ATOMIC_RELAXED", "__ATOMIC_RELAXED"),
        MemoryOrder::Acquire => ("__ATOMIC_ACQUIRE", "__ATOMIC_ACQUIRE"),
        MemoryOrder::Release => ("__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
        MemoryOrder::AcquireRelease => ("__ATOMIC_ACQ_REL", "__ATOMIC_ACQUIRE"),
    };
    let scope = match scope {
        MemoryScope::Block => "__MEMORY_SCOPE_WRKGRP",
        MemoryScope::Device => "__MEMORY_SCOPE_DEVICE",
        MemoryScope::System => "__MEMORY_SCOPE_SYSTEM",
    };
    let assign = output.map(|output| format!("{output} = ")).unwrap_or_default();
    let function = match op {
        AtomicOp::CompareExchange => {
            let rest = format!("{}, 0, {order}, {on_failure}, {scope}", inputs[2]);
            return format!(
                "{{ {element} old = {value}; __scoped_atomic_compare_exchange_n({at}, &old, {rest}); {assign}old; }}"
            );
        }
        AtomicOp::FAdd => {
            return format!("{assign}of_{ty}(__scoped_atomic_fetch_add({at}, as_{ty}({value}), {order}, {scope}));");
        }
        AtomicOp::Add => "fetch_add",
        AtomicOp::SMin | AtomicOp::UMin => "fetch_min",
        AtomicOp::SMax | AtomicOp::UMax => "fetch_max",
        AtomicOp::And => "fetch_and",
        AtomicOp::Or => "fetch_or",
        AtomicOp::Xor => "fetch_xor",
        AtomicOp::Exchange => "exchange_n",
    };
    format!("{assign}__scoped_atomic_{function}({at}, ({element}){value}, {order}, {scope});")
}
