//! The order of tables that foreign keys link. No I/O.

/// `child` refers to `parent`, both by their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub child: usize,
    pub parent: usize,
    /// The child's rows can be written without it first, and be given it afterwards.
    pub can_wait: bool,
}

/// Parents before their children. A cycle is opened where its edges can wait, if it has such a place.
pub fn parents_first(count: usize, edges: &[Edge]) -> Vec<usize> {
    let mut order = Vec::with_capacity(count);
    let mut is_placed = vec![false; count];
    while order.len() < count {
        let mut waits = vec![(false, false); count];
        for edge in edges.iter().filter(|edge| !is_placed[edge.parent] && edge.child != edge.parent) {
            waits[edge.child] = (waits[edge.child].0 || !edge.can_wait, true);
        }
        let is_awaited = |table: usize| {
            edges.iter().any(|edge| edge.parent == table && !is_placed[edge.child] && edge.child != table)
        };
        let next = (0..count)
            .filter(|&table| !is_placed[table])
            .min_by_key(|&table| (waits[table], waits[table].1 && !is_awaited(table)));
        order.extend(next);
        next.into_iter().for_each(|table| is_placed[table] = true);
    }
    order
}

/// The sets of tables that are linked, directly or not, each with children before their parents.
/// Read in that order, no child refers to a parent that was added after the parents were read.
pub fn groups(count: usize, edges: &[Edge]) -> Vec<Vec<usize>> {
    let mut group_of: Vec<usize> = (0..count).collect();
    for edge in edges {
        let (one, other) = (group_of[edge.child], group_of[edge.parent]);
        group_of
            .iter_mut()
            .filter(|group| **group == one.max(other))
            .for_each(|group| *group = one.min(other));
    }
    let mut groups = vec![Vec::new(); count];
    let order = if edges.is_empty() { (0..count).collect() } else { parents_first(count, edges) };
    order.into_iter().rev().for_each(|table| groups[group_of[table]].push(table));
    groups.retain(|group| !group.is_empty());
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edges(list: &[(usize, usize, bool)]) -> Vec<Edge> {
        list.iter().map(|&(child, parent, can_wait)| Edge { child, parent, can_wait }).collect()
    }

    #[test]
    fn a_cycle_is_opened_where_it_can_wait() {
        assert_eq!(
            parents_first(
                4,
                &edges(&[(0, 1, true), (1, 2, false), (2, 3, false), (3, 1, true), (2, 2, false)])
            ),
            [3, 2, 1, 0]
        );
    }

    #[test]
    fn linked_tables_form_one_group() {
        assert_eq!(groups(5, &edges(&[(0, 3, false), (4, 3, false)])), [vec![4, 0, 3], vec![1], vec![2]]);
    }
}
