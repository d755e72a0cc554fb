//! Parquet. A decimal with no stated precision, or with more than 38 digits, is text.

use std::fs::File;
use std::io;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int16Type, Int32Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{ArrayRef, PrimitiveArray, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ArrowWriter;
use parquet::basic;
use parquet::file::properties::WriterProperties;
use tideload_common::definition::Compression;

use super::writer::Encoder;
use crate::batch::Rows;
use crate::column::{Column, Kind};
use crate::error::{Error, Result};
use crate::value::Value;

/// A row group is held in memory until it has this many bytes.
const GROUP_BYTES: usize = 64 << 20;

struct Parquet {
    writer: ArrowWriter<File>,
    schema: SchemaRef,
}

pub fn encoder(file: File, columns: &[Column], compression: Option<Compression>) -> Result<Box<dyn Encoder>> {
    let compression = match compression.unwrap_or(Compression::Snappy) {
        Compression::None => basic::Compression::UNCOMPRESSED,
        Compression::Gzip => basic::Compression::GZIP(Default::default()),
        Compression::Zstd => basic::Compression::ZSTD(Default::default()),
        Compression::Snappy => basic::Compression::SNAPPY,
    };
    let fields = columns.iter().map(|column| Field::new(&column.name, type_of(column.kind), true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let properties = WriterProperties::builder().set_compression(compression).build();
    let writer = ArrowWriter::try_new(file, schema.clone(), Some(properties)).map_err(Error::internal)?;
    Ok(Box::new(Parquet { writer, schema }))
}

fn type_of(kind: Kind) -> DataType {
    match kind {
        Kind::Boolean => DataType::Boolean,
        Kind::Integer(16) => DataType::Int16,
        Kind::Integer(32) => DataType::Int32,
        Kind::Integer(_) => DataType::Int64,
        Kind::Real => DataType::Float32,
        Kind::Double => DataType::Float64,
        Kind::Decimal(Some((precision @ ..=38, scale @ 0..))) if scale as u16 <= precision => {
            DataType::Decimal128(precision as u8, scale as i8)
        }
        Kind::Decimal(_) | Kind::Text(_) | Kind::Other => DataType::Utf8,
        Kind::Bytes | Kind::Any => DataType::Binary,
        Kind::Date => DataType::Date32,
        Kind::Time(_) => DataType::Time64(TimeUnit::Microsecond),
        Kind::Timestamp(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
        Kind::Instant(_) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
    }
}

/// A decimal that fits its type, in units of its last digit.
fn unscaled(text: &str, scale: i8) -> Option<i128> {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut digits =
        whole.bytes().chain(fraction.bytes().chain(std::iter::repeat(b'0')).take(scale as usize));
    let units = digits
        .try_fold(0, |units, digit| digit.is_ascii_digit().then(|| units * 10 + i128::from(digit - b'0')))?;
    Some(if unsigned.len() < text.len() { -units } else { units })
}

fn convert(array: &ArrayRef, field: &Field, rows: &Rows) -> Result<ArrayRef> {
    Ok(match *field.data_type() {
        DataType::Int16 => {
            Arc::new(array.as_primitive::<Int64Type>().unary::<_, Int16Type>(|value| value as i16))
        }
        DataType::Int32 => {
            Arc::new(array.as_primitive::<Int64Type>().unary::<_, Int32Type>(|value| value as i32))
        }
        DataType::Timestamp(_, ref zone) => {
            Arc::new(array.as_primitive::<TimestampMicrosecondType>().clone().with_timezone_opt(zone.clone()))
        }
        DataType::Decimal128(precision, scale) => {
            let units = |(text, &place): (Option<&str>, &i64)| {
                let misfit = |text| {
                    Error::bad_row(format!(
                        "{} is not a decimal that Parquet holds",
                        Value::Text(text).shown()
                    ))
                    .at(place)
                    .in_column(field.name())
                };
                text.map_or(Ok(0), |text| unscaled(text, scale).ok_or_else(|| misfit(text)))
            };
            let units = array
                .as_string::<i32>()
                .iter()
                .zip(rows.places.values())
                .map(units)
                .collect::<Result<Vec<_>>>()?;
            Arc::new(
                PrimitiveArray::<Decimal128Type>::new(units.into(), array.nulls().cloned())
                    .with_precision_and_scale(precision, scale)?,
            )
        }
        _ => array.clone(),
    })
}

impl Encoder for Parquet {
    fn encode(&mut self, rows: &Rows) -> io::Result<Result<()>> {
        let arrays =
            rows.columns.iter().zip(self.schema.fields()).map(|(array, field)| convert(array, field, rows));
        match arrays
            .collect::<Result<_>>()
            .and_then(|arrays| Ok(RecordBatch::try_new(self.schema.clone(), arrays)?))
        {
            Ok(batch) => self.writer.write(&batch)?,
            Err(error) => return Ok(Err(error)),
        }
        if self.writer.memory_size() > GROUP_BYTES {
            self.writer.flush()?;
        }
        Ok(Ok(()))
    }

    fn finish(self: Box<Self>) -> io::Result<File> {
        Ok(self.writer.into_inner()?)
    }
}
