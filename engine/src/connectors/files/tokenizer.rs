//! Splits bytes into records and fields, as RFC 4180 does, with any of the three line endings. A
//! quote is special only at the start of a field.

use wide::u8x16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syntax {
    pub delimiter: u8,
    pub quote: u8,
    /// Spaces after a delimiter belong to it.
    pub spaced: bool,
}

/// A field's text, without its quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    start: u32,
    /// The top bit says that it was quoted.
    end: u32,
}

const QUOTED: u32 = 1 << 31;

impl Field {
    pub const NULL: Self = Self { start: 0, end: 0 };

    pub fn new(range: std::ops::Range<usize>, is_quoted: bool) -> Self {
        Self { start: range.start as u32, end: range.end as u32 | if is_quoted { QUOTED } else { 0 } }
    }

    #[inline]
    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..(self.end & !QUOTED) as usize
    }

    #[inline]
    pub fn is_quoted(self) -> bool {
        self.end & QUOTED != 0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its fields are `first..first + width`.
    pub first: u32,
    pub width: u32,
    pub start: u32,
    pub line: u64,
}

#[derive(Debug, Default)]
pub struct Tokens {
    pub records: Vec<Record>,
    pub fields: Vec<Field>,
    /// The fields that still hold doubled quotes.
    escaped: Vec<u32>,
    /// The lines of records that hold nothing but delimiters and spaces.
    pub blank: Vec<u64>,
    /// Where the first record that is not here starts, and its line.
    pub end: usize,
    pub next_line: u64,
    /// Why that record cannot be read, unless it is merely incomplete.
    pub fault: Option<&'static str>,
}

/// The positions of delimiters, quotes and line ends, found 64 bytes at a time.
struct Marks<'a> {
    data: &'a [u8],
    wanted: [u8x16; 4],
    base: usize,
    bits: u64,
}

impl<'a> Marks<'a> {
    fn new(data: &'a [u8], syntax: Syntax) -> Self {
        let mut marks = Self {
            data,
            wanted: [syntax.delimiter, syntax.quote, b'\n', b'\r'].map(u8x16::splat),
            base: 0,
            bits: 0,
        };
        marks.load();
        marks
    }

    #[inline]
    fn load(&mut self) {
        let rest = &self.data[self.base..];
        let mut padded = [0; 64];
        let block = rest.first_chunk::<64>().unwrap_or_else(|| {
            padded[..rest.len()].copy_from_slice(rest);
            &padded
        });
        let [a, b, c, d] = self.wanted;
        self.bits = block.as_chunks::<16>().0.iter().enumerate().fold(0, |bits, (n, bytes)| {
            let bytes = u8x16::from_array(*bytes);
            let found = bytes.simd_eq(a) | bytes.simd_eq(b) | bytes.simd_eq(c) | bytes.simd_eq(d);
            bits | u64::from(found.to_bitmask()) << (16 * n)
        });
    }

    /// The next mark, or the length of the data.
    #[inline(always)]
    fn next(&mut self) -> usize {
        while self.bits == 0 {
            if self.base + 64 >= self.data.len() {
                return self.data.len();
            }
            self.base += 64;
            self.load();
        }
        let at = self.base + self.bits.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        at
    }
}

impl Tokens {
    /// Reads the whole records of `data`, which starts at `line`. Unless `is_last`, more may follow.
    pub fn read(data: &[u8], syntax: Syntax, line: u64, is_last: bool) -> Self {
        let mut tokens = Self {
            fields: Vec::with_capacity(data.len().min(1 << 20) / 6),
            next_line: line,
            ..Self::default()
        };
        let mut marks = Marks::new(data, syntax);
        while tokens.end < data.len() {
            let (start, first) = (tokens.end as u32, tokens.fields.len());
            let Some((end, lines)) = tokens.record(&mut marks, syntax, is_last) else {
                tokens.fields.truncate(first);
                break;
            };
            let fields = &tokens.fields[first..];
            if fields.iter().all(|field| !field.is_quoted() && data[field.range()].trim_ascii().is_empty()) {
                tokens.fields.truncate(first);
                tokens.blank.push(tokens.next_line);
            } else {
                tokens.records.push(Record {
                    first: first as u32,
                    width: fields.len() as u32,
                    start,
                    line: tokens.next_line,
                });
            }
            (tokens.end, tokens.next_line) = (end, tokens.next_line + lines);
        }
        tokens
    }

    /// Reads one record's fields. Gives where it ends, and how many lines it has.
    #[inline(always)]
    fn record(&mut self, marks: &mut Marks, syntax: Syntax, is_last: bool) -> Option<(usize, u64)> {
        let (data, mut start, mut lines) = (marks.data, self.end, 1);
        loop {
            let mut at = marks.next();
            let mut field = Field { start: start as u32, end: at as u32 };
            if data.get(at) == Some(&syntax.quote) {
                if at == start {
                    (field, at) = self.quoted(marks, syntax.quote, start, is_last, &mut lines)?;
                } else {
                    while data.get(at) == Some(&syntax.quote) {
                        at = marks.next();
                    }
                    field.end = at as u32;
                }
            }
            self.fields.push(field);
            match data.get(at) {
                Some(&byte) if byte == syntax.delimiter => start = at + 1,
                Some(b'\n') => return Some((at + 1, lines)),
                Some(_) if data.get(at + 1) == Some(&b'\n') => return Some((marks.next() + 1, lines)),
                Some(_) => return (is_last || at + 1 < data.len()).then_some((at + 1, lines)),
                None => return is_last.then_some((at, lines)),
            }
            while syntax.spaced && data.get(start) == Some(&b' ') {
                start += 1;
            }
        }
    }

    /// Reads a field whose opening quote is at `start`. Gives it, and the mark after it.
    fn quoted(
        &mut self,
        marks: &mut Marks,
        quote: u8,
        start: usize,
        is_last: bool,
        lines: &mut u64,
    ) -> Option<(Field, usize)> {
        let data = marks.data;
        loop {
            let at = marks.next();
            match data.get(at) {
                None => {
                    self.fault = is_last.then_some("a quote opens here and never closes");
                    return None;
                }
                Some(&byte) if byte == quote => {
                    let next = marks.next();
                    let is_quote = data.get(next) == Some(&quote);
                    if is_quote && next == at + 1 {
                        let index = self.fields.len() as u32;
                        self.escaped.extend((self.escaped.last() != Some(&index)).then_some(index));
                    } else if is_quote || !data[at + 1..next].trim_ascii().is_empty() {
                        self.fault = Some("a quoted field goes on after its closing quote");
                        return None;
                    } else {
                        return Some((Field { start: start as u32 + 1, end: at as u32 | QUOTED }, next));
                    }
                }
                Some(b'\n') => *lines += 1,
                Some(b'\r') => *lines += u64::from(data.get(at + 1) != Some(&b'\n')),
                Some(_) => {}
            }
        }
    }

    /// Gives up the last `count` records, as if the data ended before them.
    pub fn give_back(&mut self, count: usize) {
        let kept = self.records.len().saturating_sub(count);
        if let Some(&record) = self.records.get(kept) {
            self.records.truncate(kept);
            self.fields.truncate(record.first as usize);
            self.blank.retain(|&line| line < record.line);
            (self.end, self.next_line) = (record.start as usize, record.line);
        }
    }

    /// Undoubles the quotes in place. What that frees becomes spaces, so that `data` stays valid text.
    pub fn unescape(&mut self, data: &mut [u8], quote: u8) {
        for index in std::mem::take(&mut self.escaped) {
            let Some(field) = self.fields.get_mut(index as usize) else { return };
            let text = &mut data[field.range()];
            let (mut from, mut to) = (0, 0);
            while from < text.len() {
                let end = memchr::memchr(quote, &text[from..]).map_or(text.len(), |at| from + at + 1);
                text.copy_within(from..end, to);
                (from, to) = (end + 1, to + end - from);
            }
            text[to..].fill(b' ');
            field.end = (field.start + to as u32) | QUOTED;
        }
    }

    pub fn fields_of(&self, record: &Record) -> &[Field] {
        &self.fields[record.first as usize..][..record.width as usize]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const COMMA: Syntax = Syntax { delimiter: b',', quote: b'"', spaced: false };

    /// Reads `text` in two pieces, as a file is read in chunks.
    fn read(text: &[u8], cut: usize) -> Vec<(u64, Vec<Vec<u8>>)> {
        let (mut records, mut start, mut line) = (Vec::new(), 0, 1);
        for (end, is_last) in [(cut, false), (text.len(), true)] {
            let mut data = text[start..end].to_vec();
            let mut tokens = Tokens::read(&data, COMMA, line, is_last);
            tokens.unescape(&mut data, COMMA.quote);
            let fields =
                |record| tokens.fields_of(record).iter().map(|field| data[field.range()].to_vec()).collect();
            records.extend(tokens.records.iter().map(|record| (record.line, fields(record))));
            (start, line) = (start + tokens.end, tokens.next_line);
        }
        records
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_written_is_read_wherever_a_chunk_ends(
            rows in prop::collection::vec(prop::collection::vec("[a\",\r\né ]{0,12}", 1..5), 1..8),
            ending in "\r\n|\n|\r",
        ) {
            let field = |text: &String| if text.trim().is_empty() || text.contains(['"', ',', '\r', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.clone() };
            let text = rows.iter().map(|row| row.iter().map(field).collect::<Vec<_>>().join(",")).collect::<Vec<_>>().join(&ending);
            let whole = read(text.as_bytes(), 0);
            let expected: Vec<Vec<&[u8]>> = rows.iter().map(|row| row.iter().map(String::as_bytes).collect()).collect();
            prop_assert_eq!(whole.iter().map(|(_, fields)| fields.clone()).collect::<Vec<_>>(), expected);
            for cut in 0..=text.len() {
                prop_assert_eq!(&read(text.as_bytes(), cut), &whole);
            }
        }

        #[test]
        fn any_bytes_read_the_same_wherever_a_chunk_ends(text in "[a\",\r\n ]{0,150}") {
            let whole = read(text.as_bytes(), 0);
            for cut in 0..=text.len() {
                prop_assert_eq!(&read(text.as_bytes(), cut), &whole);
            }
        }
    }
}
