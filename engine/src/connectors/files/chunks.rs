//! A file as a series of chunks, each of whole records.

use std::io::Read;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use tideload_common::definition::Format;

use super::find::Found;
use super::tokenizer::{Field, Record, Syntax, Tokens};
use crate::batch::{check_row_size, place};
use crate::error::{Error, Result};

pub struct Chunks {
    reader: Box<dyn Read + Send>,
    found: Found,
    /// The file's number, for places.
    file: usize,
    step: usize,
    /// What has been read and not yet handed on, and its first line.
    pending: Vec<u8>,
    line: u64,
    has_ended: bool,
}

pub struct Chunk {
    pub file: usize,
    pub tokens: Tokens,
    pub data: Vec<u8>,
}

/// A chunk that is known to be text.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    text: &'a str,
    pub tokens: &'a Tokens,
}

impl Chunks {
    /// Takes about `step` bytes at a time.
    pub fn open(
        found: &Found,
        file: usize,
        encoding: Option<&'static Encoding>,
        step: usize,
    ) -> Result<Self> {
        // UTF-8 passes through unchecked, so that a wrong byte is an error with its line and not U+FFFD.
        let encoding = encoding.filter(|&encoding| encoding != encoding_rs::UTF_8);
        let reader = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(found.open()?);
        let mut chunks = Self {
            reader: Box::new(reader),
            found: found.clone(),
            file,
            step,
            pending: Vec::new(),
            line: 1,
            has_ended: false,
        };
        chunks.fill()?;
        Ok(chunks)
    }

    /// Reads a step's worth, or as much again as is pending if one record needs that.
    pub fn fill(&mut self) -> Result<()> {
        self.found.large_rows.admit(self.pending.len());
        let more = self.step.max(self.pending.len());
        self.pending.reserve(more.min(self.found.size as usize + 64));
        let read = self.reader.by_ref().take(more as u64).read_to_end(&mut self.pending);
        self.has_ended = read.map_err(|error| self.found.unreadable(error))? < more;
        if self.has_ended { self.found.check_unchanged() } else { Ok(()) }
    }

    pub fn is_spent(&self) -> bool {
        self.has_ended && self.pending.is_empty()
    }

    /// Takes the next `count` bytes.
    pub fn take(&mut self, count: usize) -> Vec<u8> {
        let rest = self.pending.split_off(count);
        std::mem::replace(&mut self.pending, rest)
    }

    /// The bytes that come next, and whether they are the last.
    pub fn peek(&self) -> (&[u8], bool) {
        (&self.pending, self.has_ended)
    }

    /// Passes over lines, whatever they hold.
    pub fn skip_lines(&mut self, mut count: u64) -> Result<()> {
        let mut start = 0;
        while count > 0 {
            let rest = &self.pending[start..];
            match memchr::memchr2(b'\n', b'\r', rest).filter(|&end| self.has_ended || end + 1 < rest.len()) {
                Some(end) => start += end + if rest[end..].starts_with(b"\r\n") { 2 } else { 1 },
                None if self.has_ended => start = self.pending.len(),
                None => {
                    check_row_size(rest.len()).map_err(|error| error.at(place(self.file, self.line)))?;
                    self.pending.drain(..std::mem::take(&mut start));
                    self.fill()?;
                    continue;
                }
            }
            (count, self.line) =
                (if start == self.pending.len() && self.has_ended { 0 } else { count - 1 }, self.line + 1);
        }
        self.pending.drain(..start);
        Ok(())
    }

    /// The next records, never the file's last `footer`.
    pub fn next(&mut self, syntax: Syntax, footer: usize) -> Result<Option<Chunk>> {
        loop {
            if !self.has_ended && self.pending.len() < self.step / 2 {
                self.fill()?;
            }
            let mut tokens = Tokens::read(&self.pending, syntax, self.line, self.has_ended);
            let at = place(self.file, tokens.next_line);
            let fault = tokens.fault.map(|fault| Error::bad_row(fault).at(at).help("inside quotes, a quote is written twice; if this file quotes with another character, set `from.quote`"));
            tokens.give_back(footer);
            if tokens.records.is_empty() && tokens.blank.is_empty() {
                match fault {
                    Some(fault) => return Err(fault),
                    None if self.has_ended => return Ok(None),
                    None => check_row_size(self.pending.len())
                        .map_err(|error| error.at(at).help("perhaps a quote opens here and never closes"))?,
                }
                self.fill()?;
                continue;
            }
            let mut data = self.take(tokens.end);
            if self.found.format == Format::Xlsx {
                super::workbook::restore_breaks(&mut data);
            }
            self.line = tokens.next_line;
            tokens.unescape(&mut data, syntax.quote);
            return Ok(Some(Chunk { file: self.file, tokens, data }));
        }
    }
}

pub fn not_utf8(byte: u8, place: i64) -> Error {
    Error::bad_row(format!("the byte 0x{byte:02X} is not UTF-8"))
        .at(place)
        .help("set `from.encoding` to what the file was saved in, such as windows-1252")
}

impl Chunk {
    pub fn cells(&self) -> Result<Cells<'_>> {
        let text = simdutf8::compat::from_utf8(&self.data).map_err(|error| {
            let record = self
                .tokens
                .records
                .iter()
                .take_while(|record| record.start as usize <= error.valid_up_to())
                .last();
            not_utf8(self.data[error.valid_up_to()], place(self.file, record.map_or(1, |record| record.line)))
        })?;
        Ok(Cells { text, tokens: &self.tokens })
    }
}

impl<'a> Cells<'a> {
    #[inline]
    pub fn text(&self, field: Field) -> &'a str {
        &self.text[field.range()]
    }

    /// `None` where the record has no such field.
    #[inline]
    pub fn field(&self, record: &Record, field: Option<usize>) -> Option<Field> {
        field
            .filter(|&field| field < record.width as usize)
            .map(|field| self.tokens.fields[record.first as usize + field])
    }

    pub fn texts(self, record: &Record) -> impl Iterator<Item = &'a str> + use<'a> {
        self.tokens.fields_of(record).iter().map(move |&field| self.text(field))
    }
}
