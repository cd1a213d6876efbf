//! The disk cache of the CPU's machine code, and of autotuning's choices.
//!
//! Code is named by a hash of the generated text and of the tool that compiled it, so whatever changes a kernel
//! changes its entry. It ends in a checksum and appears by a rename. A cache that cannot be read or written only
//! costs time.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::Result;

const DIGEST_BYTES: usize = 32;
const EXTENSION: &str = ".smalti";
/// Starts the name of an entry while it is being written.
const UNFINISHED: &str = ".unfinished-";

#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub entries: u64,
    pub bytes: u64,
}

/// Names everything that a piece of machine code depends on.
pub(crate) struct Key(String);

impl Key {
    pub fn of(parts: &[&str]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(format!("{:x}", hash.finalize()))
    }

    /// Covers the key too, so that an entry under another's name counts as damaged.
    fn checksum(&self, code: &[u8]) -> [u8; DIGEST_BYTES] {
        Sha256::new().chain_update(&self.0).chain_update(code).finalize().into()
    }
}

/// What was loaded, and whether its code came from the cache.
pub(crate) struct Loaded<T> {
    pub code: T,
    pub cached: bool,
}

impl Cache {
    /// The cache in `SMALTI_CACHE_DIR` or in the user's cache folder. There is none if that variable is `off`, or the
    /// user has no home.
    pub fn from_environment() -> Option<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = match variable("SMALTI_CACHE_DIR") {
            Some(folder) if folder == Path::new("off") => return None,
            Some(folder) => folder,
            None => variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("smalti"),
        };
        Some(Self { folder })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The text that [`Cache::remember`] kept under `key`, unless it has been damaged.
    pub fn recall(&self, key: &str) -> Option<String> {
        String::from_utf8(self.read(&Key::of(&[key]))?).ok()
    }

    /// Does nothing if the cache cannot be written.
    pub fn remember(&self, key: &str, text: &str) {
        let _ = self.write(&Key::of(&[key]), text.as_bytes());
    }

    pub fn usage(&self) -> io::Result<Usage> {
        self.visit(|_| Ok(()))
    }

    /// Removes the entries, and no other file. Returns what they held.
    pub fn clear(&self) -> io::Result<Usage> {
        self.visit(|path| fs::remove_file(path))
    }

    fn visit(&self, act: impl Fn(&Path) -> io::Result<()>) -> io::Result<Usage> {
        let mut usage = Usage::default();
        let Some(files) = unless_missing(fs::read_dir(&self.folder))? else { return Ok(usage) };
        for file in files {
            let file = file?;
            let name = file.file_name();
            let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(EXTENSION)) else { continue };
            let is_key = stem.len() == 2 * DIGEST_BYTES && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
            if (is_key || stem.starts_with(UNFINISHED))
                && let Some(metadata) = unless_missing(file.metadata())?
                && unless_missing(act(&file.path()))?.is_some()
            {
                usage.entries += 1;
                usage.bytes += metadata.len();
            }
        }
        Ok(usage)
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.folder.join(format!("{}{EXTENSION}", key.0))
    }

    fn read(&self, key: &Key) -> Option<Vec<u8>> {
        let mut code = fs::read(self.path(key)).ok()?;
        let checksum = code.split_off(code.len().checked_sub(DIGEST_BYTES)?);
        (checksum == key.checksum(&code)).then_some(code)
    }

    fn write(&self, key: &Key, code: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // The umask decides who may read an entry, as for any file, so that users can share a prepared cache.
        let create = |path: &Path| fs::File::create_new(path);
        let mut file = tempfile::Builder::new().prefix(UNFINISHED).suffix(EXTENSION).make_in(&self.folder, create)?;
        file.write_all(code)?;
        file.write_all(&key.checksum(code))?;
        file.persist(self.path(key))?;
        Ok(())
    }
}

/// Loads the cached code for `key`; if there is none that loads, builds it, loads that and keeps it.
pub(crate) fn load_or_build<T>(
    cache: Option<&Cache>,
    key: &Key,
    build: impl FnOnce() -> Result<Vec<u8>>,
    load: impl Fn(&[u8]) -> Result<T>,
) -> Result<Loaded<T>> {
    if let Some(Ok(code)) = cache.and_then(|cache| cache.read(key)).map(|bytes| load(&bytes)) {
        return Ok(Loaded { code, cached: true });
    }
    let bytes = build()?;
    let code = load(&bytes)?;
    if let Some(cache) = cache {
        // A full or read-only cache must not stop the launch.
        let _ = cache.write(key, &bytes);
    }
    Ok(Loaded { code, cached: false })
}

/// Other processes add and remove files at any time.
fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_cached(cache: &Cache, key: &Key) -> bool {
        let loaded = load_or_build(Some(cache), key, || Ok(b"code".to_vec()), |bytes| Ok(bytes.to_vec())).unwrap();
        assert_eq!(loaded.code, b"code");
        loaded.cached
    }

    #[test]
    fn every_truncation_and_every_changed_byte_is_noticed_and_mended() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache { folder: folder.path().join("new") }, Key::of(&["text"]));
        assert!(!is_cached(&cache, &key));
        let whole = fs::read(cache.path(&key)).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&changed[..], &whole[..at]] {
                fs::write(cache.path(&key), damaged).unwrap();
                assert!(!is_cached(&cache, &key));
                assert!(is_cached(&cache, &key));
            }
        }
    }

    #[test]
    fn an_entry_serves_only_its_own_key() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into() };
        let (first, second) = (Key::of(&["ab", "c"]), Key::of(&["a", "bc"]));
        assert!(!is_cached(&cache, &first));
        fs::copy(cache.path(&first), cache.path(&second)).unwrap();
        assert!(!is_cached(&cache, &second));
    }

    #[test]
    fn clearing_leaves_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into() };
        fs::write(folder.path().join("notes.smalti"), "mine").unwrap();
        is_cached(&cache, &Key::of(&[]));
        assert_eq!(cache.clear().unwrap(), Usage { entries: 1, bytes: 36 });
        assert_eq!(cache.usage().unwrap(), Usage::default());
        assert!(folder.path().join("notes.smalti").exists());
    }
}
