//! Parses catalog CSV files, including spreadsheet exports.

use std::{
    collections::HashMap,
    io::{self, Read},
};

use csv::{Reader, ReaderBuilder, StringRecord};

use super::InstanceTypeSpec;
use berth_api::{node::Arch, price::Price};
use berth_config::input::{normalize_name, read_text};

const COLUMNS: [&str; 10] = [
    "instance_type",
    "arch",
    "vcpus",
    "memory_mib",
    "nvidia_gpus",
    "gpu_model",
    "max_pods",
    "allocatable_cpu_milli",
    "allocatable_memory_mib",
    "usd_per_hour",
];
/// The number of leading rows that are searched for the header, which may follow a title.
const MAX_HEADER_ROWS: usize = 20;
/// Fifty times the built-in catalog.
const MAX_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error("its header lacks {}", .0.join(", "))]
    Columns(Vec<&'static str>),
    #[error("line {line}: {problem}")]
    Row { line: u64, problem: String },
    #[error("it lists no instance type")]
    Empty,
}

pub fn read(file: impl Read) -> Result<Vec<InstanceTypeSpec>, CatalogError> {
    let text = read_text(file, MAX_BYTES)?;
    let header = Header::find(&text)?;
    let (mut specs, mut positions) = (Vec::new(), HashMap::new());
    let (mut reader, mut record) = (build_reader(&text, header.delimiter), StringRecord::new());
    reader.records().nth(header.row);
    while reader.read_record(&mut record)? {
        if record.iter().all(is_blank) || record == header.names {
            continue;
        }
        let build_row_error =
            |problem| CatalogError::Row { line: record.position().map_or(0, csv::Position::line), problem };
        let spec = header.parse_record(&record).map_err(build_row_error)?;
        match specs.get(*positions.entry(spec.instance_type.clone()).or_insert(specs.len())) {
            None => specs.push(spec),
            Some(earlier) if *earlier == spec => {}
            Some(_) => {
                return Err(build_row_error(format!("{} is listed above with different values", spec.instance_type)));
            }
        }
    }
    if specs.is_empty() { Err(CatalogError::Empty) } else { Ok(specs) }
}

fn build_reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(delimiter).has_headers(false).flexible(true).comment(Some(b'#')).from_reader(text.as_bytes())
}

fn is_blank(field: &str) -> bool {
    field.trim().is_empty()
}

#[derive(Default)]
struct Header {
    delimiter: u8,
    row: usize,
    names: StringRecord,
    /// The field index of each of [`COLUMNS`].
    positions: [Option<usize>; COLUMNS.len()],
}

impl Header {
    /// Finds the row and the delimiter that match the most column names, ignoring case and order.
    fn find(text: &str) -> Result<Self, CatalogError> {
        let mut best = Self::default();
        for delimiter in *b",;\t|" {
            for (row, names) in
                build_reader(text, delimiter).records().take(MAX_HEADER_ROWS).map_while(Result::ok).enumerate()
            {
                let normalized: Vec<_> = names.iter().map(normalize_name).collect();
                let positions =
                    COLUMNS.map(normalize_name).map(|column| normalized.iter().position(|name| *name == column));
                let header = Self { delimiter, row, names, positions };
                match header.list_missing_columns().len() {
                    0 => return Ok(header),
                    missing if missing < best.list_missing_columns().len() => best = header,
                    _ => {}
                }
            }
        }
        Err(CatalogError::Columns(best.list_missing_columns()))
    }

    fn list_missing_columns(&self) -> Vec<&'static str> {
        COLUMNS.into_iter().zip(self.positions).filter(|(_, index)| index.is_none()).map(|(column, _)| column).collect()
    }

    fn parse_record(&self, record: &StringRecord) -> Result<InstanceTypeSpec, String> {
        if record.iter().skip(self.names.len()).any(|field| !is_blank(field)) {
            return Err("it has more fields than the header; quote a value that contains the delimiter".into());
        }
        let [name, arch, vcpus, memory, gpus, model, pods, allocatable_cpu, allocatable_memory, price] =
            std::array::from_fn(|column| Field {
                column: COLUMNS[column],
                text: self.positions[column].and_then(|index| record.get(index)).unwrap_or_default().trim(),
            });
        let spec = InstanceTypeSpec {
            instance_type: name.parse("a name", |name| (!name.is_empty()).then(|| name.to_lowercase()))?,
            arch: arch.parse("amd64 or arm64", parse_architecture)?,
            vcpus: vcpus.parse_integer()?,
            memory_mib: memory.parse_integer()?,
            nvidia_gpus: if gpus.text.is_empty() && model.text.is_empty() { 0 } else { gpus.parse_integer()? },
            gpu_model: model.text.to_lowercase(),
            max_pods: pods.parse_integer()?,
            allocatable_cpu_milli: allocatable_cpu.parse_integer()?,
            allocatable_memory_mib: allocatable_memory.parse_integer()?,
            // No instance type costs $1,000 per hour, so a comma can only be the decimal separator.
            usd_per_hour: price.parse("a price above zero, such as 0.25", |price| {
                price.replace(',', ".").parse().ok().filter(|price| *price > Price::ZERO)
            })?,
        };
        check_units(&spec).map_or(Ok(spec), |problem| Err(problem.into()))
    }
}

/// Detects cores in place of millicores and GiB in place of MiB, which would silently produce a wrong plan.
fn check_units(spec: &InstanceTypeSpec) -> Option<&'static str> {
    let is_share = |part: u64, whole: u64| (whole.div_ceil(100)..=whole).contains(&part);
    if spec.memory_mib < 128 * u64::from(spec.vcpus) {
        Some("memory_mib is below 128 for each of the vcpus; it must be in MiB")
    } else if !is_share(spec.allocatable_cpu_milli, 1000 * u64::from(spec.vcpus)) {
        Some("allocatable_cpu_milli must be 1% to 100% of vcpus, in thousandths of a core")
    } else if !is_share(spec.allocatable_memory_mib, spec.memory_mib) {
        Some("allocatable_memory_mib must be 1% to 100% of memory_mib")
    } else {
        None
    }
}

struct Field<'a> {
    column: &'static str,
    text: &'a str,
}

impl Field<'_> {
    fn parse<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, String> {
        parse(self.text).ok_or_else(|| format!("{} is {:?}; it must be {expected}", self.column, self.text))
    }

    /// Accepts `48.0` and `16,384`, but not the ambiguous `4.000`.
    fn parse_integer<T: From<u32>>(&self) -> Result<T, String> {
        self.parse("a whole number, such as 16384", |text| {
            if let Ok(plain) = text.parse::<u32>() {
                return Some(plain.into());
            }
            let digits = match text.rsplit_once(['.', ',']) {
                Some((_, "000")) => None,
                Some((whole, "0" | "00")) => Some(whole),
                _ => Some(text),
            }?;
            let groups = || digits.split(['.', ',', '\'', ' ', '\u{a0}', '\u{202f}']);
            let is_grouped = groups().skip(1).all(|group| group.len() == 3);
            groups().collect::<String>().parse::<u32>().ok().filter(|_| is_grouped).map(T::from)
        })
    }
}

fn parse_architecture(text: &str) -> Option<Arch> {
    match text.to_lowercase().as_str() {
        "amd64" | "x86_64" => Some(Arch::Amd64),
        "arm64" | "aarch64" => Some(Arch::Arm64),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const ROW: &str = "g4dn.xlarge,amd64,4,16384,1,t4,29,3920,14481,0.526";

    fn build_csv(rows: &str) -> String {
        format!("{}\n{rows}\n", COLUMNS.join(","))
    }

    #[test]
    fn spreadsheet_exports_are_parsed_alike() {
        let expected =
            InstanceTypeSpec::built_in().into_iter().find(|spec| spec.instance_type == "g4dn.xlarge").unwrap();
        let plain = build_csv(ROW);
        let utf16 = format!("\u{feff}{}", plain.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
        let windows_1252 = [b"Prices in \x80\n", plain.as_bytes()].concat();
        let texts = [
            format!("\u{feff}{}", plain.replace('\n', "\r\n")),
            format!("sep=;\n{}", plain.replace(',', ";").replace("0.526", "0,526").replace("16384", "16.384")),
            format!("Our prices,,\n\n{}", plain.to_uppercase().replace('_', " ")),
            build_csv(&format!(
                ",,,\n# a remark\n{},\n{ROW}",
                ROW.replace(",4,", ", 4.0 ,").replace("0.526", "$0.526")
            )),
            plain.repeat(2),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, windows_1252]) {
            assert_eq!(
                read(&bytes[..]).unwrap(),
                std::slice::from_ref(&expected),
                "{}",
                String::from_utf8_lossy(&bytes)
            );
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_column() {
        for (text, error) in [
            (build_csv(ROW).replace("max_pods", "pods"), "its header lacks max_pods"),
            (build_csv(""), "it lists no instance type"),
            (build_csv(&ROW.replace(",4,", ",4.000,")), r#"line 2: vcpus is "4.000"; it must be a whole number"#),
            (build_csv(&ROW.replace(",4,", ",4.5,")), r#"line 2: vcpus is "4.5""#),
            (build_csv(&ROW.replace("0.526", "")), r#"line 2: usd_per_hour is """#),
            (build_csv(&ROW.replace("0.526", "1,526")), "line 2: it has more fields than the header"),
            (build_csv(&ROW.replace("16384", "16").replace("14481", "14")), "line 2: memory_mib is below"),
            (build_csv(&ROW.replace("3920", "4")), "line 2: allocatable_cpu_milli must be"),
            (build_csv(&ROW.replace("14481", "14828544")), "line 2: allocatable_memory_mib must be"),
            (build_csv(&"#".repeat(5 << 20)), "it is larger than 4 MiB"),
            (build_csv(&format!("{ROW}\n{ROW}1")), "line 3: g4dn.xlarge is listed above with different values"),
        ] {
            let found = read(text.as_bytes()).unwrap_err().to_string();
            assert!(found.starts_with(error), "{found}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_corrupted_row_is_parsed_or_rejected_with_its_line(index in 0..ROW.len(), corruption in r#"([0-9]{1,12}|[,.;" $é-]){1,3}"#) {
            if let Err(error) = read(build_csv(&format!("{}{corruption}{}", &ROW[..index], &ROW[index + 1..])).as_bytes()) {
                prop_assert!(error.to_string().starts_with("line 2: "), "{}", error);
            }
        }
    }
}
