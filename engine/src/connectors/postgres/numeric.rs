//! `numeric` in binary: a count, a weight, a sign and a scale, then digits in base 10,000.

use crate::value::number;

const NEGATIVE: u16 = 0x4000;
const SPECIAL: [(u16, &str); 3] = [(0xC000, "NaN"), (0xD000, "Infinity"), (0xF000, "-Infinity")];

/// Writes the text of a `Value::Decimal`, with its length in front. The server strips zero digits.
#[inline]
pub fn encode(text: &str, out: &mut Vec<u8>) {
    let (negative, whole, fraction) = number::split(text);
    let (whole, fraction) = (whole.as_bytes(), fraction.as_bytes());
    let mut header = |groups: usize, weight: usize, sign: u16| {
        out.extend_from_slice(&(8 + 2 * groups as u32).to_be_bytes());
        let fields =
            (groups as u64) << 48 | (weight as u64) << 32 | u64::from(sign) << 16 | fraction.len() as u64;
        out.extend_from_slice(&fields.to_be_bytes());
    };
    if !whole[0].is_ascii_digit() {
        return header(0, 0, SPECIAL.iter().find(|(_, name)| *name == text).unwrap_or(&SPECIAL[0]).0);
    }
    let whole_groups = whole.len().div_ceil(4);
    header(whole_groups + fraction.len().div_ceil(4), whole_groups - 1, if negative { NEGATIVE } else { 0 });
    let value = |digits: &[u8]| digits.iter().fold(0u16, |value, digit| value * 10 + u16::from(digit - b'0'));
    for digits in whole.rchunks(4).rev() {
        out.extend_from_slice(&value(digits).to_be_bytes());
    }
    for digits in fraction.chunks(4) {
        out.extend_from_slice(&(value(digits) * [0, 1000, 100, 10, 1][digits.len()]).to_be_bytes());
    }
}

/// Writes the text of a `Value::Decimal` over `text`.
pub fn decode(bytes: &[u8], text: &mut String) -> Option<()> {
    let (fields, _) = bytes.as_chunks::<2>();
    let ([_, weight, sign, scale], groups) = fields.split_first_chunk::<4>()?;
    let (weight, sign, scale) = (
        i32::from(i16::from_be_bytes(*weight)),
        u16::from_be_bytes(*sign),
        usize::from(u16::from_be_bytes(*scale)),
    );
    text.clear();
    if let Some((_, name)) = SPECIAL.iter().find(|(code, _)| *code == sign) {
        text.push_str(name);
        return Some(());
    }
    let digits = |index: i32| {
        let group = usize::try_from(index)
            .ok()
            .and_then(|index| groups.get(index))
            .map_or(0, |group| u16::from_be_bytes(*group));
        [group / 1000, group / 100 % 10, group / 10 % 10, group % 10]
            .map(|digit| char::from(b'0' + digit as u8))
    };
    if sign == NEGATIVE {
        text.push('-');
    }
    let start = text.len();
    text.extend((0..=weight).flat_map(digits).skip_while(|&digit| digit == '0'));
    if text.len() == start {
        text.push('0');
    }
    if scale > 0 {
        text.push('.');
        text.extend((weight + 1..).flat_map(digits).take(scale));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_digit_survives(text in r"-?(0|[1-9][0-9]{0,45})(\.[0-9]{1,30})?|NaN|-?Infinity") {
            let (mut bytes, mut decoded) = (Vec::new(), String::new());
            encode(&text, &mut bytes);
            decode(&bytes[4..], &mut decoded).unwrap();
            prop_assert_eq!(decoded, text);
        }
    }
}
