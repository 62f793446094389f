//! Columns back into documents.

use crate::input::{Malformed, require};
use crate::kinds::{self, Class, DEPTH_MAX, END, NODES_MAX, ROOT, SUCCESSORS_MAX, chunk, item_name};
use crate::streams::Reader;
use crate::values::{Arena, SPAN_BYTES};

/// Labels and texts under these sizes are copied at a fixed size, which avoids a call to `memcpy`.
const SHORT_LABEL_BYTES: usize = 32;
const SHORT_TEXT_BYTES: usize = 32;
/// The decoder writes up to this many bytes past the content, and then takes them off again.
pub const SPARE_BYTES: usize = SHORT_LABEL_BYTES + 4 + SHORT_TEXT_BYTES;

/// What the loop does at a node. The commonest cases have a step of their own, with nothing more to test.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum NodeAction {
    Fixed,
    Text,
    #[default]
    End,
    Any,
}

/// A node as the decoding loop needs it. `value_at` and `choice_at` are offsets into the arena.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Node {
    label: [u8; SHORT_LABEL_BYTES],
    label_bytes: u32,
    /// Where the whole label is in the head.
    label_at: u32,
    step: NodeAction,
    class: Class,
    is_item: bool,
    has_choices: bool,
    /// The size of one value in the arena.
    width: u32,
    value_at: u32,
    /// The only successor, or else the place of the first in `successors`.
    next: u32,
    choice_at: u32,
}

/// What is known of a node, and not needed in the loop.
#[derive(Clone, Copy, Default)]
struct Extent {
    visits: usize,
    successors: usize,
    values_end: u32,
    choices_end: u32,
}

#[derive(Clone, Copy, Default)]
struct Open {
    start: u32,
    node: u32,
    index: u32,
}

#[derive(Default)]
pub struct Joiner {
    nodes: Vec<Node>,
    extents: Vec<Extent>,
    successors: Vec<u16>,
    arena: Arena,
}

impl Joiner {
    pub fn held_bytes(&self) -> usize {
        self.arena.held_bytes() + self.nodes.capacity() * size_of::<Node>() + 2 * self.successors.capacity()
    }

    /// Appends the `content_bytes` of a block to `out`.
    pub fn join(
        &mut self,
        mut reader: Reader<'_>,
        content_bytes: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let head = reader.head.0;
        self.read_nodes(&mut reader, content_bytes)?;
        self.read_columns(&mut reader, content_bytes)?;
        require(reader.head.0.is_empty() && reader.body.0.is_empty())?;
        let start = out.len();
        out.resize(start + content_bytes + SPARE_BYTES, 0);
        let written = self.write_documents(head, &mut out[start..]);
        out.truncate(start + content_bytes);
        // This catches a node that read past its own values into another node's.
        let is_used_up = |(node, extent): (&Node, &Extent)| {
            node.value_at == extent.values_end && node.choice_at == extent.choices_end
        };
        require(written == Some(content_bytes) && self.nodes.iter().zip(&self.extents).all(is_used_up))
    }

    fn read_nodes(&mut self, reader: &mut Reader<'_>, content_bytes: usize) -> Result<(), Malformed> {
        let head_bytes = reader.head.0.len();
        let count = reader.head.size(NODES_MAX)?;
        self.nodes.clear();
        self.nodes.push(Node { label_bytes: 1, ..Node::default() });
        for id in ROOT..count {
            let label = reader.head.sized()?;
            let is_start = id == ROOT || self.nodes[id - 1].class == Class::Nested;
            require(label.is_empty() == is_start)?;
            let mut node = Node::default();
            if let Some(&kind) = label.first() {
                let (class, width) = kinds::class_of(kind).ok_or(Malformed)?;
                node.class = class;
                node.width =
                    if matches!(class, Class::Text | Class::Other) { SPAN_BYTES } else { width } as u32;
                node.is_item = label.len() == 1;
                node.step = match class {
                    Class::Fixed if (2..SHORT_LABEL_BYTES).contains(&label.len()) => NodeAction::Fixed,
                    Class::Text if (2..SHORT_LABEL_BYTES).contains(&label.len()) => NodeAction::Text,
                    _ => NodeAction::Any,
                };
                node.label.iter_mut().zip(label).for_each(|(to, &from)| *to = from);
                node.label_bytes = label.len() as u32;
                node.label_at = (head_bytes - reader.head.0.len() - label.len()) as u32;
            }
            self.nodes.push(node);
        }
        require(count > ROOT && self.nodes[count - 1].class != Class::Nested)?;

        self.successors.clear();
        self.extents.clear();
        self.extents.push(Extent::default());
        // Each visit of a node stands for at least one byte of content.
        let mut visits_left = content_bytes;
        for id in ROOT..count {
            let visits = reader.head.size(visits_left)?;
            visits_left -= visits;
            let choices = reader.head.size(SUCCESSORS_MAX)?;
            let first = self.successors.len();
            for _ in 0..choices {
                let next = match reader.head.size(2 * NODES_MAX)? {
                    0 => END,
                    step if step % 2 == 0 => id + step / 2,
                    step => id.checked_sub(step / 2).ok_or(Malformed)?,
                };
                require(self.nodes.get(next).is_some_and(|next| next.label_bytes > 0))?;
                self.successors.push(next as u16);
            }
            let only = *self.successors.get(first).ok_or(Malformed)?;
            self.extents.push(Extent { visits, successors: choices, ..Extent::default() });
            let node = &mut self.nodes[id];
            node.has_choices = choices > 1;
            node.next = if node.has_choices { first as u32 } else { only.into() };
        }
        Ok(())
    }

    fn read_columns(&mut self, reader: &mut Reader<'_>, content_bytes: usize) -> Result<(), Malformed> {
        // The worst case is an empty regular expression: its 4 bytes need a choice, two spans and two bytes.
        self.arena.reset(5 * content_bytes);
        for (node, extent) in
            self.nodes.iter_mut().zip(&mut self.extents).filter(|(node, _)| node.has_choices)
        {
            let at = self.arena.read_stream(reader, extent.visits)?;
            let highest = self.arena.bytes[at..][..extent.visits]
                .iter()
                .fold(0, |highest, &choice| choice.max(highest));
            require(usize::from(highest) < extent.successors)?;
            node.choice_at = at as u32;
            extent.choices_end = (at + extent.visits) as u32;
        }
        for (node, extent) in self.nodes.iter_mut().zip(&mut self.extents).filter(|(node, _)| node.width > 0)
        {
            let width = if node.class == Class::Fixed { node.width as usize } else { 0 };
            node.value_at = self.arena.read(reader, node.label[0], width, extent.visits)? as u32;
            extent.values_end = node.value_at + extent.visits as u32 * node.width;
        }
        // Values of no size are copied from here.
        if self.arena.bytes.len() < SPARE_BYTES {
            self.arena.bytes.resize(SPARE_BYTES, 0);
        }
        Ok(())
    }

    /// Returns the size of the documents.
    #[inline(never)]
    fn write_documents(&mut self, head: &[u8], out: &mut [u8]) -> Option<usize> {
        let nodes = &mut self.nodes[..];
        let arena = &self.arena.bytes[..];
        let successors = &self.successors[..];
        let mut open = [Open::default(); DEPTH_MAX];
        let mut depth = 0_usize;
        let mut at = 0_u32;
        for _ in 0..self.extents[ROOT].visits {
            let (mut start, mut index) = (at, 0);
            let mut node = &mut nodes[ROOT];
            at += 4;
            loop {
                let mut current = node.next;
                if node.has_choices {
                    let choice = *arena.get(node.choice_at as usize)?;
                    current = (*successors.get(current as usize + usize::from(choice))?).into();
                    node.choice_at += 1;
                }
                node = nodes.get_mut(current as usize)?;
                match node.step {
                    NodeAction::Fixed => {
                        let value = node.put_short_label(chunk_mut(out, at)?);
                        at += node.label_bytes + node.put_fixed(arena, value)?;
                    }
                    NodeAction::Text => {
                        let value = node.put_short_label(chunk_mut(out, at)?);
                        let text = node.next_span(arena)?;
                        at += node.label_bytes;
                        if put_short_text(arena, text, value).is_none() {
                            put_text(arena, text, out, at)?;
                        }
                        at += text.bytes + 5;
                    }
                    NodeAction::End => {
                        *out.get_mut(at as usize)? = 0;
                        at += 1;
                        *chunk_mut(out, start)? = (at - start).to_le_bytes();
                        let Some(outer) = depth.checked_sub(1) else { break };
                        depth = outer;
                        Open { start, node: current, index } = *open.get(depth)?;
                        node = nodes.get_mut(current as usize)?;
                    }
                    NodeAction::Any => {
                        let window: &mut [u8; SHORT_LABEL_BYTES] = chunk_mut(out, at)?;
                        *window = node.label;
                        if node.is_item {
                            let (name, name_bytes) = item_name(index);
                            window[1..9].copy_from_slice(&name.to_le_bytes());
                            at += name_bytes as u32;
                            index += 1;
                        } else if node.label_bytes as usize > SHORT_LABEL_BYTES {
                            copy(head, Span { at: node.label_at, bytes: node.label_bytes }, out, at)?;
                        }
                        at += node.label_bytes;
                        if node.class == Class::Nested {
                            *open.get_mut(depth)? = Open { start, node: current, index };
                            depth += 1;
                            (start, index) = (at, 0);
                            node = nodes.get_mut(current as usize + 1)?;
                            at += 4;
                        } else {
                            at += node.put_any(arena, out, at)?;
                        }
                    }
                }
            }
        }
        Some(at as usize)
    }
}

#[derive(Clone, Copy)]
struct Span {
    at: u32,
    bytes: u32,
}

/// Room for a value of a fixed size, or a short text with its length.
type Room = [u8; 4 + SHORT_TEXT_BYTES];

/// The methods that put a value return its size.
impl Node {
    #[inline(always)]
    fn put_short_label<'a>(&self, window: &'a mut [u8; SPARE_BYTES]) -> &'a mut Room {
        let label_bytes = self.label_bytes as usize % SHORT_LABEL_BYTES;
        window[..SHORT_LABEL_BYTES].copy_from_slice(&self.label);
        &mut window[label_bytes..].as_chunks_mut().0[0]
    }

    #[inline(always)]
    fn put_fixed(&mut self, arena: &[u8], room: &mut Room) -> Option<u32> {
        room[..16].copy_from_slice(chunk::<16>(arena, self.value_at)?);
        self.value_at += self.width;
        Some(self.width)
    }

    #[inline(always)]
    fn put_any(&mut self, arena: &[u8], out: &mut [u8], at: u32) -> Option<u32> {
        if self.class == Class::Fixed {
            return self.put_fixed(arena, chunk_mut(out, at)?);
        }
        let value = self.next_span(arena)?;
        if self.class == Class::Other {
            return copy(arena, value, out, at).map(|()| value.bytes);
        }
        put_short_text(arena, value, chunk_mut(out, at)?).or_else(|| put_text(arena, value, out, at))?;
        Some(value.bytes + 5)
    }

    #[inline(always)]
    fn next_span(&mut self, arena: &[u8]) -> Option<Span> {
        let span = u64::from_le_bytes(*chunk(arena, self.value_at)?);
        self.value_at += SPAN_BYTES as u32;
        Some(Span { at: span as u32, bytes: (span >> 32) as u32 })
    }
}

#[inline(always)]
fn put_short_text(arena: &[u8], text: Span, room: &mut Room) -> Option<()> {
    if text.bytes as usize >= SHORT_TEXT_BYTES {
        return None;
    }
    room[..4].copy_from_slice(&(text.bytes + 1).to_le_bytes());
    room[4..].copy_from_slice(chunk::<SHORT_TEXT_BYTES>(arena, text.at)?);
    room[4 + text.bytes as usize] = 0;
    Some(())
}

#[inline(never)]
fn put_text(arena: &[u8], text: Span, out: &mut [u8], at: u32) -> Option<()> {
    copy(arena, text, out, at + 4)?;
    *chunk_mut(out, at)? = (text.bytes + 1).to_le_bytes();
    *out.get_mut((at + 4 + text.bytes) as usize)? = 0;
    Some(())
}

fn copy(source: &[u8], span: Span, out: &mut [u8], at: u32) -> Option<()> {
    let bytes = source.get(span.at as usize..)?.get(..span.bytes as usize)?;
    out.get_mut(at as usize..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(())
}

#[inline(always)]
fn chunk_mut<const BYTES: usize>(bytes: &mut [u8], at: u32) -> Option<&mut [u8; BYTES]> {
    bytes.get_mut(at as usize..(at as usize).wrapping_add(BYTES))?.first_chunk_mut()
}
