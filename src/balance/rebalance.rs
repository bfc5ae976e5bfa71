//! Which watches move when `--rebalance-watches` is on.

/// Takes the number of watches on each usable backend. Returns the index of the backend to move watches away from in
/// this round, and how many to move.
///
/// A round moves a tenth of the surplus, because every worker acts on the same counts at once.
pub fn next_moves(watches: &[usize]) -> Option<(usize, usize)> {
    let (fullest, max) = watches.iter().copied().enumerate().max_by_key(|(_, count)| *count)?;
    let least = watches.iter().copied().min()?;
    let mean = watches.iter().sum::<usize>() / watches.len();
    // Moving one watch narrows the gap by two, so a gap of one would only be reversed.
    let tolerance = (mean / 10).max(1);
    (max - least > tolerance).then(|| (fullest, ((max - mean) / 10).clamp(1, MAX_PER_ROUND)))
}

const MAX_PER_ROUND: usize = 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_backend_is_refilled_with_no_move_wasted() {
        let (mut watches, mut moved) = ([600, 600, 0], 0);
        while let Some((from, count)) = next_moves(&watches) {
            watches[from] -= count;
            watches[2] += count;
            moved += count;
        }
        assert!(
            watches.iter().all(|count| (360..=440).contains(count)) && moved <= 400,
            "{watches:?} {moved}"
        );
    }

    #[test]
    fn an_even_spread_is_left_alone() {
        for watches in [&[][..], &[7], &[1, 0, 0], &[3, 4, 4], &[1040, 1000, 960]] {
            assert_eq!(next_moves(watches), None, "{watches:?}");
        }
    }
}
