//! Builds the tree of one document, within limits.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, Span, StrInput, StructureStyle, Tag};

use super::{Entry, Node, Shape, Style, scalar};

const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 2_000_000;
/// A long string counts as several values, or aliases could multiply it freely.
const BYTES_PER_VALUE: usize = 64;

#[derive(Debug)]
pub struct ReadError {
    /// From 1, within the text that was read.
    pub line: usize,
    pub cause: Unreadable,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not valid YAML or JSON: {0}")]
    Syntax(String),
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the input holds more than {MAX_VALUES} values once its aliases are expanded")]
    TooManyValues,
    #[error("an alias refers to a value that contains it")]
    Cycle,
    #[error("a key is a list or a mapping")]
    ComplexKey,
    #[error("<< merges something that is not a mapping")]
    BadMerge,
    #[error("a second document begins here; put --- before it, alone on a line")]
    SecondDocument,
}

/// How many values the documents of one input have held so far.
#[derive(Default)]
pub struct Budget {
    spent: usize,
}

/// `None` if the text holds only comments.
pub fn read(text: &str, budget: &mut Budget) -> Result<Option<Node>, ReadError> {
    let options =
        granit_parser::options! { emit_comments: false, block_scalar_eof_without_line_feed: true };
    let mut reader = Reader {
        parser: Parser::new_from_str_with_options(text, options),
        text,
        budget,
        anchors: HashMap::new(),
        line: 1,
        deepest: 0,
        last_end: 0,
    };
    reader.document().map_err(|cause| ReadError {
        line: reader.line,
        cause,
    })
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    budget: &'a mut Budget,
    /// Each anchored node, with how many values it holds and how many levels deep it goes.
    anchors: HashMap<usize, (Node, usize, usize)>,
    line: usize,
    /// The greatest depth reached within the node being read.
    deepest: usize,
    /// Where the last value ended. The parser's end of a block lies beyond the comments after it.
    last_end: usize,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Option<Node>, Unreadable> {
        let mut root = None;
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(root),
                (event, _) if !event.is_node() => {}
                _ if root.is_some() => return Err(Unreadable::SecondDocument),
                first => root = Some(self.node(first, 0)?),
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, Range<usize>), Unreadable> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok((event, bytes(span)))
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(Unreadable::Syntax(error.info()))
            }
            None => Err(Unreadable::Syntax("it ends too soon".to_owned())),
        }
    }

    fn charge(&mut self, values: usize, depth: usize) -> Result<(), Unreadable> {
        self.budget.spent += values;
        self.deepest = self.deepest.max(depth);
        if self.budget.spent > MAX_VALUES {
            Err(Unreadable::TooManyValues)
        } else if depth > MAX_DEPTH {
            Err(Unreadable::TooDeep)
        } else {
            Ok(())
        }
    }

    fn node(
        &mut self,
        (event, span): (Event<'a>, Range<usize>),
        depth: usize,
    ) -> Result<Node, Unreadable> {
        let (spent_before, deepest_before) = (self.budget.spent, std::mem::take(&mut self.deepest));
        self.charge(1, depth)?;
        let anchor = event.anchor_id();
        let (shape, style) = match event {
            Event::Alias(id) => {
                let (node, values, height) = self.anchors.get(&id).ok_or(Unreadable::Cycle)?;
                let shape = Rc::clone(&node.shape);
                self.charge(*values, depth + height)?;
                self.last_end = span.end;
                (shape, Style::Opaque)
            }
            Event::Scalar(text, style, _, tag) => {
                self.charge(text.len() / BYTES_PER_VALUE, depth)?;
                let is_omitted = style == ScalarStyle::Plain && text.is_empty();
                if !is_omitted {
                    let so_far = self.text.get(..span.end);
                    self.last_end = so_far.map_or(span.end, |it| it.trim_end().len());
                }
                let shape = Rc::new(scalar_shape(&text, style, tag.as_deref()));
                match style {
                    ScalarStyle::Plain if !is_omitted => (shape, Style::Plain),
                    ScalarStyle::SingleQuoted => (shape, Style::SingleQuoted),
                    ScalarStyle::DoubleQuoted => (shape, Style::DoubleQuoted),
                    _ => (shape, Style::Opaque),
                }
            }
            Event::SequenceStart(style, ..) => {
                let (items, style) = self.children(style, depth)?;
                (Rc::new(Shape::Sequence(items)), style)
            }
            Event::MappingStart(style, ..) => {
                let (children, style) = self.children(style, depth)?;
                (Rc::new(Shape::Mapping(entries(&children)?)), style)
            }
            _ => return Err(Unreadable::Syntax("a value is missing".to_owned())),
        };
        let span = span.start.min(self.last_end)..self.last_end;
        let node = Node { shape, style, span };
        if let Some(id) = anchor {
            let (values, height) = (self.budget.spent - spent_before, self.deepest - depth);
            self.anchors.insert(id, (node.clone(), values, height));
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn children(
        &mut self,
        style: StructureStyle,
        depth: usize,
    ) -> Result<(Vec<Node>, Style), Unreadable> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd | Event::MappingEnd, span) if style == StructureStyle::Flow => {
                    self.last_end = span.start + 1;
                    return Ok((children, Style::Flow));
                }
                (Event::SequenceEnd | Event::MappingEnd, _) => return Ok((children, Style::Block)),
                child => children.push(self.node(child, depth + 1)?),
            }
        }
    }
}

fn bytes(span: Span) -> Range<usize> {
    let [start, end] = [span.start, span.end].map(|it| it.byte_offset().unwrap_or_default());
    start..end
}

fn scalar_shape(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Shape {
    let core_tag = tag.and_then(|it| it.suffix_in_namespace("tag:yaml.org,2002:"));
    let value = match core_tag.as_deref() {
        Some("int" | "float" | "bool" | "null") => scalar::resolve(text),
        None if tag.is_none() && style == ScalarStyle::Plain => scalar::resolve(text),
        _ => text.into(),
    };
    let spelling = match core_tag.as_deref() {
        Some("binary") => Some(format!("!!binary {}", scalar::double_quoted(text))),
        _ => (!value.is_string() && !text.is_empty()).then(|| text.to_owned()),
    };
    Shape::Scalar { value, spelling }
}

/// As in kubectl, a later key wins over an earlier one, even if `<<` brings it in.
fn entries(children: &[Node]) -> Result<Vec<Entry>, Unreadable> {
    let (mut entries, mut places) = (Vec::<Entry>::new(), HashMap::new());
    let mut set = |entry: Entry| match *places.entry(entry.name.clone()).or_insert(entries.len()) {
        place if place < entries.len() => entries[place] = entry,
        _ => entries.push(entry),
    };
    for [key, value] in children.as_chunks().0 {
        let name = match &*key.shape {
            Shape::Scalar { value, .. } => value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned),
            _ => return Err(Unreadable::ComplexKey),
        };
        if name != "<<" || key.style != Style::Plain {
            set(Entry {
                name,
                key: key.clone(),
                value: value.clone(),
                merged: false,
            });
            continue;
        }
        let sources = match &*value.shape {
            Shape::Sequence(sources) => sources,
            _ => std::slice::from_ref(value),
        };
        for source in sources.iter().rev() {
            let Shape::Mapping(merged) = &*source.shape else {
                return Err(Unreadable::BadMerge);
            };
            for entry in merged {
                set(Entry {
                    merged: true,
                    ..entry.clone()
                });
            }
        }
    }
    Ok(entries)
}
