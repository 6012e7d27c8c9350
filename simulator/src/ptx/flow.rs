//! Where the lanes of a diverged warp meet again.
//!
//! Instructions are ranked so that a join comes after both sides of its branch, and a loop's exit
//! after all of the loop. Running the lanes of the lowest rank first then brings a warp together
//! where the chip would. The text is not in that order, as compilers move rare paths to the end.

use super::{Action, Instruction};

/// A run of instructions with no branch into it or out of it.
struct BasicBlock {
    instructions: std::ops::Range<usize>,
    successors: Vec<usize>,
}

fn basic_blocks(code: &[Instruction]) -> Vec<BasicBlock> {
    let mut starts = vec![0, code.len()];
    for (place, instruction) in code.iter().enumerate() {
        match instruction.action {
            Action::Branch(target) => starts.extend([target, place + 1]),
            Action::Exit => starts.push(place + 1),
            _ => {}
        }
    }
    starts.sort_unstable();
    starts.dedup();
    let block = |(number, ends): (usize, &[usize])| {
        let last = &code[ends[1] - 1];
        let (target, jumps) = match last.action {
            Action::Branch(target) => (starts.binary_search(&target).ok(), true),
            Action::Exit => (None, true),
            _ => (None, false),
        };
        let next = (!jumps || last.guard.is_some()).then_some(number + 1);
        BasicBlock {
            instructions: ends[0]..ends[1],
            successors: target.into_iter().chain(next).collect(),
        }
    };
    starts.windows(2).enumerate().map(block).collect()
}

/// The blocks that `start` reaches through those that are `open`, in post-order. They are closed.
fn reach(start: usize, edges: &[Vec<usize>], open: &mut [bool]) -> Vec<usize> {
    let (mut stack, mut finished) = (vec![start], Vec::new());
    open[start] = false;
    while let Some(&block) = stack.last() {
        match edges[block].iter().find(|&&next| open[next]) {
            Some(&next) => {
                open[next] = false;
                stack.push(next);
            }
            None => finished.extend(stack.pop()),
        }
    }
    finished
}

/// Appends the blocks of `region` in order: its header, and then each loop or lone block of the rest.
/// With the edges into the header left out, Kosaraju's algorithm finds those in topological order.
fn order(header: usize, region: &[usize], edges: &[Vec<Vec<usize>>; 2], into: &mut Vec<usize>) {
    let [forward, backward] = edges;
    let mut open = vec![false; forward.len()];
    region.iter().for_each(|&block| open[block] = true);
    let mut reached = reach(header, forward, &mut open);
    into.extend(reached.pop());
    open.fill(false);
    reached.iter().for_each(|&block| open[block] = true);
    for &first in reached.iter().rev() {
        if open[first] {
            match &reach(first, backward, &mut open)[..] {
                [lone] => into.push(*lone),
                inner_loop => order(first, inner_loop, edges, into),
            }
        }
    }
}

pub fn rank(code: &mut [Instruction]) {
    let blocks = basic_blocks(code);
    let mut edges = [vec![Vec::new(); blocks.len()], vec![Vec::new(); blocks.len()]];
    for (from, block) in blocks.iter().enumerate() {
        for &to in &block.successors {
            edges[0][from].push(to);
            edges[1][to].push(from);
        }
    }
    let mut ordered = Vec::new();
    order(0, &(0..blocks.len()).collect::<Vec<_>>(), &edges, &mut ordered);
    let places = ordered.iter().flat_map(|&block| blocks[block].instructions.clone());
    places.enumerate().for_each(|(rank, place)| code[place].rank = rank);
}
