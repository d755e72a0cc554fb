//! A cron expression as a sentence.

const WEEKDAYS: [&str; 8] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const MONTHS: [&str; 13] = [
    "",
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// The values that `*/step` stands for, unless they are evenly spaced.
fn uneven(step: &str, unit: &str) -> Option<String> {
    let (all, step) = (
        match unit {
            "hour" => 0..24,
            "day" => 1..32,
            "month" => 1..13,
            _ => 0..60,
        },
        step.parse().ok()?,
    );
    (step > 0 && all.len() % step > 0)
        .then(|| all.step_by(step).map(|value| value.to_string()).collect::<Vec<_>>().join(", "))
}

/// A field's values, by their `names` where it has any.
fn listed(field: &str, unit: &str, names: &[&str]) -> String {
    let one = |value: &str| {
        let by_name = || names.iter().find(|name| name.to_lowercase().starts_with(&value.to_lowercase()));
        (*value.parse().ok().map_or_else(by_name, |number: usize| names.get(number)).unwrap_or(&value))
            .to_owned()
    };
    let range = |range: &str| range.split('-').map(one).collect::<Vec<_>>().join(" to ");
    let part = |part: &str| match part.split_once('/') {
        // The count starts anew in each larger unit.
        Some(("*", step)) if let Some(values) = uneven(step, unit) => format!("{unit} {values}"),
        Some(("*", step)) => format!("every {step} {unit}s"),
        Some((from, step)) => format!("every {step} {unit}s from {}", range(from)),
        None if names.is_empty() && field.starts_with(part) => format!("{unit} {}", range(part)),
        None => range(part),
    };
    field.split(',').map(part).collect::<Vec<_>>().join(", ")
}

pub fn in_words(expression: &str) -> String {
    let [second, minute, hour, day, month, weekday] = super::fields(expression)[..] else {
        return expression.to_owned();
    };
    let is_any = |field: &str| matches!(field, "*" | "?");
    let phrase = |lead: &str, field: &str, unit, names| match listed(field, unit, names) {
        _ if is_any(field) => None,
        words if words.starts_with("every") => Some(words),
        words => Some(format!("{lead} {words}")),
    };
    let hours: Result<Vec<u8>, _> = hour.split(',').map(str::parse).collect();
    let is_on_the_clock = second.parse::<u8>().is_ok() && minute.parse::<u8>().is_ok() && hours.is_ok();
    let mut phrases = Vec::new();
    if is_on_the_clock {
        let seconds = if second == "0" { String::new() } else { format!(":{second:0>2}") };
        let times: Vec<_> = hour.split(',').map(|hour| format!("{hour:0>2}:{minute:0>2}{seconds}")).collect();
        phrases.push(format!("at {}", times.join(" and ")));
    } else {
        // The first that is `*` says how often. Larger ones then go without saying.
        for (field, unit) in [(second, "second"), (minute, "minute"), (hour, "hour")]
            .into_iter()
            .skip(usize::from(second == "0"))
        {
            let is_told = phrases.iter().any(|phrase: &String| phrase.starts_with("every"));
            phrases.extend(
                phrase(if is_told { "in" } else { "at" }, field, unit, &[])
                    .or((!is_told).then(|| format!("every {unit}"))),
            );
        }
    }
    let days: Vec<_> = [
        phrase("on", day, "day", &[]).map(|days| format!("{days} of the month")),
        phrase(
            "on",
            &super::weekday_names(weekday).filter(|_| weekday.contains('/')).unwrap_or(weekday.to_owned()),
            "day",
            &WEEKDAYS,
        ),
    ]
    .into_iter()
    .flatten()
    .collect();
    match days.join(if day.starts_with('*') || weekday.starts_with('*') { " if that is " } else { " and " }) {
        days if days.is_empty() => phrases.extend(is_on_the_clock.then(|| "every day".to_owned())),
        days => phrases.push(days),
    }
    phrases.extend(phrase("in", month, "month", &MONTHS));
    let sentence = phrases.join(", ");
    sentence[..1].to_uppercase() + &sentence[1..]
}

#[cfg(test)]
mod tests {
    #[test]
    fn schedules_read_as_sentences() {
        for (cron, words) in [
            ("0 2 * * *", "At 02:00, every day"),
            ("*/15 * * * *", "Every 15 minutes"),
            ("*/45 * * * *", "At minute 0, 45, every hour"),
            ("@hourly", "At minute 0, every hour"),
            ("* * * * * *", "Every second"),
            ("30 6,18 * * 1-5", "At 06:30 and 18:30, on Monday to Friday"),
            ("*/5 9-17 * jan,7 sat", "Every 5 minutes, in hour 9 to 17, on Saturday, in January, July"),
            ("0 0 1,15 * 0", "At 00:00, on day 1, 15 of the month and on Sunday"),
        ] {
            assert_eq!(super::in_words(cron), words);
        }
    }
}
