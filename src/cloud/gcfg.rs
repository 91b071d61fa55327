//! The INI dialect of Go's `gopkg.in/gcfg.v1`, in which the drivers' `cloud.conf` is written.
//!
//! The names of sections and variables ignore case, and those of subsections do not. These files
//! hold passwords, so nothing here is `Debug` or quotes the text.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct Error {
    pub line: usize,
    pub cause: Cause,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("expected a section header, such as [Global]")]
    NoSection,
    #[error("a section header must be [name] or [name \"subsection\"], alone on its line")]
    BadHeader,
    #[error("expected name = value, with only letters, digits and hyphens in the name")]
    BadVariable,
    #[error("a double quote is not closed")]
    OpenQuote,
    #[error("a backslash must be doubled and inside double quotes")]
    BadEscape,
    #[error("there is a NUL character")]
    Nul,
    #[error("{0} needs a value")]
    NoValue(&'static str),
    #[error("{0} must be true or false")]
    NotBoolean(&'static str),
}

/// Sections, by their name in lower case and their subsection, which is empty for `[name]`.
pub struct Config(BTreeMap<(String, String), Section>);

#[derive(Default)]
pub struct Section(BTreeMap<String, Variable>);

struct Variable {
    line: usize,
    /// `None` for a name that stands alone.
    value: Option<String>,
}

impl Config {
    /// A section may be opened again, and of two values for one variable the later counts.
    pub fn parse(text: &str) -> Result<Self, Error> {
        if let Some((before, _)) = text.split_once('\0') {
            let (line, cause) = (before.split('\n').count(), Cause::Nul);
            return Err(Error { line, cause });
        }
        let mut scanner = Scanner {
            rest: text.chars().peekable(),
            line: 1,
        };
        scanner.config().map_err(|cause| Error {
            line: scanner.line,
            cause,
        })
    }

    /// Each `[name "subsection"]` with its subsection's name, and `[name]` with an empty one.
    pub fn sections(&self, name: &'static str) -> impl Iterator<Item = (&str, &Section)> {
        (self.0.iter())
            .filter(move |((section, _), _)| section.eq_ignore_ascii_case(name))
            .map(|((_, subsection), section)| (subsection.as_str(), section))
    }
}

impl Section {
    pub fn text(&self, name: &'static str) -> Result<Option<&str>, Error> {
        self.read(name, |value| value.ok_or(Cause::NoValue(name)))
    }

    /// A name that stands alone is true.
    pub fn flag(&self, name: &'static str) -> Result<Option<bool>, Error> {
        self.read(name, |value| {
            match value.map(str::to_ascii_lowercase).as_deref() {
                None | Some("true" | "yes" | "on" | "1") => Ok(true),
                Some("false" | "no" | "off" | "0") => Ok(false),
                Some(_) => Err(Cause::NotBoolean(name)),
            }
        })
    }

    fn read<'a, T>(
        &'a self,
        name: &str,
        convert: impl FnOnce(Option<&'a str>) -> Result<T, Cause>,
    ) -> Result<Option<T>, Error> {
        let Some(&Variable { line, ref value }) = self.0.get(&name.to_lowercase()) else {
            return Ok(None);
        };
        (convert(value.as_deref()).map(Some)).map_err(|cause| Error { line, cause })
    }
}

struct Scanner<'a> {
    rest: Peekable<Chars<'a>>,
    line: usize,
}

impl Scanner<'_> {
    fn config(&mut self) -> Result<Config, Cause> {
        let mut sections = BTreeMap::<_, Section>::new();
        let mut open = None;
        loop {
            if self.take('[') {
                open = Some(sections.entry(self.header()?).or_default());
            } else if !self.at_end_of_line() {
                let section = open.as_mut().ok_or(Cause::NoSection)?;
                let (name, variable) = self.variable()?;
                section.0.insert(name, variable);
            }
            // All that can be left of the line is a comment.
            if !self.rest.any(|c| c == '\n') {
                return Ok(Config(sections));
            }
            self.line += 1;
        }
    }

    fn header(&mut self) -> Result<(String, String), Cause> {
        let name = self.name().ok_or(Cause::BadHeader)?;
        let mut subsection = String::new();
        if self.take('"') {
            self.quoted(&mut subsection, Quoted::Subsection)?;
            if subsection.is_empty() {
                return Err(Cause::BadHeader);
            }
        }
        (self.take(']') && self.at_end_of_line())
            .then_some((name, subsection))
            .ok_or(Cause::BadHeader)
    }

    fn variable(&mut self) -> Result<(String, Variable), Cause> {
        let line = self.line;
        let name = self.name().ok_or(Cause::BadVariable)?;
        let value = if self.take('=') {
            Some(self.value()?)
        } else if self.at_end_of_line() {
            None
        } else {
            return Err(Cause::BadVariable);
        };
        Ok((name, Variable { line, value }))
    }

    fn name(&mut self) -> Option<String> {
        self.skip_blanks();
        let mut name = String::from(self.rest.next_if(|c| c.is_alphabetic())?);
        while let Some(c) = self.rest.next_if(|&c| c.is_alphanumeric() || c == '-') {
            name.push(c);
        }
        Some(name.to_lowercase())
    }

    fn value(&mut self) -> Result<String, Cause> {
        self.skip_blanks();
        let mut value = String::new();
        // Blanks count only if something follows them.
        let mut kept = 0;
        while let Some(c) = self.rest.next_if(|&c| !ends_line(c)) {
            match c {
                '"' => self.quoted(&mut value, Quoted::Value)?,
                '\\' => {
                    self.rest.next_if_eq(&'\r');
                    match self.rest.next() {
                        Some('\n') => self.line += 1,
                        Some('"') => value.push('"'),
                        _ => return Err(Cause::BadEscape),
                    }
                }
                '\r' => {}
                _ => value.push(c),
            }
            if !is_blank(c) {
                kept = value.len();
            }
        }
        value.truncate(kept);
        Ok(value)
    }

    /// Reads up to the closing quote.
    fn quoted(&mut self, text: &mut String, within: Quoted) -> Result<(), Cause> {
        loop {
            match (self.rest.next(), within) {
                (None | Some('\n'), _) => return Err(Cause::OpenQuote),
                (Some('"'), _) => return Ok(()),
                (Some('\r'), Quoted::Value) => {}
                (Some('\\'), _) => text.push(match (self.rest.next(), within) {
                    (Some(c @ ('\\' | '"')), _) => c,
                    (Some('n'), Quoted::Value) => '\n',
                    (Some('t'), Quoted::Value) => '\t',
                    _ => return Err(Cause::BadEscape),
                }),
                (Some(c), _) => text.push(c),
            }
        }
    }

    fn take(&mut self, wanted: char) -> bool {
        self.skip_blanks();
        self.rest.next_if_eq(&wanted).is_some()
    }

    fn at_end_of_line(&mut self) -> bool {
        self.skip_blanks();
        self.rest.peek().is_none_or(|&c| ends_line(c))
    }

    fn skip_blanks(&mut self) {
        while self.rest.next_if(|&c| is_blank(c)).is_some() {}
    }
}

#[derive(Clone, Copy)]
enum Quoted {
    Subsection,
    Value,
}

fn is_blank(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r')
}

fn ends_line(c: char) -> bool {
    matches!(c, '\n' | ';' | '#')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn global(config: &Config) -> &Section {
        config.sections("global").next().unwrap().1
    }

    fn value_in(text: &str) -> String {
        let config = Config::parse(text).unwrap();
        global(&config).text("a-key").unwrap().unwrap().to_owned()
    }

    #[test]
    fn values_read_as_go_reads_them() {
        for (written, read) in [
            ("", ""),
            ("  two  words \t", "two  words"),
            ("a=b", "a=b"),
            ("pass#word", "pass"),
            ("value ; comment", "value"),
            (r#"" pass#word; " # comment"#, " pass#word; "),
            (r#"half" and "half"#, "half and half"),
            (r#""\\ \" \n \t""#, "\\ \" \n \t"),
            (r#"a\"b"#, "a\"b"),
            ("'single'", "'single'"),
            ("one \\\n two", "one  two"),
            ("one\\\r\ntwo\r", "onetwo"),
            ("pässwörd ", "pässwörd"),
        ] {
            for end in ["", "\n", "\r\n"] {
                let text = format!("[global]\na-key = {written}{end}");
                assert_eq!(value_in(&text), read, "{text:?}");
            }
        }
    }

    #[test]
    fn names_ignore_case_and_the_last_value_wins() {
        let text = "; first\r\n [ GLOBAL ] # ours\r\na-key=1\r\n\r\n[Global]\r\n\tA-Key\t=2\r\n[other]\r\na-key=3";
        assert_eq!(value_in(text), "2");
    }

    #[test]
    fn subsections_keep_their_case_and_may_be_empty() {
        let config = Config::parse("[Global \"b\"]\n[global\"B \\\"1\\\"\"]\n[Global]").unwrap();
        let names: Vec<_> = config.sections("global").map(|(name, _)| name).collect();
        assert_eq!(names, ["", "B \"1\"", "b"]);
    }

    #[test]
    fn a_name_alone_is_true_but_is_no_text() {
        let config = Config::parse("[global]\nbare ; yes\noff = No\nodd = maybe").unwrap();
        let section = global(&config);
        assert_eq!(section.flag("bare"), Ok(Some(true)));
        assert_eq!(section.flag("off"), Ok(Some(false)));
        assert_eq!(section.flag("absent"), Ok(None));
        let said = |error: Error| error.to_string();
        assert_eq!(
            section.flag("odd").map_err(said),
            Err("line 4: odd must be true or false".into())
        );
        assert_eq!(
            section.text("bare").map_err(said),
            Err("line 2: bare needs a value".into())
        );
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, line, cause) in [
            ("\nkey = value", 2, Cause::NoSection),
            ("[]", 1, Cause::BadHeader),
            ("[global\n]", 1, Cause::BadHeader),
            ("[global \"\"]", 1, Cause::BadHeader),
            ("[global] key = value", 1, Cause::BadHeader),
            ("[global \"a\\n\"]", 1, Cause::BadEscape),
            ("[global]\nauth_url = x", 2, Cause::BadVariable),
            ("[global]\nkey: value", 2, Cause::BadVariable),
            ("[global]\n= value", 2, Cause::BadVariable),
            ("[global]\na = b\\\nc\nd = \"e\nf\"", 4, Cause::OpenQuote),
            ("[global]\nkey = a\\\\b", 2, Cause::BadEscape),
            ("[global]\nkey = \"a\\b\"", 2, Cause::BadEscape),
            ("[global]\nkey = a\\", 2, Cause::BadEscape),
            ("[global]\n\n# \0", 3, Cause::Nul),
        ] {
            let error = Config::parse(text).err();
            assert_eq!(error, Some(Error { line, cause }), "{text:?}");
        }
    }

    proptest! {
        #[test]
        fn any_quoted_value_reads_back(value in "[^\0\r]*") {
            let escaped = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            prop_assert_eq!(value_in(&format!("[global]\na-key = \"{escaped}\"")), value);
        }

        #[test]
        fn a_fault_is_on_a_line_of_the_text(text in r#"(\[a\]\n)?[\[\]a é="\\;\r\n]{0,24}"#) {
            if let Err(error) = Config::parse(&text) {
                prop_assert!((1..=text.split('\n').count()).contains(&error.line));
            }
        }
    }
}
