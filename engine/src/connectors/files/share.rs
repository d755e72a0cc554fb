//! A set of files that several workers read. These calls block.
//! All take the types from one survey of its first rows.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tideload_common::definition::{self, Format};

use super::find::{self, Found, without_unfinished};
use super::{Shelf, parquet, reader};
use crate::attempt::Attempt;
use crate::error::{Error, Result};
use crate::only_new::NewFiles;
use crate::source::{Shape, Source};

/// Of a bucket's files, the survey fetches only the first, until it has this much.
const SURVEYED_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Survey {
    Text(reader::Survey),
    Parquet(parquet::Survey),
}

/// A file's name, size and time of change.
pub type Listing = (String, u64, u64);

fn listing(file: &Found) -> Listing {
    (file.name.clone(), file.size, file.nanoseconds())
}

/// Up to `count` runs of the files, of about equal size. `None` unless there are several.
pub fn divide(
    shelf: &Shelf,
    pattern: String,
    from: &definition::Source,
    new_files: Option<&mut NewFiles>,
    count: usize,
    attempt: &Arc<Attempt>,
) -> Result<Option<(Vec<Vec<Listing>>, Survey)>> {
    let mut files = find::find(shelf, &pattern, from.format)?;
    if let Some(new_files) = new_files {
        files = new_files.pick(files)?;
    }
    let (total, mut before) = (files.iter().map(|file| u128::from(file.size)).sum::<u128>().max(1), 0);
    let mut lists = vec![Vec::new(); count];
    for file in &files {
        let middle = before + u128::from(file.size) / 2;
        lists[((middle * count as u128 / total) as usize).min(count - 1)].push(listing(file));
        before += u128::from(file.size);
    }
    lists.retain(|list| !list.is_empty());
    if lists.len() < 2 {
        return Ok(None);
    }
    let (all, mut fetched) = (files.len(), 0);
    files.retain(|file| {
        fetched += file.size;
        matches!(shelf, Shelf::Folder(_)) || fetched - file.size < SURVEYED_BYTES
    });
    let (is_all, shape) = (files.len() == all, super::shape(shelf, pattern, from));
    without_unfinished(&mut files, None)?;
    Ok(open(shape, files, from, None, attempt)?.map(|(_, mut survey)| {
        if let Survey::Text(survey) = &mut survey {
            survey.is_complete &= is_all;
        }
        (lists, survey)
    }))
}

/// Fails with a misfit unless the files are as they were listed, and fit the survey.
pub fn read_share(
    shelf: &Shelf,
    pattern: String,
    from: &definition::Source,
    (listed, survey): (&[Listing], &Survey),
    attempt: &Arc<Attempt>,
) -> Result<Box<dyn Source>> {
    let mut files = if listed.is_empty() { Vec::new() } else { find::find(shelf, &pattern, from.format)? };
    let wanted: std::collections::HashSet<_> = listed.iter().collect();
    files.retain(|file| wanted.contains(&listing(file)));
    without_unfinished(&mut files, None)?;
    let is_whole = files.len() == listed.len();
    match open(super::shape(shelf, pattern, from), files, from, Some(survey.clone()), attempt)? {
        Some((source, found)) if is_whole && found == *survey => Ok(source),
        _ => Err(Error::unavailable("the files are not as they were").misfit()),
    }
}

fn open(
    shape: Shape,
    mut files: Vec<Found>,
    from: &definition::Source,
    survey: Option<Survey>,
    attempt: &Arc<Attempt>,
) -> Result<Option<(Box<dyn Source>, Survey)>> {
    let is_parquet =
        matches!(survey, Some(Survey::Parquet(_))) || files.iter().any(|file| file.format == Format::Parquet);
    super::admit(&shape, &mut files, is_parquet, attempt)?;
    Ok(match survey {
        Some(Survey::Text(_)) if is_parquet => None,
        Some(Survey::Parquet(_)) | None if is_parquet => {
            let known =
                if let Some(Survey::Parquet(known)) = survey { known } else { parquet::Survey::default() };
            let reader = parquet::Reader::open(shape, files, known, attempt.clone())?;
            let survey = Survey::Parquet(reader.survey.clone());
            Some((Box::new(reader), survey))
        }
        _ => {
            let known = if let Some(Survey::Text(known)) = survey { Some(known) } else { None };
            reader::Reader::open(shape, files, from.clone(), None, known, attempt.clone())?.map(|reader| {
                let survey = Survey::Text(reader.survey());
                (Box::new(reader) as _, survey)
            })
        }
    })
}
