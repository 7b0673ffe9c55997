//! Input handling shared by manifests, settings and catalogs: text encodings, name suggestions and unit checks.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use berth_api::{quantity::Quantity, resources::Resource};

/// A stream larger than this is buffered in a temporary file, so that an unbounded one cannot exhaust memory.
const SPOOL_BYTES: usize = 32 << 20;

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte-order mark. Invalid bytes are replaced, so that a
/// comment in a legacy encoding is accepted.
pub fn read_text(input: impl Read, limit: u64) -> io::Result<String> {
    let mut spool = tempfile::spooled_tempfile(SPOOL_BYTES);
    let size = io::copy(&mut BufReader::with_capacity(64 << 10, input.take(limit + 1)), &mut spool)?;
    spool.rewind()?;
    read_sized(spool, size, limit)
}

/// Like [`read_text`], for the file at `path`. The size of a regular file is checked before it is read.
pub fn read_file(path: &Path, limit: u64) -> io::Result<String> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() { read_sized(file, metadata.len(), limit) } else { read_text(file, limit) }
}

fn read_sized(input: impl Read, size: u64, limit: u64) -> io::Result<String> {
    let check = |size: u64| {
        let too_large =
            || io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {} MiB", limit >> 20));
        if size > limit { Err(too_large()) } else { Ok(size as usize) }
    };
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(check(size)?)?;
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    check(decoder.take(limit + 1).read_to_end(&mut bytes)? as u64)?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// As in YAML 1.1, which kubectl and Helm read.
pub fn parse_boolean(text: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    [(["true", "yes", "on", "y"], true), (["false", "no", "off", "n"], false)]
        .into_iter()
        .find_map(|(words, value)| is_one_of(words).then_some(value))
}

/// Makes `hourly_cost`, `hourly-cost` and `HourlyCost` equal.
pub fn normalize_name(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Returns the name in `known` that `word` is most likely a misspelling of.
pub fn suggest_name<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let word = word.chars().take(100).collect::<String>().to_lowercase();
    let distances = known.into_iter().map(|known| (strsim::osa_distance(&word, &known.to_lowercase()), known));
    distances.filter(|(distance, known)| *distance <= (known.len() / 3).min(2)).min().map(|(_, known)| known)
}

/// Returns an error message if `text` is a valid quantity, but its unit or the name of `resource` is likely a mistake.
pub fn check_quantity_unit(resource: &Resource, text: &str) -> Option<String> {
    const STANDARD: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
    let amount = text.parse::<Quantity>().ok().filter(|amount| !amount.is_zero())?;
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let (name, unit) = (resource.name(), &text.trim()[number.len()..]);
    match resource {
        Resource::Cpu => unit.starts_with(['K', 'M', 'G', 'T']).then(|| {
            format!("cpu {text:?} has a unit of memory; CPU is in cores, as in 2, or thousandths, as in 500m")
        }),
        // The API server itself writes 1.2Gi as 1288490188800m, so only the magnitude identifies a mistake.
        Resource::Memory | Resource::EphemeralStorage => {
            (matches!(unit, "m" | "") && amount < Quantity::from_units(100_000)).then(|| {
                let bytes = amount.milli() as f64 / 1e3;
                format!("{name} {text:?} means {bytes} bytes; did you mean {number}Mi or {number}Gi?")
            })
        }
        _ if resource.is_huge_pages() || resource.is_limit_only() => None,
        _ if name.contains('/') => {
            (!amount.milli().is_multiple_of(1000)).then(|| format!("{name} must be a whole number, not {text:?}"))
        }
        _ => Some(match suggest_name(name, STANDARD) {
            Some(suggestion) => format!("unknown resource {name:?}; did you mean {suggestion:?}?"),
            None => format!("unknown resource {name:?}; use {}, or one like nvidia.com/gpu", STANDARD.join(", ")),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unbounded_input_is_rejected_at_the_limit() {
        assert_eq!(read_text(io::repeat(b'a').take(1 << 20), 1 << 20).unwrap().len(), 1 << 20);
        assert_eq!(read_text(io::repeat(b'a'), 1 << 20).unwrap_err().to_string(), "it is larger than 1 MiB");
        assert_eq!(read_file(Path::new("/dev/zero"), 40 << 20).unwrap_err().to_string(), "it is larger than 40 MiB");
    }

    #[test]
    fn a_stream_larger_than_the_spool_is_read_completely() {
        let text = format!("first{}last", " ".repeat(SPOOL_BYTES));
        assert!(read_text(text.as_bytes(), 40 << 20).unwrap() == text);
    }
}
