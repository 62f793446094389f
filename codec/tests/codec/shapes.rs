//! Documents of made-up shapes. The values of a field follow one pattern, as in real collections.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const LEAF_KINDS: [u8; 23] =
    [1, 1, 2, 2, 2, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 18, 19, 0x7f, 0xff];
const EDGE_NUMBERS: [u64; 10] = [
    0,
    1,
    u64::MAX,
    1 << 63,
    (1 << 63) - 1,
    1 << 31,
    0x7ff0 << 48,
    0xfff8 << 48,
    (0x7ff0 << 48) + 1,
    1 << 52,
];

pub fn element(kind: u8, name: &[u8], value: &[u8]) -> Vec<u8> {
    [&[kind], name, &[0], value].concat()
}

pub fn document(elements: &[u8]) -> Vec<u8> {
    [&(elements.len() as u32 + 5).to_le_bytes(), elements, &[0]].concat()
}

pub fn string(text: &[u8]) -> Vec<u8> {
    [&(text.len() as u32 + 1).to_le_bytes(), text, &[0]].concat()
}

/// Documents of the shape that `seed` stands for, until they have `bytes`.
pub fn documents(seed: u64, bytes: usize) -> Vec<u8> {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut root = Field::new(&mut random, 0);
    root.kind = 3;
    root.children = (0..random.random_range(0..12)).map(|_| Field::new(&mut random, 1)).collect();
    let mut content = Vec::new();
    while content.len() < bytes {
        content.extend(root.value(&mut random));
    }
    content
}

struct Field {
    name: Vec<u8>,
    kind: u8,
    /// The chance that a document has it.
    presence: f64,
    children: Vec<Field>,
    pattern: u8,
    base: u64,
    step: u64,
    spread: u64,
    size: usize,
}

impl Field {
    fn new(random: &mut SmallRng, depth: usize) -> Self {
        let is_nested = depth < 4 && random.random_bool(0.2);
        // Names repeat, are no text, and differ only after the lengths at which the codec changes its way.
        let name_bytes = [0, 1, 1, 3, 6, 13, 14, 15, 29, 30, 31, 70][random.random_range(0..12)];
        let mut name = vec![b'n'; name_bytes];
        name.last_mut().into_iter().for_each(|last| *last = [b'a', b'0', 0xff][random.random_range(0..3)]);
        let mut bits = || random.random::<u64>() >> random.random_range(0..64);
        Self {
            name,
            base: bits(),
            step: bits(),
            spread: bits(),
            kind: if is_nested {
                random.random_range(3..=4)
            } else {
                LEAF_KINDS[random.random_range(0..LEAF_KINDS.len())]
            },
            presence: [1.0, 1.0, 1.0, 0.99, 0.5, 0.02][random.random_range(0..6)],
            children: (0..if is_nested { random.random_range(1..4) } else { 0 })
                .map(|_| Self::new(random, depth + 1))
                .collect(),
            pattern: random.random_range(0..7),
            size: [0, 1, 4, 12, 31, 32, 33, 40, 41, 200][random.random_range(0..10)],
        }
    }

    fn number(&mut self, random: &mut SmallRng) -> u64 {
        match self.pattern {
            _ if self.size == 1 && random.random_bool(0.01) => EDGE_NUMBERS[random.random_range(0..10)],
            0 => self.base,
            1 | 2 => {
                self.base = self.base.wrapping_add(self.step).wrapping_sub(if self.pattern == 1 {
                    0
                } else {
                    random.random_range(0..=self.spread)
                });
                self.base
            }
            3 => self.base.wrapping_add(self.step.wrapping_mul(random.random_range(0..300))),
            4 => EDGE_NUMBERS[random.random_range(0..10)],
            5 => random.random::<u32>().trailing_zeros().into(),
            _ => self.base.wrapping_add(random.random_range(0..=self.spread)),
        }
    }

    /// The same number gives the same bytes.
    fn bytes(&self, number: u64) -> Vec<u8> {
        let mut random = SmallRng::seed_from_u64(number);
        let length = if self.step.is_multiple_of(2) { self.size } else { random.random_range(0..=self.size) };
        let highest = [1, 9, 255][self.spread as usize % 3];
        (0..length).map(|_| random.random_range(0..=highest)).collect()
    }

    fn value(&mut self, random: &mut SmallRng) -> Vec<u8> {
        let number = self.number(random);
        let halves = [number, if self.size < 12 { self.step } else { number.rotate_left(9) }];
        match self.kind {
            1 if self.size > 4 => {
                ((number % 2_000_000) as f64 / 10_f64.powi(self.step as i32 & 7) - 3.0).to_le_bytes().into()
            }
            1 if self.size == 1 && !EDGE_NUMBERS.contains(&number) => {
                ((number % 9999) as f64 / 100.0).to_le_bytes().into()
            }
            1 | 9 | 17 | 18 => number.to_le_bytes().into(),
            16 => number.to_le_bytes()[..4].into(),
            8 => vec![number as u8],
            7 => halves.map(u64::to_be_bytes).concat()[4..].into(),
            19 => halves.map(u64::to_le_bytes).concat(),
            2 | 13 | 14 => string(&self.bytes(number)),
            5 => {
                let bytes = self.bytes(number);
                [&(bytes.len() as u32).to_le_bytes()[..], &[self.pattern], &bytes].concat()
            }
            11 => self.bytes(number).into_iter().filter(|&byte| byte > 0).chain([0, 0]).collect(),
            12 => [string(&self.bytes(number)), vec![self.pattern; 12]].concat(),
            15 => document(&[string(&self.bytes(number)), vec![5, 0, 0, 0]].concat()),
            3 => {
                let mut elements = Vec::new();
                for child in &mut self.children {
                    if random.random_bool(child.presence) {
                        elements.extend(element(child.kind, &child.name.clone(), &child.value(random)));
                    }
                }
                document(&elements)
            }
            4 => {
                let is_flat = self.children.iter().all(|child| child.children.is_empty());
                let mut elements = Vec::new();
                for index in 0..random.random_range(0..=if is_flat { self.size } else { 3 }) {
                    let pick = random.random_range(0..self.children.len());
                    let child = &mut self.children[pick];
                    elements.extend(element(child.kind, index.to_string().as_bytes(), &child.value(random)));
                }
                document(&elements)
            }
            _ => Vec::new(),
        }
    }
}
