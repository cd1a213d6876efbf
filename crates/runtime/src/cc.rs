//! Turns generated C into a loaded library, with the system's C compiler.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs, io};

use smalti_cpu::{ENTRY_SYMBOL, Entry};

use crate::cache::{self, Key, Loaded};
use crate::{Cache, Error, Result};

pub struct Compiler {
    /// The program and its first arguments, parted by spaces, as `make` takes them.
    pub command: String,
    pub version: String,
}

pub struct Library {
    pub entry: Entry,
    /// Keeps `entry` mapped.
    _library: libloading::Library,
}

impl Compiler {
    /// The compiler that `CC` names, or else the first of the usual ones that answers. The error says what was tried.
    pub fn find() -> Result<Arc<Self>, String> {
        Self::among("CC", &["cc", "gcc", "clang"])
    }

    pub fn among(variable: &str, usual: &[&str]) -> Result<Arc<Self>, String> {
        static FOUND: boxcar::Vec<(Vec<String>, Arc<Compiler>)> = boxcar::Vec::new();
        let chosen = env::var(variable).ok().filter(|command| !command.trim().is_empty());
        let candidates = chosen.as_deref().map_or(usual.to_vec(), |command| vec![command]);
        if let Some((_, (_, known))) = FOUND.iter().find(|(_, (among, _))| *among == candidates) {
            return Ok(known.clone());
        }
        let found = candidates.iter().find_map(|&command| {
            let answer = invocation(command).arg("--version").output().ok().filter(|answer| answer.status.success())?;
            Some(Arc::new(Self { command: command.into(), version: String::from_utf8_lossy(&answer.stdout).into() }))
        });
        let found = found.ok_or_else(|| format!("no C compiler was found (tried {})", candidates.join(", ")))?;
        FOUND.push((candidates.into_iter().map(String::from).collect(), found.clone()));
        Ok(found)
    }

    pub fn load(&self, source: &str, flags: &[&str]) -> Result<Loaded<Library>> {
        let cache = Cache::from_environment();
        let key =
            Key::of(&[env::consts::ARCH, env::consts::OS, &self.command, &self.version, &flags.join(" "), source]);
        // Some systems forbid running code from the temporary folder.
        let load = |bytes: &[u8]| {
            open(bytes, &env::temp_dir())
                .or_else(|error| cache.as_ref().and_then(|cache| open(bytes, cache.folder()).ok()).ok_or(error))
                .map_err(|error| Error::Toolchain(format!("cannot load the compiled kernel (see TMPDIR): {error}")))
        };
        let remedy = "Set CC to a working gcc or clang, or run without one with SMALTI_TARGET=interp.";
        cache::load_or_build(cache.as_ref(), &key, || self.compile(source, flags, remedy), load)
    }

    pub fn compile(&self, source: &str, flags: &[&str], remedy: &str) -> Result<Vec<u8>> {
        let attempt = || {
            let folder = tempfile::Builder::new().prefix("smalti-").tempdir()?;
            let (input, output) = (folder.path().join("kernel.c"), folder.path().join("kernel.so"));
            fs::write(&input, source)?;
            let answer = invocation(&self.command).arg(&input).arg("-o").arg(&output).args(flags).output()?;
            if !answer.status.success() {
                let log: Vec<_> = String::from_utf8_lossy(&answer.stderr).lines().take(20).map(String::from).collect();
                return Err(io::Error::other(format!("{}\n{}", answer.status, log.join("\n"))));
            }
            fs::read(output)
        };
        attempt().map_err(|error| {
            Error::Toolchain(format!("`{}` did not compile the kernel: {error}\n{remedy}", self.command))
        })
    }
}

fn invocation(command: &str) -> Command {
    let mut words = command.split_whitespace();
    let mut invocation = Command::new(words.next().unwrap_or_default());
    invocation.args(words).stdin(Stdio::null());
    invocation
}

/// Loads a private copy: the cache's own file could be changed after its checksum was read, or while it is mapped.
fn open(bytes: &[u8], folder: &Path) -> io::Result<Library> {
    fs::create_dir_all(folder)?;
    // The loader takes a path that it has seen for the library that it has, so names must never repeat.
    let path = tempfile::Builder::new().prefix("smalti-").rand_bytes(20).tempfile_in(folder)?.into_temp_path();
    fs::write(&path, bytes)?;
    let reason = |error: libloading::Error| {
        io::Error::other(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
    };
    // SAFETY: the library was built from the CPU back end's C, which has no initialisers and exports an `Entry`.
    unsafe {
        let library = libloading::Library::new(path.as_os_str()).map_err(reason)?;
        let entry = *library.get::<Entry>(ENTRY_SYMBOL.as_bytes()).map_err(reason)?;
        Ok(Library { entry, _library: library })
    }
}

/// The first line of the C compiler's version, or why there is no compiler.
pub fn c_compiler() -> Result<String, String> {
    Ok(Compiler::find()?.version.lines().next().unwrap_or_default().into())
}
