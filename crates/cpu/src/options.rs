//! The machine that code is made for.

/// A family of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vectors {
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// 128 bits, in portable C: NEON on AArch64, SSE2 on x86-64.
    Portable,
}

impl Vectors {
    /// How many 32-bit lanes a register has.
    pub(crate) fn lanes(self) -> u32 {
        match self {
            Self::Avx512 => 16,
            Self::Avx2 => 8,
            Self::Portable => 4,
        }
    }

    /// Whether this processor can run them.
    pub fn are_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            match self {
                Self::Avx512 => avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
                Self::Avx2 => avx2,
                Self::Portable => true,
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            self == Self::Portable
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub vectors: Vectors,
    /// Whether a multiplication may be fused into an addition.
    pub fuse_multiply_add: bool,
}

impl Options {
    /// The widest vectors that this processor has.
    pub fn host() -> Self {
        let widest = [Vectors::Avx512, Vectors::Avx2].into_iter().find(|vectors| vectors.are_available());
        Self { vectors: widest.unwrap_or(Vectors::Portable), fuse_multiply_add: true }
    }

    /// What gcc or clang needs to make a shared library of the source: `cc kernel.c -o kernel.so FLAGS`.
    /// They name a library, so they go after the source file.
    pub fn compiler_flags(&self) -> Vec<&'static str> {
        let mut flags = vec!["-std=gnu11", "-O2", "-shared", "-fPIC", "-pipe", "-w", "-fwrapv", "-fno-strict-aliasing"];
        // Portable C cannot ask for a fused multiply-add only where the machine has one, so the compiler chooses.
        let contracts = self.vectors == Vectors::Portable && self.fuse_multiply_add;
        flags.extend([if contracts { "-ffp-contract=fast" } else { "-ffp-contract=off" }, "-fno-math-errno"]);
        flags.extend(match self.vectors {
            Vectors::Avx512 => &["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"][..],
            Vectors::Avx2 => &["-mavx2", "-mfma", "-mf16c"],
            Vectors::Portable => &[],
        });
        flags.extend(["-fno-tree-vectorize", "-lm"]);
        flags
    }
}
