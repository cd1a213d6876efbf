//! Mistakes in a kernel, and how they are shown.

use std::fmt;
use std::ops::{Deref, Range};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

/// Why a kernel does not compile. It prints with the source line, a caret, the remedy and the calls that led there.
#[derive(Clone, Debug)]
pub struct Diagnostic(Box<Report>);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    pub kind: ErrorKind,
    pub cause: String,
    pub remedy: Option<String>,
    /// The mistake, then each call that led to it, out to the kernel. Empty if no line of source is at fault.
    pub sites: Vec<Site>,
    /// Whether the function that the error is leaving has added its site.
    located: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    Invalid,
    /// It may be good Triton, but smalti cannot compile it.
    Unsupported,
    /// A `static_assert` failed, which tells an autotuner to skip the configuration.
    StaticAssertion,
    /// The kernel is past one of the stated limits.
    Limit,
}

/// A stretch of one line of source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    pub file: String,
    /// Counts from 1.
    pub line: u32,
    pub text: String,
    /// The bytes of `text` that the caret marks.
    pub span: Range<usize>,
}

impl Diagnostic {
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Box::new(Report { kind, cause: cause.into(), remedy: None, sites: Vec::new(), located: false }))
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, cause)
    }

    pub(crate) fn unsupported(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, format!("{what} is not supported"))
    }

    pub(crate) fn limit(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Limit, cause)
    }

    pub(crate) fn help(mut self, remedy: impl Into<String>) -> Self {
        self.0.remedy = Some(remedy.into());
        self
    }

    /// Adds the next site outward.
    pub(crate) fn at(mut self, site: Site) -> Self {
        self.0.sites.push(site);
        self.0.located = true;
        self
    }

    /// Adds a site, unless an inner expression of the same function has.
    pub(crate) fn in_frame(self, site: impl FnOnce() -> Site) -> Self {
        if self.located { self } else { self.at(site()) }
    }

    /// Lets the caller add its site.
    pub(crate) fn leave_frame(mut self) -> Self {
        self.0.located = false;
        self
    }
}

impl Deref for Diagnostic {
    type Target = Report;

    fn deref(&self) -> &Report {
        &self.0
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// Runaway recursion repeats one call many times; the two ends of the chain say it all.
        const CALLS_AT_EACH_END: usize = 4;
        fn snippet(site: &Site) -> Snippet<'_, annotate_snippets::Annotation<'_>> {
            let caret = AnnotationKind::Primary.span(site.span.clone());
            Snippet::source(&site.text).path(&site.file).line_start(site.line as usize).annotation(caret)
        }
        let mistake = Group::with_title(Level::ERROR.primary_title(&self.cause))
            .elements(self.sites.first().map(snippet))
            .elements(self.remedy.iter().map(|remedy| Level::HELP.message(remedy)));
        let calls = (self.sites.iter().enumerate().skip(1))
            .filter(|&(depth, _)| depth <= CALLS_AT_EACH_END || depth + CALLS_AT_EACH_END >= self.sites.len())
            .map(|(_, site)| Level::NOTE.secondary_title("called from here").element(snippet(site)));
        let groups: Vec<_> = std::iter::once(mistake).chain(calls).collect();
        f.write_str(&Renderer::plain().render(&groups))
    }
}

impl std::error::Error for Diagnostic {}

pub(crate) type Result<T, E = Diagnostic> = std::result::Result<T, E>;

/// Returns an `Invalid` diagnostic with a formatted cause, and a remedy after `; help`.
macro_rules! bail {
    ($cause:literal $(, $arg:expr)* $(; help $($remedy:tt)+)?) => {
        return Err($crate::Diagnostic::invalid(format!($cause $(, $arg)*))$(.help(format!($($remedy)+)))?)
    };
}
pub(crate) use bail;
