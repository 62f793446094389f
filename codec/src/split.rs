//! Documents into columns.
//!
//! A node is a field of one type and name under one parent; the items of an array that have one type
//! share a node. Each node collects its values, and which node came after it each time.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::kinds::{
    self, Class, DEPTH_MAX, END, NODES_MAX, ROOT, SUCCESSORS_MAX, chunk, item_name, mask, window,
};
use crate::streams::{Content, Writer};
use crate::values::{Column, ValueWriter};

/// Labels and values under this size are compared and copied inline, with no function call.
const SHORT_BYTES: usize = 32;
const LONG_TEXT_BYTES: u32 = 16;

/// What has been taken in since the last reset.
pub struct Counts {
    pub nodes: usize,
    /// The number of fields, and of documents and arrays.
    pub visits: usize,
    pub surprises: usize,
    pub tries: usize,
    /// The size of the values of no fixed size, in the nodes where they are not short on average.
    pub text_bytes: usize,
}

/// What the quick loop may do at a node.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Quick {
    #[default]
    Nothing,
    Fixed,
    Text,
}

#[derive(Default)]
#[repr(align(64))]
struct Node {
    /// The label (type byte and name), cut to fit, and the mask that selects its bytes.
    label: [u8; SHORT_BYTES],
    mask: [u8; SHORT_BYTES],
    /// Where the whole label first occurred. An array item's label is only its type byte.
    label_at: u32,
    label_bytes: u32,
    quick: Quick,
    class: Class,
    is_item: bool,
    width: u32,
    /// The node for the start of the document or array that it is in.
    start: u32,
    /// The most recent successor, and its index in `successors`.
    next: u32,
    choice: u8,
    visits: u32,
    successors: Vec<u16>,
    /// The successor's index for each visit, filled in only up to the last change of successor.
    choices: Vec<u8>,
    /// The first `filled` bytes are values. The rest is spare capacity.
    bytes: Vec<u8>,
    filled: u32,
    /// For each visit, where its value ends, if values have no fixed size. The rest is spare capacity.
    ends: Vec<u32>,
}

impl Node {
    #[inline(always)]
    fn begins(&self, bytes: &[u8]) -> bool {
        let word = |bytes: &[u8], at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        let matches = |at: usize| word(bytes, at) & word(&self.mask, at) == word(&self.label, at);
        matches(0)
            && (self.label_bytes <= 8 || matches(1) && (self.label_bytes <= 16 || matches(2) && matches(3)))
    }

    #[inline(always)]
    fn is_at(&self, content: &[u8], at: u32, front: &[u8; SHORT_BYTES]) -> bool {
        let label = |at: u32| content.get(at as usize..(at + self.label_bytes) as usize);
        self.begins(front) && (self.label_bytes as usize <= SHORT_BYTES || label(at) == label(self.label_at))
    }

    /// Takes the field that `field` starts with if it is this node's, it is short and there is
    /// room. Returns its size.
    #[inline(always)]
    fn take_quickly(&mut self, field: &[u8; 2 * SHORT_BYTES + 4]) -> Option<u32> {
        if self.quick == Quick::Nothing || !self.begins(field) {
            return None;
        }
        let value = &field[self.label_bytes as usize % SHORT_BYTES..];
        let room = self.bytes.get_mut(self.filled as usize..self.filled as usize + SHORT_BYTES)?;
        if self.quick == Quick::Fixed {
            room[..16].copy_from_slice(&value[..16]);
            self.filled += self.width;
            return Some(self.label_bytes + self.width);
        }
        let text_bytes = u32::from_le_bytes(*value.first_chunk()?).wrapping_sub(1);
        if text_bytes as usize >= SHORT_BYTES || value[4 + text_bytes as usize] != 0 {
            return None;
        }
        room.copy_from_slice(&value[4..4 + SHORT_BYTES]);
        *self.ends.get_mut(self.visits as usize)? = self.filled + text_bytes;
        self.filled += text_bytes;
        Some(self.label_bytes + text_bytes + 5)
    }

    /// Takes the value at `at`, and returns its end.
    #[inline(always)]
    fn take(&mut self, content: &[u8], at: u32) -> Option<u32> {
        let (from, to, end) = match (self.class, self.label[0]) {
            (Class::Fixed, _) => (at, at + self.width, at + self.width),
            (Class::Text, _) => {
                let zero = at + 4 + length(content, at)?.checked_sub(1)?;
                (at + 4, zero, content.get(zero as usize).filter(|&&byte| byte == 0).map(|_| zero + 1)?)
            }
            (_, kind) => {
                let end = match kind {
                    kinds::BINARY => at + 5 + length(content, at)?,
                    kinds::DB_POINTER => at + 16 + length(content, at)?,
                    kinds::REGEX => after_zero(content, after_zero(content, at)?)?,
                    _ => at + length(content, at)?.max(4),
                };
                (at, end, end)
            }
        };
        let value = content.get(from as usize..to as usize)?;
        let filled = self.filled as usize;
        if self.bytes.len() < filled + value.len() + SHORT_BYTES {
            self.bytes.resize((filled + value.len()) * 5 / 4 + 8 * SHORT_BYTES, 0);
        }
        match chunk::<SHORT_BYTES>(content, from) {
            Some(more) if value.len() <= SHORT_BYTES => {
                self.bytes[filled..][..SHORT_BYTES].copy_from_slice(more)
            }
            _ => self.bytes[filled..][..value.len()].copy_from_slice(value),
        }
        self.filled += to - from;
        if self.class != Class::Fixed {
            if self.ends.len() <= self.visits as usize {
                self.ends.resize(self.visits as usize * 5 / 4 + 32, 0);
            }
            self.ends[self.visits as usize] = self.filled;
        }
        Some(end)
    }

    /// Fills `choices` up to the current visit with the most recent choice.
    #[inline(always)]
    fn catch_up(&mut self) {
        let visits = self.visits as usize;
        if visits <= self.choices.len() + 16 {
            self.choices.extend_from_slice(&[self.choice; 16]);
            self.choices.truncate(visits);
        } else {
            self.choices.resize(visits, self.choice);
        }
    }

    fn has_texts(&self) -> bool {
        matches!(self.class, Class::Text | Class::Other)
    }
}

/// The fast path: takes fields while each is the predicted successor, and is plain and short. Returns the
/// last node, and the end of its field. It calls nothing, so all that it needs stays in registers.
#[inline(always)]
fn take_quickly(nodes: &mut [Node], content: &[u8], mut current: u32, mut at: u32) -> (u32, u32) {
    let mut next = nodes[current as usize].next;
    while let Some(field) = chunk(content, at)
        && let Some(node) = nodes.get_mut(next as usize)
        && let Some(field_bytes) = node.take_quickly(field)
    {
        node.visits += 1;
        at += field_bytes;
        current = std::mem::replace(&mut next, node.next);
    }
    (current, at)
}

/// A document or an array that has begun, and the place in its parent to go on from.
#[derive(Clone, Copy)]
struct Open {
    end: u32,
    node: u32,
    index: u32,
}

#[derive(Default)]
pub struct Splitter {
    /// Nodes past `used` are kept only to reuse their memory in the next block.
    nodes: Vec<Node>,
    used: usize,
    nodes_max: usize,
    /// By a hash of the node's start and label.
    by_label: HashMap<u64, usize>,
    open: Vec<Open>,
    /// How often the predicted successor was wrong, and how many labels were tried in those cases.
    surprises: usize,
    tries: usize,
}

impl Splitter {
    pub fn reset(&mut self, nodes_max: usize) {
        self.by_label.clear();
        self.open.clear();
        self.used = 0;
        self.surprises = 0;
        self.tries = 0;
        self.nodes_max = nodes_max.min(NODES_MAX);
        self.add(END, &[0]);
        // Nothing matches it, so a new node's first guess at its successor fails.
        self.add(ROOT, &[]).label[0] = 1;
    }

    fn add(&mut self, start: usize, label: &[u8]) -> &mut Node {
        if self.used == self.nodes.len() {
            self.nodes.push(Node::default());
        }
        let node = &mut self.nodes[self.used];
        self.used += 1;
        let Node { mut successors, mut choices, bytes, ends, .. } = std::mem::take(node);
        successors.clear();
        choices.clear();
        *node = Node {
            next: ROOT as u32,
            start: start as u32,
            successors,
            choices,
            bytes,
            ends,
            ..Node::default()
        };
        node.label_bytes = label.len() as u32;
        node.label.iter_mut().zip(label).for_each(|(to, &from)| *to = from);
        node.mask[..label.len().min(SHORT_BYTES)].fill(0xff);
        node
    }

    /// Takes in the documents of `content` that start from `from` on and before `until`, and
    /// returns their end.
    /// It stops at one that `content` does not hold whole. `content` must be under 1 GiB.
    ///
    /// `None` if they are anything but BSON that the nodes can express. A reset must follow that.
    pub fn split(&mut self, content: &[u8], from: usize, until: usize) -> Option<usize> {
        let mut at = from as u32;
        while (at as usize) < until
            && let Some(end) =
                length(content, at).map(|length| at + length).filter(|&end| end as usize <= content.len())
        {
            self.split_document(content, at + 4, end)?;
            at = end;
        }
        Some(at as usize)
    }

    #[inline(always)]
    fn split_document(&mut self, content: &[u8], mut at: u32, mut end: u32) -> Option<()> {
        let (mut current, mut index) = (ROOT as u32, 0);
        self.nodes[ROOT].visits += 1;
        loop {
            (current, at) = take_quickly(&mut self.nodes, content, current, at);
            let last: [u8; SHORT_BYTES];
            let front = match chunk(content, at) {
                Some(front) => front,
                None => {
                    last = last_bytes(content, at);
                    &last
                }
            };
            let guess = self.nodes[current as usize].next;
            current = if self.nodes[guess as usize].is_at(content, at, front) {
                guess
            } else {
                self.change_successor(current, content, at, front)?
            };
            let node = &mut self.nodes[current as usize];
            at += node.label_bytes;
            if node.class == Class::Edge {
                // This catches a value that ran past its parent's end, or past the content.
                if at != end {
                    return None;
                }
                let Some(outer) = self.open.pop() else { return Some(()) };
                Open { end, node: current, index } = outer;
                continue;
            }
            if node.is_item {
                let (name, name_bytes) = item_name(index);
                if (window(front, 1) & mask(name_bytes)) as u64 != name {
                    return None;
                }
                at += name_bytes as u32;
                index += 1;
            }
            if node.class != Class::Nested {
                at = node.take(content, at)?;
                node.visits += 1;
                continue;
            }
            node.visits += 1;
            let inner_end = at + length(content, at)?;
            if self.open.len() == DEPTH_MAX || inner_end > end {
                return None;
            }
            self.open.push(Open { end, node: current, index });
            (end, current, index) = (inner_end, current + 1, 0);
            self.nodes[current as usize].visits += 1;
            at += 4;
        }
    }

    /// Returns the node at `at`, which now follows `current`.
    #[inline(never)]
    fn change_successor(
        &mut self,
        current: u32,
        content: &[u8],
        at: u32,
        front: &[u8; SHORT_BYTES],
    ) -> Option<u32> {
        self.surprises += 1;
        let is_here = |&next: &u16| self.nodes[usize::from(next)].is_at(content, at, front);
        let choice = match self.nodes[current as usize].successors.iter().position(is_here) {
            Some(choice) => choice,
            None => self.add_successor(current as usize, content, at, front)?,
        };
        self.tries += choice;
        let node = &mut self.nodes[current as usize];
        node.catch_up();
        node.choice = choice as u8;
        *node.choices.last_mut()? = node.choice;
        node.next = node.successors[choice].into();
        Some(node.next)
    }

    #[cold]
    fn add_successor(
        &mut self,
        current: usize,
        content: &[u8],
        at: u32,
        front: &[u8; SHORT_BYTES],
    ) -> Option<usize> {
        let start = self.nodes[current].start as usize;
        let next = if front[0] == 0 { END } else { self.field(start, content, at, front)? };
        let successors = &mut self.nodes[current].successors;
        successors.push(next as u16);
        (successors.len() <= SUCCESSORS_MAX).then(|| successors.len() - 1)
    }

    /// The node for the field at `at`, which may be a new one.
    fn field(&mut self, start: usize, content: &[u8], at: u32, front: &[u8; SHORT_BYTES]) -> Option<usize> {
        let is_item = self.nodes[start - 1].label[0] == kinds::ARRAY;
        let label = &content[at as usize..if is_item { at + 1 } else { after_zero(content, at)? } as usize];
        let hash = xxh3_64_with_seed(label, start as u64);
        if let Some(&known) = self.by_label.get(&hash) {
            let node = &self.nodes[known];
            return (node.start as usize == start && node.is_at(content, at, front)).then_some(known);
        }
        let id = self.used;
        let (class, width) = kinds::class_of(label[0])?;
        if id + 2 > self.nodes_max {
            return None;
        }
        self.by_label.insert(hash, id);
        let node = self.add(start, label);
        node.label_at = at;
        node.class = class;
        node.width = width as u32;
        node.is_item = is_item;
        node.quick = match class {
            _ if is_item || label.len() >= SHORT_BYTES => Quick::Nothing,
            Class::Fixed => Quick::Fixed,
            Class::Text => Quick::Text,
            _ => Quick::Nothing,
        };
        if class == Class::Nested {
            self.add(id + 1, &[]);
        }
        Some(id)
    }

    pub fn counts(&self) -> Counts {
        let nodes = &self.nodes[..self.used];
        let has_long_texts = |node: &&Node| node.has_texts() && node.filled / node.visits >= LONG_TEXT_BYTES;
        Counts {
            nodes: self.used,
            visits: nodes.iter().map(|node| node.visits as usize).sum(),
            surprises: self.surprises,
            tries: self.tries,
            text_bytes: nodes.iter().filter(has_long_texts).map(|node| node.filled as usize).sum(),
        }
    }

    /// The memory that it keeps between blocks.
    pub fn held_bytes(&self) -> usize {
        let held = |node: &Node| {
            size_of::<Node>() + node.choices.capacity() + node.bytes.capacity() + 4 * node.ends.capacity()
        };
        self.nodes.iter().map(held).sum()
    }

    /// Writes all that was taken from `content`.
    pub fn write(&mut self, content: &[u8], writer: &mut Writer, values: &mut ValueWriter) {
        let nodes = &mut self.nodes[ROOT..self.used];
        writer.size(self.used);
        // Similar fields are written together, so that the head compresses better.
        for node in &*nodes {
            writer.size(node.label_bytes as usize);
            writer.head.extend_from_slice(&content[node.label_at as usize..][..node.label_bytes as usize]);
        }
        for (id, node) in (ROOT..).zip(&*nodes) {
            writer.size(node.visits as usize);
            writer.size(node.successors.len());
            for next in node.successors.iter().map(|&next| usize::from(next)) {
                writer.size(match next {
                    END => 0,
                    later if later > id => 2 * (later - id),
                    earlier => 2 * (id - earlier) + 1,
                });
            }
        }
        for node in nodes.iter_mut().filter(|node| node.successors.len() > 1) {
            node.catch_up();
            writer.stream(&node.choices, Content::Plane);
        }
        for node in nodes.iter().filter(|node| node.width > 0 || node.has_texts()) {
            let ends = if node.has_texts() { &node.ends[..node.visits as usize] } else { &[] };
            let bytes = &node.bytes[..node.filled as usize];
            values.write(writer, Column { kind: node.label[0], width: node.width as usize, bytes, ends });
        }
    }
}

/// The length that is stored at `at`, unless it is longer than all of `content`.
#[inline(always)]
fn length(content: &[u8], at: u32) -> Option<u32> {
    Some(u32::from_le_bytes(*chunk(content, at)?)).filter(|&length| length as usize <= content.len())
}

fn after_zero(content: &[u8], at: u32) -> Option<u32> {
    Some(at + content.get(at as usize..)?.iter().position(|&byte| byte == 0)? as u32 + 1)
}

#[cold]
fn last_bytes(content: &[u8], at: u32) -> [u8; SHORT_BYTES] {
    std::array::from_fn(|place| content.get(at as usize + place).copied().unwrap_or(0))
}
