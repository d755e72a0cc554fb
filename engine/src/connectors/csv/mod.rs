//! Delimited text as a source. What a file leaves open is read from its content where that
//! decides it, and is otherwise an error that names the option. Nothing is guessed silently.

mod chunks;
mod files;
mod guess;
mod layout;
mod parse;
mod reader;
mod spelling;
mod tokenizer;

pub use reader::Reader;
