//! Finds a vendor's matrix in text that has been through a terminal, a log or a bug report.

use weftline_hal_core::{Error, Result};

/// What is left of the escape character in various pastes. The character may also be gone altogether.
const ESCAPES: [&str; 7] = ["\u{1b}", "^[", "\\X1B", "\\033", "\\U001B", "\u{241b}", "\u{fffd}"];

/// The remedy for a matrix that a terminal or an editor has changed.
pub(super) const MANGLED: &str =
    "if the paste has glued cells together or wrapped lines, redirect the command's output to a file";

/// A matrix, as upper-case words.
pub(super) struct Table {
    /// The GPUs' names. The matrix's first columns are the GPUs'.
    pub gpus: Vec<String>,
    /// The number of NIC columns, which follow the GPUs'.
    pub nics: usize,
    /// Whether the CPU affinity is followed by the NUMA affinity.
    pub has_numa: bool,
    /// A row for each GPU, in the columns' order.
    pub rows: Vec<Line>,
}

/// The words of a line, from its first name of a device on.
#[derive(Clone)]
pub(super) struct Line {
    pub number: usize,
    pub words: Vec<String>,
}

impl Line {
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::invalid(format!("line {}: {cause}", self.number))
    }

    fn names_gpu(&self) -> bool {
        self.words.first().is_some_and(|word| is_gpu(word))
    }

    /// Whether the line is a row of a matrix, which has the device itself in one column.
    fn is_row(&self) -> bool {
        self.names_gpu() && self.words.iter().any(|word| word == "X" || word == "S")
    }
}

pub(super) fn find(text: &str) -> Result<Table> {
    let text = text.replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).zip(1..).map(|(line, number)| Line { number, words: words(line) });
    let lines: Vec<_> = lines.filter(|line| !line.words.is_empty()).collect();

    // `nvidia-smi topo -p2p` prints a matrix of the same shape, which is often pasted as well.
    let is_status =
        |row: &Line| row.words.iter().any(|word| word == "OK" || word == "U" || word.ends_with("NS"));
    let mut headers = (1..lines.len()).filter(|&next| {
        let (header, row) = (&lines[next - 1], &lines[next]);
        header.names_gpu()
            && !header.is_row()
            && row.is_row()
            && !is_status(row)
            && header.words[0] == row.words[0]
    });
    let Some(first_row) = headers.next() else {
        // Without its tabs a header runs into one word, and a row's name into its first entry.
        let is_glued = |word: &String| {
            word.split_once("GPU0").is_some_and(|(_, rest)| rest.starts_with(char::is_alphabetic))
        };
        if let Some(line) = lines.iter().find(|line| line.words.iter().any(is_glued)) {
            return Err(line.error("its cells have no space between them").with_hint(MANGLED));
        }
        let error = match lines.iter().find(|line| line.is_row() && !is_status(line)) {
            Some(row) => row.error("the line before this row is not a whole header of GPU names"),
            None => Error::invalid("it holds no matrix of GPUs"),
        };
        return Err(
            error.with_hint("give JSON with nothing before its `{`, or all that `nvidia-smi topo -m` or `xpu-smi topology -m` prints")
        );
    };
    if let Some(second) = headers.next() {
        let hint = "keep one; NxFILE stands for N such machines";
        return Err(lines[second - 1].error("a second matrix starts here").with_hint(hint));
    }
    table(&lines[first_row - 1], &lines[first_row..])
}

fn table(header: &Line, rest: &[Line]) -> Result<Table> {
    let columns: Vec<_> =
        header.words.iter().take_while(|word| !["CPU", "NUMA"].contains(&word.as_str())).collect();
    let gpus: Vec<_> = columns.iter().copied().take_while(|word| is_gpu(word)).cloned().collect();
    if let Some(stray) = columns[gpus.len()..].iter().find(|word| is_gpu(word)) {
        return Err(header
            .error(format_args!("{} stands among the GPUs, before {stray}", columns[gpus.len()]))
            .with_hint(MANGLED));
    }
    let mut rows = vec![None; gpus.len()];
    let mut last = header;
    for line in rest.iter().take_while(|line| line.names_gpu()) {
        if !line.is_row() && rows.iter().all(Option::is_some) {
            break;
        }
        let name = &line.words[0];
        let Some(column) = gpus.iter().position(|gpu| gpu == name) else {
            return Err(line
                .error(format_args!("{name} has no column in the header on line {}", header.number))
                .with_hint(MANGLED));
        };
        if line.words.len() <= columns.len() {
            let cause = format!("{name} has {} of its {} entries", line.words.len() - 1, columns.len());
            return Err(line.error(cause).with_hint(MANGLED));
        }
        if rows[column].replace(Line { number: line.number, words: line.words[1..].to_vec() }).is_some() {
            return Err(line.error(format_args!("{name} has a second row")));
        }
        last = line;
    }
    let rows = rows.into_iter().zip(&gpus).map(|(row, name)| {
        row.ok_or_else(|| {
            last.error(format_args!("the matrix ends here, with no row for {name}")).with_hint(MANGLED)
        })
    });
    let has_numa = header.words[columns.len()..].starts_with(&["CPU", "AFFINITY", "NUMA"].map(String::from));
    Ok(Table { rows: rows.collect::<Result<_>>()?, nics: columns.len() - gpus.len(), has_numa, gpus })
}

/// `GPU3`, or the tile `GPU1/0`.
fn is_gpu(word: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    word.strip_prefix("GPU").is_some_and(|numbers| numbers.split('/').all(is_number))
}

/// Splits a line, without colours, the rules of a table, and any prefix before the first GPU's name.
fn words(line: &str) -> Vec<String> {
    let plain = without_colours(&line.to_uppercase());
    let mut words = Vec::<String>::new();
    let is_gap = |letter: char| letter.is_whitespace() || "|`\"\u{200b}\u{feff}\u{fffd}".contains(letter);
    for word in plain.split(is_gap).filter(|word| word.chars().any(char::is_alphanumeric)) {
        match words.last_mut() {
            Some(last) if last == "GPU" && word.contains('/') => last.push_str(word),
            // Markdown escapes the star of `XL*`.
            _ => words.push(word.replace('\\', "")),
        }
    }
    words.split_off(words.iter().position(|word| is_gpu(word)).unwrap_or(0))
}

fn without_colours(line: &str) -> String {
    let line = ESCAPES.iter().fold(line.to_owned(), |line, escape| line.replace(&format!("{escape}["), "["));
    let mut pieces = line.split('[');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let code = piece.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == ';');
        match code.strip_prefix(['M', 'K']) {
            Some(rest) => plain.extend([" ", rest]),
            None => plain.extend(["[", piece]),
        }
    }
    plain
}
