//! Changes a document by editing its text, so that comments and layout stay.

use std::ops::Range;

use serde_json::Value;

use super::write::{Draft, new_entries};
use super::{Budget, ItemChange, Mapping, Node, Shape, Style, align, read, scalar};

/// `text`, edited to mean `wanted`. `None` if edits cannot do that, as when an anchor shares the
/// changed value with another place: the result is read back before it is trusted.
pub fn splice(text: &str, root: &Node, wanted: &Value, newline: &str) -> Option<String> {
    // Blocks are edited by whole lines, so the last line needs its newline while we work.
    let is_open_ended = !text.ends_with('\n');
    let text = &format!("{text}{}", if is_open_ended { newline } else { "" });
    let edits = Vec::new();
    let mut editor = Editor { text, edits };
    editor.node(root, wanted, false)?;
    editor.edits.sort_by_key(|(it, _)| (it.start, it.end));
    let (mut result, mut done) = (String::new(), 0);
    for (range, replacement) in &editor.edits {
        result += text.get(done..range.start)?;
        result += &replacement.replace('\n', newline);
        done = range.end;
    }
    result += text.get(done..)?;
    if is_open_ended {
        result.truncate(result.strip_suffix(newline)?.len());
    }
    let meaning = read(&result, &mut Budget::default()).ok()??.value();
    (meaning == *wanted).then_some(result)
}

struct Editor<'a> {
    text: &'a str,
    edits: Vec<(Range<usize>, String)>,
}

impl Editor<'_> {
    /// Edits within the node's own text, or leaves no edit behind and returns `None`.
    fn node(&mut self, node: &Node, wanted: &Value, in_flow: bool) -> Option<()> {
        if node.value() == *wanted {
            return Some(());
        }
        let before = self.edits.len();
        let edited = match (&*node.shape, wanted, node.style) {
            (_, _, Style::Opaque) => None,
            (Shape::Scalar { .. }, Value::String(text), style) => {
                let written = match style {
                    Style::SingleQuoted => scalar::single_quoted(text),
                    Style::DoubleQuoted => scalar::double_quoted(text),
                    _ => scalar::string(text, in_flow),
                };
                self.edits.push((node.span.clone(), written));
                Some(())
            }
            (Shape::Sequence(_), Value::Array(items), Style::Block) => self.sequence(node, items),
            (Shape::Mapping(_), Value::Object(map), Style::Block) => self.mapping(node, map),
            (_, _, Style::Flow) => self.flow(node, wanted).or_else(|| {
                self.edits.truncate(before);
                let draft = Draft::new(wanted, Some(node));
                self.edits.push((node.span.clone(), draft.flow()));
                Some(())
            }),
            _ => None,
        };
        if edited.is_none() {
            self.edits.truncate(before);
        }
        edited
    }

    /// Edits inside `[…]` or `{…}`, which works only if no item is added or removed.
    fn flow(&mut self, node: &Node, wanted: &Value) -> Option<()> {
        match (&*node.shape, wanted) {
            (Shape::Sequence(old), Value::Array(new)) if old.len() == new.len() => old
                .iter()
                .zip(new)
                .try_for_each(|(old, new)| self.node(old, new, true)),
            (Shape::Mapping(old), Value::Object(new)) if old.len() == new.len() => {
                old.iter().try_for_each(|it| {
                    self.node(&it.value, new.get(&it.name).filter(|_| !it.merged)?, true)
                })
            }
            _ => None,
        }
    }

    fn sequence(&mut self, node: &Node, wanted: &[Value]) -> Option<()> {
        let first = self.dash(node.items().first().filter(|_| !wanted.is_empty())?)?;
        let column = self.column(first)?;
        let mut next_line = first - column;
        for change in align(node.items(), wanted) {
            match change {
                ItemChange::Added(value) => {
                    self.insert(next_line, column, &Draft::new(value, None).as_item(column))
                }
                ItemChange::Removed(item) => self.remove(self.dash(item)?..item.span.end)?,
                ItemChange::Kept(item, value) => {
                    if self.node(item, value, false).is_none() {
                        let draft = Draft::new(value, Some(item));
                        self.replace(self.dash(item)?..item.span.end, draft.as_item(column))?;
                    }
                    next_line = self.line_after(item.span.end)?;
                }
            }
        }
        Some(())
    }

    fn mapping(&mut self, node: &Node, wanted: &Mapping) -> Option<()> {
        let own = node.entries().iter().find(|it| !it.merged);
        let column = self.column(own.filter(|_| !wanted.is_empty())?.key.span.start)?;
        for entry in node.entries() {
            let span = entry.key.span.start..entry.value.span.end;
            match wanted.get(&entry.name) {
                Some(value) if entry.merged && entry.value.value() == *value => {}
                _ if entry.merged => return None,
                None => self.remove(span)?,
                Some(value) => {
                    if self.node(&entry.value, value, false).is_none() {
                        let draft = Draft::new(value, Some(&entry.value));
                        let key = self.text.get(entry.key.span.clone())?;
                        self.replace(span, draft.as_entry(key, column))?;
                    }
                }
            }
        }
        let end = self.line_after(node.span.end)?;
        for (name, value) in new_entries(wanted, Some(node)) {
            let key = scalar::string(name, false);
            self.insert(end, column, &Draft::new(value, None).as_entry(&key, column));
        }
        Some(())
    }

    fn insert(&mut self, line: usize, column: usize, text: &str) {
        self.edits
            .push((line..line, format!("{:column$}{text}\n", "")));
    }

    /// Replaces everything from the start of `span` to the end of its last line.
    fn replace(&mut self, span: Range<usize>, text: String) -> Option<()> {
        self.edits
            .push((span.start..self.line_after(span.end)?, text + "\n"));
        Some(())
    }

    /// Removes whole lines, and so refuses if something else comes before `span` on its first.
    fn remove(&mut self, span: Range<usize>) -> Option<()> {
        let line = span.start - self.column(span.start)?;
        let lines = line..self.line_after(span.end)?;
        let is_alone = self.text.get(line..span.start)?.trim().is_empty();
        is_alone.then(|| self.edits.push((lines, String::new())))
    }

    /// Where an item's `-` is, looking past an anchor or a tag.
    fn dash(&self, item: &Node) -> Option<usize> {
        let mut before = self.text.get(..item.span.start)?.trim_end();
        while let Some((rest, word)) = before.rsplit_once(char::is_whitespace)
            && word.starts_with(['&', '!'])
        {
            before = rest.trim_end();
        }
        Some(before.strip_suffix('-')?.len())
    }

    fn column(&self, offset: usize) -> Option<usize> {
        Some(self.text.get(..offset)?.rsplit('\n').next()?.len())
    }

    fn line_after(&self, offset: usize) -> Option<usize> {
        Some(offset + self.text.get(offset..)?.find('\n')? + 1)
    }
}
