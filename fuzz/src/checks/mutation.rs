//! Changes to BSON that keep its lengths right. Changes to bytes alone seldom get past the first length.

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use tidemark_model::raw::{self, Element, kind};

use super::{documents, is_framed};

/// Changes some bytes in any way that leaves at most the given number of them.
pub type Scramble<'a> = &'a dyn Fn(&mut Vec<u8>, usize);

const GROWTH_BYTES: usize = 32;

pub fn mutate(input: &[u8], seed: u64, scramble: Scramble<'_>) -> Vec<u8> {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut documents = documents(input);
    let mut all = Vec::new();
    if documents.iter().all(|document| is_framed(document)) {
        documents.iter().for_each(|document| gather(document, &mut all));
    }
    if all.is_empty() || random.random_ratio(1, 8) {
        return scrambled(input, GROWTH_BYTES, scramble);
    }
    let [from, to] = [(); 2].map(|()| random.random_range(0..documents.len()));
    match random.random_range(0..16) {
        0 => _ = documents.remove(from),
        1 => documents.insert(to, documents[from]),
        _ => {
            let [victim, donor] = [(); 2].map(|()| *all.choose(&mut random).unwrap());
            let (new, mut out) = (substitute(victim, donor, &mut random, scramble), Vec::new());
            documents.iter().for_each(|document| rebuild(document, victim, &new, &mut out));
            return out;
        }
    }
    documents.concat()
}

fn gather<'a>(document: &'a [u8], all: &mut Vec<Element<'a>>) {
    for element in raw::elements(document).flatten() {
        all.push(element);
        element.as_document().inspect(|inner| gather(inner, all));
    }
}

fn scrambled(bytes: &[u8], growth: usize, scramble: Scramble<'_>) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let length_max = (bytes.len() + growth).max(1);
    scramble(&mut bytes, length_max);
    bytes
}

/// The encoded elements that take the place of `victim`.
fn substitute(
    victim: Element<'_>,
    donor: Element<'_>,
    random: &mut SmallRng,
    scramble: Scramble<'_>,
) -> Vec<u8> {
    let encode = |kind, name: &[u8], value: &[u8]| [&[kind], name, b"\0", value].concat();
    let Element { kind, name, value } = victim;
    let intact = encode(kind, name, value);
    let length = |bytes: usize| (bytes as u32).to_le_bytes();
    match (random.random_range(0..10), victim.as_str()) {
        (0, _) => Vec::new(),
        (1, _) => [intact, encode(donor.kind, donor.name, donor.value)].concat(),
        (2, _) => encode(kind, donor.name, value),
        (3 | 4, _) => encode(donor.kind, name, donor.value),
        (5, _) => encode(kind, &scrambled(name, GROWTH_BYTES, scramble), value),
        (6, _) => encode(kind::DOCUMENT, name, &[&length(intact.len() + 5), &intact[..], b"\0"].concat()),
        (_, Some(text)) => {
            let text = scrambled(text.as_bytes(), GROWTH_BYTES, scramble);
            encode(kind, name, &[&length(text.len() + 1), &text[..], b"\0"].concat())
        }
        (_, None) => {
            let mut changed = scrambled(value, 0, scramble);
            changed.resize(value.len(), 0);
            encode(kind, name, &changed)
        }
    }
}

fn rebuild(document: &[u8], victim: Element<'_>, new: &[u8], out: &mut Vec<u8>) {
    let start = raw::open_document(out);
    for element in raw::elements(document).flatten() {
        if std::ptr::eq(element.name, victim.name) {
            out.extend_from_slice(new);
        } else if let Some(inner) = element.as_document() {
            raw::push_element(out, element.kind, element.name, &[]);
            rebuild(inner, victim, new, out);
        } else {
            raw::push_element(out, element.kind, element.name, element.value);
        }
    }
    raw::close_document(out, start);
}
