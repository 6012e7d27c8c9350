//! The Hadamard rotation of one block, with no signs.

/// By the definition: entry `(i, j)` of Sylvester's matrix is -1 if `i` and `j` share an odd number of bits.
pub fn rotate_exactly(block: &[f32]) -> Vec<f64> {
    let entry = |i: usize, j: usize| if (i & j).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
    let row = |i| block.iter().enumerate().map(|(j, &x)| entry(i, j) * f64::from(x)).sum::<f64>();
    (0..block.len()).map(|i| row(i) / (block.len() as f64).sqrt()).collect()
}

/// With the f32 arithmetic that the contract fixes.
pub fn rotate(block: &[f32]) -> Vec<f32> {
    let flushed = |&x: &f32| if f64::from(x).abs() < 2f64.powi(-99) { 0.0 } else { x };
    let factor = (block.len() as f64).sqrt().recip() as f32;
    sums(block.iter().map(flushed).collect()).into_iter().map(|sum| sum * factor).collect()
}

/// `H(2n)·[a, b] = [H(n)·(a + b), H(n)·(a - b)]`.
fn sums(values: Vec<f32>) -> Vec<f32> {
    if values.len() == 1 {
        return values;
    }
    let (first, second) = values.split_at(values.len() / 2);
    let pairs = first.iter().zip(second);
    [sums(pairs.clone().map(|(a, b)| a + b).collect()), sums(pairs.map(|(a, b)| a - b).collect())]
        .concat()
}
