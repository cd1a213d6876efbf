//! A folder in which C is written, built and run. The launch benchmark uses it too.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

pub const PLAIN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benchmarks/plain.py");
pub const C_FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/embed/c");

pub struct Workshop(tempfile::TempDir);

impl Workshop {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Runs `smalti compile --out`. `options` are parted by spaces.
    pub fn try_export(&self, file: impl AsRef<Path>, kernel: &str, signature: &str, options: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_smalti"));
        command.arg("compile").arg(file.as_ref()).args([kernel, "--signature", signature, "--out"]).arg(self.path());
        command.args(options.split_whitespace()).output().unwrap()
    }

    pub fn export(&self, file: impl AsRef<Path>, kernel: &str, signature: &str, options: &str) {
        succeeded(self.try_export(file, kernel, signature, options));
    }

    /// Runs `cc` or `c++`, which may not warn. A word that starts with `c/` names one of the tests' own files.
    pub fn build(&self, line: &str) {
        let mut words = line
            .split_whitespace()
            .map(|it| it.strip_prefix("c/").map_or(it.into(), |it| Path::new(C_FOLDER).join(it)));
        let mut command = Command::new(words.next().unwrap());
        command.current_dir(self.path()).args(["-Wall", "-Wextra", "-Werror", "-I.", "-L.", "-pthread"]);
        if let Some(headers) = cuda_headers() {
            command.arg("-isystem").arg(headers);
        }
        run(command.args(words));
    }

    /// Builds a driver that records its calls and runs nothing. It is false if NVIDIA's header is not at hand.
    pub fn build_mock_driver(&self) -> bool {
        if cuda_headers().is_none() {
            assert!(!venv().join("has-test").exists(), "the tests' wheels should have brought cuda.h");
            eprintln!("skipped: cuda.h was not found; run `make test` or set CUDA_HOME");
            return false;
        }
        self.build("cc -O1 -shared -fPIC -Wl,-soname,libcuda.so.1 c/mock_cuda.c -o libcuda.so.1");
        std::os::unix::fs::symlink("libcuda.so.1", self.path().join("libcuda.so")).unwrap();
        true
    }

    pub fn program(&self, name: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.path().join(name));
        command.env("SMALTI_CACHE_DIR", self.path().join("cache"));
        command
    }

    /// The program finds the mock in the real driver's place.
    pub fn on_mock(&self, name: impl AsRef<Path>) -> Command {
        let mut command = self.program(name);
        command.env("LD_LIBRARY_PATH", self.path());
        command
    }
}

/// What it printed.
pub fn run(command: &mut Command) -> String {
    succeeded(command.output().unwrap())
}

fn succeeded(output: Output) -> String {
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{}\n{out}{errors}", output.status);
    out.into()
}

fn venv() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv")
}

/// In a toolkit, or in the wheels that PyTorch brings.
fn cuda_headers() -> Option<PathBuf> {
    let within = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let pythons =
        env::var_os("VIRTUAL_ENV").map(PathBuf::from).into_iter().chain([venv()]).flat_map(|it| within(it.join("lib")));
    let wheels = pythons.flat_map(|python| within(python.join("site-packages/nvidia")));
    let roots = env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(wheels).chain(["/usr/local/cuda".into()]);
    roots.map(|root| root.join("include")).find(|folder| folder.join("cuda.h").exists())
}
