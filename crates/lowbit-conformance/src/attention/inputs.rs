//! Inputs on which every key counts.
//!
//! With dense values, one key among 1,500 changes a result by less than the bound of a chip that rounds
//! its weights to bf16. So each value here is large in one column only. An output then comes from about
//! one key in `head_size`, and a key that is wrongly masked changes it by several percent.
//!
//! Whatever must not be read holds NaN: unused pages, tokens past a length, and queries past theirs.

use super::{Call, Damage};
use crate::check::Outcome;
use crate::products::{Held, Side};
use crate::random::Random;
use crate::reference::{Blocks, Float, Term};
use crate::views::View;
use lowbit::{Block, Device, Tensor};

/// An operand on the device, and what the reference takes it for.
pub(super) struct Rows {
    pub side: Side,
    terms: Vec<Term>,
    cols: usize,
}

impl Rows {
    fn new(
        device: &Device,
        values: &[f32],
        shape: [usize; 4],
        held: Held,
        view: View,
    ) -> Outcome<Self> {
        let (side, element, scales) = match held {
            Held::Plain(dtype) => {
                (Side::new(device, values, &shape, held, view)?, dtype, vec![1.0; values.len()])
            }
            Held::In(scheme) => {
                // A NaN spoils its scale too, unless other tokens share that scale.
                let own_scales = matches!(scheme.block(), Block::Row | Block::Tile { rows: 1, .. });
                let kept = |&value: &f32| if value.is_nan() && !own_scales { 0.0 } else { value };
                let kept: Vec<_> = values.iter().map(kept).collect();
                let mut blocks = Blocks::quantize(&kept, &shape, scheme);
                for (code, _) in blocks.codes.iter_mut().zip(values).filter(|it| it.1.is_nan()) {
                    *code = Float::of(scheme.element()).nan();
                }
                let scales = (0..values.len()).map(|i| blocks.scale_of(i)).collect();
                (Side::of_blocks(device, &blocks, &shape, scheme, view)?, scheme.element(), scales)
            }
        };
        let float = Float::of(element);
        let smallest_normal = float.magnitude(1 << float.mantissa);
        let term = |(&value, scale): (&f32, f32)| {
            let least = if value == 0.0 { 0.0 } else { smallest_normal * f64::from(scale) };
            Term { value: value.into(), magnitude: f64::from(value.abs()).max(least) }
        };
        let terms = side.values().iter().zip(scales).map(term).collect();
        Ok(Self { side, terms, cols: shape[3] })
    }

    pub fn row(&self, row: usize) -> &[Term] {
        &self.terms[row * self.cols..][..self.cols]
    }
}

/// Where tokens are. A cache with no page table has one page for each sequence.
pub(super) struct Pages {
    count: usize,
    size: usize,
    /// Each sequence's pages.
    table: Vec<Vec<u32>>,
}

impl Pages {
    fn new(call: &Call, random: &mut Random) -> Self {
        let Some(size) = call.page_size else {
            let table = (0..call.batch as u32).map(|sequence| vec![sequence]).collect();
            return Self { count: call.batch, size: call.capacity, table };
        };
        let needed = |sequence: usize, page: usize| {
            let seen = |token| (0..call.queries).any(|query| call.sees(sequence, query, token));
            (page * size..(page + 1) * size).any(seen)
        };
        // Page 0 and the last page stay unused, as a kernel may send a bad page number to either.
        let (width, mut table) = (call.capacity / size, Vec::new());
        let count = call.batch * width + 2;
        let mut free: Vec<_> = (1..count as u32 - 1).collect();
        for sequence in 0..call.batch {
            let entry = |page| match needed(sequence, page) {
                true => free.swap_remove(random.below(free.len())),
                false => random.pick(&[0, count as u32, 1 << 31, u32::MAX]),
            };
            table.push((0..width).map(entry).collect::<Vec<_>>());
        }
        Self { count, size, table }
    }

    /// The row of k and of v that holds a token, if its page is in use.
    pub fn row(&self, call: &Call, sequence: usize, kv_head: usize, token: usize) -> Option<usize> {
        let page = self.table[sequence][token / self.size] as usize;
        let in_use = call.page_size.is_none() || (1..self.count).contains(&page);
        in_use.then(|| (page * call.kv_heads + kv_head) * self.size + token % self.size)
    }
}

pub(super) struct Inputs {
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    pub lengths: Option<Tensor>,
    pub query_lengths: Option<Tensor>,
    pub table: Option<Tensor>,
    pub pages: Pages,
}

impl Inputs {
    pub fn new(device: &Device, call: &Call) -> Outcome<Self> {
        let Call { batch, heads, kv_heads, queries, head_size, .. } = *call;
        let mut random = Random::new((call.capacity * head_size + queries) as u64);
        let mut pages = Pages::new(call, &mut random);
        let shape = [pages.count, kv_heads, pages.size, head_size];
        let mut k = vec![f32::NAN; shape.iter().product()];
        let mut v = k.clone();
        for (sequence, kv_head) in (0..batch * kv_heads).map(|i| (i / kv_heads, i % kv_heads)) {
            for token in 0..call.length(sequence).min(call.capacity) {
                if let Some(row) = pages.row(call, sequence, kv_head, token) {
                    let row = row * head_size..(row + 1) * head_size;
                    k[row.clone()].copy_from_slice(&key(call, token, &mut random));
                    v[row].copy_from_slice(&value(call, token, &mut random));
                }
            }
        }
        for &damage in call.damage {
            let (operand, sequence, token) = match damage {
                Damage::Key { sequence, token } => (&mut k, sequence, token),
                Damage::Value { sequence, token } => (&mut v, sequence, token),
                Damage::Page { sequence, token } => {
                    pages.table[sequence][token / pages.size] = pages.count as u32;
                    continue;
                }
            };
            let row = pages.row(call, sequence, 0, token).expect("a damaged token is in use");
            operand[row * head_size + 5] = f32::NAN;
        }
        let rows = 0..batch * heads * queries;
        let q: Vec<_> = rows.flat_map(|row| query(call, row, &mut random)).collect();

        let upload = |lengths: &[u32]| device.tensor(lengths, [batch]);
        let table = |size| device.tensor(&pages.table.concat(), [batch, call.capacity / size]);
        let ([q_view, k_view, v_view], q_shape) = (call.views, [batch, heads, queries, head_size]);
        Ok(Self {
            q: Rows::new(device, &q, q_shape, Held::Plain(call.q), q_view)?,
            k: Rows::new(device, &k, shape, call.k, k_view)?,
            v: Rows::new(device, &v, shape, call.v, v_view)?,
            lengths: call.lengths.map(upload).transpose()?,
            query_lengths: call.query_lengths.map(upload).transpose()?,
            table: call.page_size.map(table).transpose()?,
            pages,
        })
    }
}

/// A query whose scores have a deviation of about 1, so that no key's weight is negligible.
fn query(call: &Call, row: usize, random: &mut Random) -> Vec<f32> {
    let (scale, head) = (call.scale() as f32, row / call.queries);
    if row % call.queries >= call.query_length(head / call.heads) {
        return vec![f32::NAN; call.head_size];
    }
    let size = 1.0 / (scale * (call.head_size as f32).sqrt());
    let mut query: Vec<_> = (0..call.head_size).map(|_| size * random.normal()).collect();
    if call.large_scores {
        query[0] = if head.is_multiple_of(2) { 15.0 } else { -15.0 } / scale;
    }
    query
}

/// A key whose blocks differ in size, so that a scale in the wrong place shows.
fn key(call: &Call, token: usize, random: &mut Random) -> Vec<f32> {
    let mut key = random.normals(call.head_size);
    for block in key.chunks_mut(16) {
        let size = random.pick(&[0.25, 0.75, 1.5]);
        block.iter_mut().for_each(|value| *value *= size);
    }
    if call.large_scores {
        let jump = if token + 10 >= call.capacity { 7.0 } else { 0.0 };
        key[0] = 7.0 + 4.0 * token as f32 / call.capacity as f32 + jump;
    }
    key
}

fn value(call: &Call, token: usize, random: &mut Random) -> Vec<f32> {
    let small = 4.0 / call.head_size as f32;
    let mut value: Vec<_> = (0..call.head_size).map(|_| small * random.normal()).collect();
    value[token * 11 % call.head_size] = random.pick(&[-1.0, 1.0]) * (7 + random.below(12)) as f32;
    value
}
