//! Attention that reads the cache straight into registers. With few queries each key is used once,
//! so staging it would only add a copy. It needs no matrix instruction and little shared memory.

use super::problem::{MASKED, NO_MAXIMUM, Problem, Work};
use crate::isa::Target;
use crate::isa::arithmetic::exp2;
use crate::isa::occupancy::allow_all_registers;
use crate::isa::team::{Fold, reduce_each, reduce_strided};
use crate::tile::NO_ROW;
use crate::view::{AnyView, AnyViewMut, Run, Values};
use cubecl::prelude::*;

/// The comptime shape of [`streamed_attention()`]. A *team* of adjacent units shares each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamedPlan {
    /// The queries that a cube takes.
    pub lines: usize,
    /// The values of a head that each unit takes: a multiple of 16 that divides the head size.
    pub len: usize,
    /// The units of a team: a power of two. Those past the end of the head are idle.
    pub team: usize,
    /// The teams of a cube: a power of two.
    pub teams: usize,
    /// The keys that a team takes at each step.
    pub keys: usize,
    /// The chip.
    pub target: Target,
}

impl StreamedPlan {
    /// The units of a cube.
    pub const fn units(self) -> usize {
        self.team * self.teams
    }

    /// The keys that a cube takes at each step.
    pub const fn step(self) -> usize {
        self.keys * self.teams
    }

    /// Whether a cube joins its teams' results, which is cheap only within a plane.
    fn joins_teams(self) -> bool {
        self.units() <= self.target.plane_width()
    }

    /// The partial results that each cube writes for each query.
    pub fn parts(self) -> usize {
        if self.joins_teams() { 1 } else { self.teams }
    }
}

/// The online softmax of a cube's lines, over one team's keys.
#[derive(CubeType)]
struct Softmax {
    maximum: Values,
    total: Values,
    /// This unit's part of each line's weighted sum of values.
    sums: Values,
    #[cube(comptime)]
    plan: StreamedPlan,
}

/// Computes a few queries against one split of their keys, for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn streamed_attention(
    q: &AnyView,
    k: &AnyView,
    v: &AnyView,
    problem: &Problem,
    results: &mut AnyViewMut,
    #[comptime] plan: StreamedPlan,
) {
    let (lines, len) = (plan.lines, plan.len);
    allow_all_registers(plan.target);
    let work = problem.work(lines, plan.step());
    let team = UNIT_POS as usize / plan.team;
    let own = Run::new(0usize, UNIT_POS as usize % plan.team, len);
    let mut queries = Values::zeros(lines * len);
    #[unroll]
    for line in 0..lines {
        let query = q.read(&own.in_row(problem.query_row(&work, line)));
        #[unroll]
        for i in 0..len {
            queries.set(line * len + i, query.get(i));
        }
    }

    let mut softmax = Softmax {
        maximum: Values::zeros(lines).map(|_zero| NO_MAXIMUM.runtime()),
        total: Values::zeros(lines),
        sums: Values::zeros(lines * len),
        plan,
    };
    let mut broken = 0u32;
    for first in range_stepped(work.first_key, work.end_key, plan.step()) {
        // Adjacent teams take adjacent keys, so that together they read whole cache lines.
        let mut rows = Array::<usize>::new(plan.keys);
        let mut dots = Array::<u32>::new(plan.keys * lines);
        #[unroll]
        for i in 0..plan.keys {
            let key = first + team + i * plan.teams;
            rows[i] = problem.cache_row(&work, key);
            broken |= (key < work.end_key && rows[i] == NO_ROW) as u32;
            let products = dot_products(k, &own.in_row(rows[i]), &queries, lines);
            #[unroll]
            for line in 0..lines {
                dots[i * lines + line] = products.get(line).to_bits();
            }
        }
        reduce_each(&mut dots, plan.keys * lines, Fold::Sum, plan.team, plan.units(), plan.target);

        let mut scores = Values::zeros(plan.keys * lines);
        #[unroll]
        for i in 0..plan.keys * lines {
            let (key, seen) =
                (first + team + i / lines * plan.teams, problem.visible(&work, i % lines));
            let visible = key >= seen.first && key < usize::min(seen.end, work.end_key);
            scores.set(i, select(visible, f32::from_bits(dots[i]) * work.score_scale, MASKED));
        }
        let weights = softmax.weigh(&scores);
        #[unroll]
        for i in 0..plan.keys {
            softmax.add_value(v, &own.in_row(rows[i]), &weights, i);
        }
    }

    if plan.joins_teams() {
        broken = softmax.join_teams(broken);
    }
    if team < plan.parts() {
        softmax.store(results, problem, &work, &own, work.split * plan.parts() + team, broken != 0);
    }
}

/// Each line's dot product with a run of a key. Scales multiply the sums, and not each value.
#[cube]
fn dot_products(k: &AnyView, run: &Run, queries: &Values, #[comptime] lines: usize) -> Values {
    let len = comptime![run.len];
    let key = k.read_unscaled(run);
    let together = comptime![k.kind.values_sharing_a_scale(len)];
    let mut products = Values::zeros(lines);
    #[unroll]
    for first in range_stepped(0usize, len, together) {
        let scale = k.scale(run.row(), run.col() + first);
        #[unroll]
        for line in 0..lines {
            let mut sum = 0.0f32;
            #[unroll]
            for i in first..first + together {
                sum += queries.get(line * len + i) * key.get(i);
            }
            let product = products.get(line) + sum * scale;
            products.set(line, product);
        }
    }
    products
}

#[cube]
impl Softmax {
    /// Raises a line's maximum, and shrinks what has been summed under the old one.
    fn raise(&mut self, #[comptime] line: usize, maximum: f32) {
        let plan = comptime![self.plan];
        let decay = exp2(self.maximum.get(line) - maximum, plan.target);
        self.maximum.set(line, maximum);
        self.total.array[line] *= decay;
        #[unroll]
        for i in line * plan.len..(line + 1) * plan.len {
            self.sums.array[i] *= decay;
        }
    }

    /// The weights of a step's scores, which are laid out as `[key][line]`.
    fn weigh(&mut self, scores: &Values) -> Values {
        let plan = comptime![self.plan];
        let mut weights = Values::zeros(plan.keys * plan.lines);
        #[unroll]
        for line in 0..plan.lines {
            let mut maximum = self.maximum.get(line);
            #[unroll]
            for key in 0..plan.keys {
                maximum = f32::max(maximum, scores.get(key * plan.lines + line));
            }
            self.raise(line, maximum);
            #[unroll]
            for key in 0..plan.keys {
                let weight = exp2(scores.get(key * plan.lines + line) - maximum, plan.target);
                weights.set(key * plan.lines + line, weight);
                self.total.array[line] += weight;
            }
        }
        weights
    }

    /// Adds a run of the value of the step's key number `key` to every line.
    fn add_value(&mut self, v: &AnyView, run: &Run, weights: &Values, #[comptime] key: usize) {
        let plan = comptime![self.plan];
        let len = plan.len;
        let value = v.read_unscaled(run);
        let together = comptime![v.kind.values_sharing_a_scale(len)];
        #[unroll]
        for first in range_stepped(0usize, len, together) {
            let scale = v.scale(run.row(), run.col() + first);
            #[unroll]
            for line in 0..plan.lines {
                let weight = weights.get(key * plan.lines + line) * scale;
                #[unroll]
                for i in first..first + together {
                    self.sums.array[line * len + i] += weight * value.get(i);
                }
            }
        }
    }

    /// Gives every team the softmax over all the cube's keys, and whether any was `broken`.
    fn join_teams(&mut self, broken: u32) -> u32 {
        let plan = comptime![self.plan];
        #[unroll]
        for line in 0..plan.lines {
            let maximum = over_teams(self.maximum.get(line).to_bits(), Fold::MaxF32, plan);
            self.raise(line, f32::from_bits(maximum));
        }
        let total = self.total.map(|it| f32::from_bits(over_teams(it.to_bits(), Fold::Sum, plan)));
        let sums = self.sums.map(|it| f32::from_bits(over_teams(it.to_bits(), Fold::Sum, plan)));
        self.total.assign(&total);
        self.sums.assign(&sums);
        over_teams(broken, Fold::Max, plan)
    }

    fn store(
        &self,
        results: &mut AnyViewMut,
        problem: &Problem,
        work: &Work,
        own: &Run,
        part: usize,
        broken: bool,
    ) {
        let (plan, kind) = comptime![(self.plan, problem.kind)];
        #[unroll]
        for line in 0..plan.lines {
            let (row, total) = (problem.result_row(work, line, part), self.total.get(line));
            let mut values = Values::zeros(plan.len);
            #[unroll]
            for i in 0..plan.len {
                values.set(i, work.normalise(self.sums.get(line * plan.len + i), total, broken));
            }
            if own.col() < kind.head_size {
                results.write(&own.in_row(row), &values);
            }
            if kind.partial {
                if own.col() == 0 {
                    results.set(row, kind.head_size, self.maximum.get(line));
                    results.set(row, kind.head_size + 1, total);
                }
            }
        }
    }
}

/// Folds a value over the units that have the same place in each team.
#[cube]
fn over_teams(value: u32, #[comptime] fold: Fold, #[comptime] plan: StreamedPlan) -> u32 {
    let mut values = Array::<u32>::new(1usize);
    values[0] = value;
    reduce_strided(&mut values, 1usize, fold, plan.teams, plan.team, plan.units(), plan.target);
    values[0]
}
