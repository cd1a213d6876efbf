//! Line information, with which profilers and debuggers show the user's source.

use super::Printer;
use crate::SourceLine;

impl Printer<'_> {
    /// An instruction with no line of its own counts towards the one before.
    pub(super) fn locate(&mut self, source: SourceLine) {
        if source != self.source && source.line != 0 && (source.file as usize) < self.kernel.files.len() {
            self.append(format_args!(".loc {} {} 0\n", source.file + 1, source.line));
            self.source = source;
        }
    }

    pub(super) fn files(&self) -> String {
        // The assembler takes only ASCII, and has no escapes.
        let legal = |letter| if matches!(letter, ' '..='~') && !matches!(letter, '"' | '\\') { letter } else { '?' };
        let entry = |(number, name): (u32, &String)| {
            format!(".file {number} \"{}\"\n", name.chars().map(legal).collect::<String>())
        };
        if self.source.line == 0 { String::new() } else { (1..).zip(&self.kernel.files).map(entry).collect() }
    }
}
