//! Finds a model's folder, downloading it from Hugging Face's hub if need be.
//!
//! The cache is the one that `huggingface_hub` keeps, so neither fetches what the other has. In a repository's folder,
//! `blobs/ETAG` has a file's bytes, `snapshots/COMMIT/NAME` links to them, and `refs/BRANCH` names a commit.

mod remote;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use remote::{Failure, Remote};

use crate::text::read_json;
use crate::{Error, Result, random_seed};

/// Takes a file's name, the bytes that have arrived, and its size.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] =
    ["tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja"];

/// The folder that `model` is, or else the cached snapshot of the repository that it names. Its architecture is supported.
pub fn locate(model: &Path, revision: Option<&str>, progress: Progress<'_>) -> Result<PathBuf> {
    if model.is_dir() {
        if revision.is_some() {
            return Err(Error::Input(format!("{} is a folder, which has no revisions", model.display())));
        }
        check_config(model)?;
        return Ok(model.into());
    }
    let Some(name) = model.to_str().filter(|name| name.split('/').count() == 2 && is_plain_path(name)) else {
        return Err(Error::file(model, "neither a folder nor a name on the hub, such as owner/name"));
    };
    let revision = revision.unwrap_or("main");
    if !is_plain_path(revision) {
        return Err(Error::Input(format!("`{revision}` is not the name of a branch, a tag or a commit")));
    }
    let (cache, folder) = (cache_folder()?, format!("models--{}", name.replace('/', "--")));
    let repository = Repository { name, folder: cache.join(&folder), locks: cache.join(".locks").join(folder) };
    let offline = variable("HF_HUB_OFFLINE")
        .is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on"));
    if offline {
        return repository.cached(revision, "HF_HUB_OFFLINE is set");
    }
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let remote = Remote::new(&endpoint, name, token());
    let commit = match remote.describe(revision, CONFIG) {
        Ok(entry) => entry.commit,
        Err(Failure::Unreachable(reason)) => return repository.cached(revision, &reason),
        // The weights are here already, so a token that has lapsed need not stop anyone.
        Err(failure @ Failure::Denied(_)) => return repository.cached(revision, &failure.to_string()),
        Err(Failure::Absent { .. }) => {
            return Err(Error::Access(format!(
                "{name} is not a folder, and the hub has no such model at `{revision}`"
            )));
        }
        Err(failure) => return Err(Error::Access(format!("{name}: {failure}"))),
    };
    let snapshot = repository.snapshot(&commit);
    gather(name, &snapshot, &mut |file| repository.fetch(&remote, &commit, file, progress))?;
    // Only now, so that an update that is interrupted leaves the older snapshot in use.
    if repository.commit(revision).as_ref() != Some(&commit) {
        replace(&repository.folder.join("refs").join(revision), |new| fs::write(new, &commit))?;
    }
    Ok(snapshot)
}

/// Asks for a model's files, the small ones first. `provide` says whether the snapshot now has the file.
fn gather(name: &str, snapshot: &Path, provide: &mut dyn FnMut(&str) -> Result<bool>) -> Result<()> {
    let require = |present: bool, file: &str| {
        if present { Ok(()) } else { Err(Error::Access(format!("{name} has no {file}"))) }
    };
    require(provide(CONFIG)?, CONFIG)?;
    check_config(snapshot)?;
    require(provide("tokenizer.json")?, "tokenizer.json")?;
    for file in OPTIONAL {
        provide(file)?;
    }
    if provide(WEIGHTS)? {
        return Ok(());
    }
    require(provide(INDEX)?, WEIGHTS)?;
    shards(&snapshot.join(INDEX))?.iter().try_for_each(|shard| require(provide(shard)?, shard))
}

fn check_config(folder: &Path) -> Result<()> {
    let path = folder.join(CONFIG);
    Ok(smalti_llm::check_config(&fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?)?)
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let json = read_json(index)?;
    let map = json["weight_map"].as_object().ok_or_else(|| Error::malformed(index, "it has no weight_map"))?;
    let shard = |name: &serde_json::Value| match name.as_str() {
        Some(name) if is_plain_name(name) => Ok(name.to_owned()),
        _ => Err(Error::malformed(index, format!("the shard {name} is not a file of the model's folder"))),
    };
    map.values().map(shard).collect()
}

struct Repository<'a> {
    name: &'a str,
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository<'_> {
    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hex(commit, 40))
    }

    /// `why` says what keeps us from the hub.
    fn cached(&self, revision: &str, why: &str) -> Result<PathBuf> {
        let missing = || Error::Access(format!("{} is neither a folder nor in the cache, and {why}", self.name));
        let snapshot = self.snapshot(&self.commit(revision).ok_or_else(missing)?);
        match gather(self.name, &snapshot, &mut |file| Ok(snapshot.join(file).is_file())) {
            Ok(()) => Ok(snapshot),
            Err(Error::Access(lack)) => Err(Error::Access(format!("the cached copy of {lack}, and {why}"))),
            Err(error) => Err(error),
        }
    }

    /// Whether the commit has the file.
    fn fetch(&self, remote: &Remote, commit: &str, file: &str, progress: Progress<'_>) -> Result<bool> {
        let (link, marker) = (self.snapshot(commit).join(file), self.folder.join(".no_exist").join(commit).join(file));
        if link.is_file() || marker.exists() {
            return Ok(link.is_file());
        }
        let failed = |failure| Error::Access(format!("{file} of {}: {failure}", self.name));
        let entry = match remote.describe(commit, file) {
            Err(Failure::Absent { for_good }) => {
                if for_good {
                    // It only saves a request, so a cache that cannot be written does without.
                    let _ = replace(&marker, |new| fs::write(new, ""));
                }
                return Ok(false);
            }
            described => described.map_err(failed)?,
        };
        let (blobs, lock) = (self.folder.join("blobs"), self.locks.join(format!("{}.lock", entry.etag)));
        for folder in [&blobs, &self.locks] {
            fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
        }
        let held = File::create(&lock).and_then(|file| file.lock().map(|()| file));
        let _held = held.map_err(|error| Error::file(&lock, error))?;
        let (blob, partial) = (blobs.join(&entry.etag), blobs.join(format!("{}.incomplete", entry.etag)));
        if !blob.is_file() {
            remote.download(&entry, &partial, &mut |done| progress(file, done, entry.size)).map_err(failed)?;
            fs::rename(&partial, &blob).map_err(|error| Error::file(&blob, error))?;
        }
        replace(&link, |new| std::os::unix::fs::symlink(format!("../../blobs/{}", entry.etag), new))?;
        Ok(true)
    }
}

/// Others see the old file or the whole new one.
fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let new = path.with_file_name(format!(".{:x}.new", random_seed()));
    let replaced = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create(&new));
    replaced.and_then(|()| fs::rename(&new, path)).map_err(|error| {
        let _ = fs::remove_file(&new);
        Error::file(path, error)
    })
}

/// Safe both in a path and in a URL.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_plain)
}

fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn cache_folder() -> Result<PathBuf> {
    let folder = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    folder.ok_or_else(|| Error::Access("there is no home folder to keep models in: set HF_HOME".into()))
}

/// From the environment, or as `hf auth login` left it.
fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok();
    Some(variable("HF_TOKEN").or_else(stored)?.trim().to_owned()).filter(|token| !token.is_empty())
}
