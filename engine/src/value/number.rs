//! Numbers as text. Nothing here passes a decimal through a float or rounds one.

use std::fmt::LowerExp;
use std::iter::repeat_n;
use std::str::FromStr;

/// The most digits before and after the point, as in PostgreSQL.
const MAX_WHOLE_DIGITS: usize = 131_072;
const MAX_FRACTION_DIGITS: usize = 16_383;

/// Reads an integer written the one plain way: no `+`, no leading zero, no `-0`.
#[inline(always)]
pub fn canonical_integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    match digits {
        [] => None,
        [b'0', ..] => (text.len() == 1).then_some(0),
        _ if digits.len() > 18 => text.parse().ok().filter(|_| digits[0] != b'+'),
        _ => {
            let mut value = 0;
            for digit in digits.iter().map(|digit| digit.wrapping_sub(b'0')) {
                if digit > 9 {
                    return None;
                }
                value = value * 10 + i64::from(digit);
            }
            Some(if digits.len() < text.len() { -value } else { value })
        }
    }
}

/// Whether `text` is a decimal written the one plain way: `0`, `-12`, `0.50`.
#[inline]
pub fn is_canonical(text: &str) -> bool {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let whole = digits.iter().take_while(|digit| digit.is_ascii_digit()).count();
    let fraction_is_fine = match &digits[whole..] {
        [] => true,
        [b'.', fraction @ ..] => {
            (1..=MAX_FRACTION_DIGITS).contains(&fraction.len()) && fraction.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    };
    fraction_is_fine && (whole == 1 || (2..=MAX_WHOLE_DIGITS).contains(&whole) && digits[0] != b'0')
}

/// A canonical decimal's sign, and its digits before and after the point.
#[inline]
pub fn split(text: &str) -> (bool, &str, &str) {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let point = digits.bytes().position(|byte| byte == b'.');
    let (whole, fraction) = point.map_or((digits, ""), |point| (&digits[..point], &digits[point + 1..]));
    (digits.len() < text.len(), whole, fraction)
}

/// A canonical decimal without the zeros that end its fraction.
pub fn shortest(text: &str) -> &str {
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
}

/// Rewrites `+007.50`, `.5`, `1e-3` or `inf` in the form of `Value::Decimal`.
pub fn canonical(text: &str) -> Option<String> {
    let sign = if text.starts_with('-') { "-" } else { "" };
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if text.eq_ignore_ascii_case("nan") {
        return Some("NaN".to_owned());
    }
    if unsigned.eq_ignore_ascii_case("inf") || unsigned.eq_ignore_ascii_case("infinity") {
        return Some(format!("{sign}Infinity"));
    }
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let point = whole.len() as isize + isize::from(exponent.parse::<i16>().ok()?);
    let count = (whole.len() + fraction.len()) as isize;
    if count == 0 || !whole.bytes().chain(fraction.bytes()).all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let zeros = |count: isize| repeat_n('0', count.max(0) as usize);
    let digits: String =
        zeros(-point).chain(whole.chars()).chain(fraction.chars()).chain(zeros(point - count)).collect();
    let (whole, fraction) = digits.split_at(point.max(0) as usize);
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{whole}{point}{fraction}")).filter(|text| is_canonical(text))
}

/// Whether a `Value::Decimal` fits a precision and scale without rounding.
#[inline]
pub fn fits(text: &str, precision: u16, scale: i16) -> bool {
    let (_, whole, fraction) = split(text);
    let (precision, scale) = (i64::from(precision), i64::from(scale));
    if !whole.starts_with(|c: char| c.is_ascii_digit()) {
        return text == "NaN";
    }
    let zeros =
        |digits: &mut dyn Iterator<Item = u8>| digits.take_while(|&digit| digit == b'0').count() as i64;
    if fraction.len() as i64 <= scale && whole.len() as i64 <= precision - scale {
        return true;
    }
    let digits = || whole.bytes().chain(fraction.bytes());
    let leading = zeros(&mut digits());
    let before_point = whole.len() as i64 - leading;
    let after_point = fraction.len() as i64 - zeros(&mut digits().rev());
    leading == (whole.len() + fraction.len()) as i64
        || (after_point <= scale && before_point <= precision - scale)
}

/// A `Value::Decimal` as an integer, if it is a whole number in range.
pub fn whole_number(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    whole.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

/// A `Value::Decimal` as a float, if the float prints as the same digits. `safe_digits` is how
/// many the type always keeps.
pub fn exact_float<F: FromStr + LowerExp + Copy + Into<f64>>(text: &str, safe_digits: usize) -> Option<F> {
    let float: F = text.parse().ok()?;
    if text.len() <= safe_digits + 1 && text.contains('.') || !text.ends_with(|c: char| c.is_ascii_digit()) {
        return Some(float);
    }
    let significant = |text: &str| {
        let digits: String = text.chars().take_while(|&c| c != 'e').filter(char::is_ascii_digit).collect();
        digits.trim_matches('0').to_owned()
    };
    let digits = significant(text);
    let precision = digits.len().saturating_sub(1);
    let same = |printed: String| significant(&printed) == digits;
    (float.into().is_finite() && (same(format!("{float:e}")) || same(format!("{float:.precision$e}"))))
        .then_some(float)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_becomes_the_plain_one() {
        for (text, plain) in [
            ("+007.50", "7.50"),
            (".5", "0.5"),
            ("5.", "5"),
            ("-1.5E-3", "-0.0015"),
            ("12e3", "12000"),
            ("-inf", "-Infinity"),
        ] {
            assert_eq!(canonical(text).as_deref(), Some(plain));
        }
        for text in ["", "-", ".", "e5", "1e", "1,5", "1.2.3", "--1", "1e99999", "٣"] {
            assert_eq!(canonical(text), None, "{text}");
        }
    }

    #[test]
    fn a_decimal_fits_only_without_rounding() {
        for (text, precision, scale) in [
            ("999.99", 5, 2),
            ("1.500", 5, 2),
            ("0.05", 2, 2),
            ("0.001", 1, 3),
            ("1200", 2, -2),
            ("0", 1, 1),
            ("NaN", 3, 1),
        ] {
            assert!(fits(text, precision, scale), "{text}");
        }
        for (text, precision, scale) in
            [("1000", 5, 2), ("1.005", 5, 2), ("0.01", 1, 3), ("1210", 3, -2), ("Infinity", 30, 2)]
        {
            assert!(!fits(text, precision, scale), "{text}");
        }
    }

    #[test]
    fn a_float_takes_only_what_it_gives_back() {
        assert_eq!(exact_float("0.10000000000000001", 15), Some(0.1));
        assert_eq!(exact_float("0.30000000000000004", 15), Some(0.1 + 0.2));
        assert_eq!(exact_float::<f64>("9007199254740993", 15), None);
        assert_eq!(exact_float::<f64>("98765432109876543210.123", 15), None);
        assert_eq!(exact_float::<f32>("16777217", 6), None);
        assert_eq!(exact_float::<f32>(&canonical("1e-60").unwrap(), 6), None);
        assert_eq!(exact_float::<f32>(&canonical("1e60").unwrap(), 6), None);
    }
}
