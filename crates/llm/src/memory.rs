//! How much memory a device has left.

use std::fs::read_to_string;
use std::path::Path;

use smalti_runtime::{Gpu, Target};

use crate::Result;

/// `None` where the system does not say.
pub fn free_bytes(target: Target) -> Result<Option<u64>> {
    Ok(match target {
        Target::Cuda(ordinal) => Some(Gpu::get(ordinal)?.free_bytes()? as u64),
        _ => field(Path::new("/proc/meminfo"), "MemAvailable:")
            .map(|kib| kib << 10)
            .into_iter()
            .chain(left_in_group())
            .min(),
    })
}

/// The number after `name` on a line of a file.
fn field(path: &Path, name: &str) -> Option<u64> {
    let text = read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The least that this process's control group, or one around it, has left. Cached files give way, so they do not count.
fn left_in_group() -> Option<u64> {
    let (root, groups) = (Path::new("/sys/fs/cgroup"), read_to_string("/proc/self/cgroup").ok()?);
    let own = root.join(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let left = |group: &Path, limit: &str, used: &str| {
        Some(field(&group.join(limit), "")?.saturating_sub(field(&group.join("memory.stat"), used)?))
    };
    let unified = own.ancestors().filter_map(|group| left(group, "memory.max", "anon "));
    unified.chain(left(&root.join("memory"), "memory.limit_in_bytes", "total_rss ")).min()
}

pub fn spell(bytes: u64) -> String {
    match bytes as f64 {
        bytes if bytes >= 1e9 => format!("{:.2} GB", bytes / 1e9),
        bytes if bytes >= 1e6 => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.0} kB", bytes / 1e3),
    }
}
