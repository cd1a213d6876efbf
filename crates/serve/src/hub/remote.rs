//! Requests to the hub.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::http::{Method, Request, Response, Uri};
use ureq::{Agent, Body};

use super::{is_hex, is_plain_name};
use crate::client::client;

const REDIRECTS: usize = 10;
/// Before each further attempt at a download.
const PAUSES_MS: [u64; 3] = [250, 1000, 4000];

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// It may pass.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Denied(&'static str),
    /// `for_good` if the hub knows the commit and says that the file is not in it.
    #[error("the hub has no such file")]
    Absent { for_good: bool },
    #[error("{0}")]
    Wrong(String),
    #[error("cannot write to the cache: {0}")]
    Disk(#[from] io::Error),
}

/// A file on the hub.
pub(super) struct Entry {
    pub commit: String,
    /// For a large file, its SHA-256.
    pub etag: String,
    pub size: u64,
    url: String,
}

pub(super) struct Remote {
    agent: Agent,
    repository: String,
    token: Option<String>,
}

impl Remote {
    pub fn new(endpoint: &str, name: &str, token: Option<String>) -> Self {
        let agent = client().timeout_per_read(Some(Duration::from_secs(60))).build().new_agent();
        Self { agent, repository: format!("{}/{name}", endpoint.trim_end_matches('/')), token }
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<Entry, Failure> {
        let url = format!("{}/resolve/{}/{file}", self.repository, revision.replace('/', "%2F"));
        // The answer that points to a large file's storage is the one that describes it.
        let response = self.follow(Method::HEAD, &url, 0, |response| header(response, "x-linked-size").is_some())?;
        let field = |names: &[&str]| names.iter().find_map(|name| header(&response, name));
        let commit = field(&["x-repo-commit"]).filter(|commit| is_hex(commit, 40));
        let etag = field(&["x-linked-etag", "etag"]).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = field(&["x-linked-size", "content-length"]).and_then(|size| size.parse().ok());
        match (commit, etag.filter(|etag| is_plain_name(etag)), size) {
            (Some(commit), Some(etag), Some(size)) => Ok(Entry { commit: commit.into(), etag: etag.into(), size, url }),
            _ => Err(Failure::Unreachable(format!(
                "{url} does not answer as a hub does, with a commit, a tag and a size"
            ))),
        }
    }

    /// Goes on from whatever `partial` holds. On success it is whole, and on the disk.
    pub fn download(&self, entry: &Entry, partial: &Path, progress: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let mut file = File::options().read(true).append(true).create(true).open(partial)?;
        let mut hash = Sha256::new();
        io::copy(&mut file, &mut hash)?;
        let mut pauses = PAUSES_MS.into_iter();
        while let Err(failure) = self.append(entry, &mut file, &mut hash, progress) {
            match (&failure, pauses.next()) {
                (Failure::Unreachable(_), Some(pause)) => std::thread::sleep(Duration::from_millis(pause)),
                _ => return Err(failure),
            }
        }
        let is_intact = !is_hex(&entry.etag, 64) || format!("{:x}", hash.finalize()) == entry.etag;
        if file.metadata()?.len() != entry.size || !is_intact {
            std::fs::remove_file(partial)?;
            return Err(Failure::Wrong("what arrived does not match the hub's checksum or size; try again".into()));
        }
        Ok(file.sync_all()?)
    }

    fn append(
        &self,
        entry: &Entry,
        file: &mut File,
        hash: &mut Sha256,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Failure> {
        let mut done = file.metadata()?.len();
        if done >= entry.size {
            return Ok(());
        }
        let response = self.follow(Method::GET, &entry.url, done, |_| false)?;
        if response.status() != 206 {
            file.set_len(0)?;
            (done, *hash) = (0, Sha256::new());
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        while done < entry.size {
            let count = match body.read(&mut buffer) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                outcome => outcome,
            };
            let count = count.map_err(|error| Failure::Unreachable(format!("the download broke off: {error}")))?;
            file.write_all(&buffer[..count])?;
            hash.update(&buffer[..count]);
            done += count as u64;
            progress(done);
        }
        Ok(())
    }

    /// Follows redirects until one `suffices`. The token goes to the hub's own scheme, host and port, and nowhere else.
    fn follow(
        &self,
        method: Method,
        url: &str,
        from_byte: u64,
        suffices: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let (hub, mut url) = (origin(&self.repository)?, url.to_owned());
        for _ in 0..REDIRECTS {
            let here = origin(&url)?;
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| here == hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if from_byte > 0 {
                request = request.header("range", format!("bytes={from_byte}-"));
            }
            let request = request.body(()).map_err(|_| Failure::Wrong("HF_TOKEN is not a token".into()))?;
            let unreachable = |error| Failure::Unreachable(format!("{here} cannot be reached: {error}"));
            let response = self.agent.run(request).map_err(unreachable)?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(_) if suffices(&response) => return Ok(response),
                Some(path) if path.starts_with('/') => url = format!("{here}{path}"),
                Some(elsewhere) => url = elsewhere.into(),
                None => return judge(response, &here),
            }
        }
        Err(Failure::Wrong(format!("the hub redirects more than {REDIRECTS} times")))
    }
}

fn judge(response: Response<Body>, origin: &str) -> Result<Response<Body>, Failure> {
    Err(match (response.status().as_u16(), header(&response, "x-error-code")) {
        (200 | 206, _) => return Ok(response),
        (_, Some("GatedRepo")) => {
            Failure::Denied("it is gated: accept its terms on the hub, and set HF_TOKEN to a token of that account")
        }
        (401 | 403, _) => Failure::Denied("the hub has no such model, or it is private and needs a valid HF_TOKEN"),
        (404, code) => Failure::Absent { for_good: code == Some("EntryNotFound") },
        (408 | 429 | 500.., _) => Failure::Unreachable(format!("{origin} answers {}", response.status())),
        _ => Failure::Wrong(format!("{origin} answers {}", response.status())),
    })
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(url: &str) -> Result<String, Failure> {
    let uri = url.parse::<Uri>().ok();
    match uri.as_ref().and_then(|uri| uri.scheme_str().zip(uri.authority())) {
        Some((scheme @ ("http" | "https"), authority)) => Ok(format!("{scheme}://{authority}")),
        _ => Err(Failure::Wrong(format!("`{url}` is not an HTTP address"))),
    }
}
