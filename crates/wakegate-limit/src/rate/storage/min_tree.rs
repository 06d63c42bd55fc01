//! A tournament tree, which finds the lowest of a fixed number of values.

/// Stores one value per leaf. Every value starts at 0.
pub struct MinTree {
    /// Node `n` is the minimum of nodes `2n` and `2n + 1`. The second half holds the leaves.
    nodes: Vec<u64>,
}

impl MinTree {
    pub fn new(leaf_count: usize) -> Self {
        Self { nodes: vec![0; 2 * leaf_count] }
    }

    pub fn get_leaf_count(&self) -> usize {
        self.nodes.len() / 2
    }

    pub fn get_minimum(&self) -> u64 {
        self.nodes[1]
    }

    pub fn get_value(&self, leaf_index: usize) -> u64 {
        self.nodes[self.get_leaf_count() + leaf_index]
    }

    pub fn set_value(&mut self, leaf_index: usize, mut value: u64) {
        let mut node = self.get_leaf_count() + leaf_index;
        while node > 0 && self.nodes[node] != value {
            self.nodes[node] = value;
            value = value.min(self.nodes[node ^ 1]);
            node /= 2;
        }
    }

    /// Returns a leaf near `start_index` whose value is at most `limit` or, if there is none, one
    /// that has the lowest value.
    pub fn find_leaf(&self, start_index: usize, limit: u64) -> usize {
        let limit = limit.max(self.get_minimum());
        let mut node = self.get_leaf_count() + start_index;
        while self.nodes[node] > limit {
            node /= 2;
        }
        while node < self.get_leaf_count() {
            node = 2 * node + usize::from(self.nodes[2 * node] > self.nodes[2 * node + 1]);
        }
        node - self.get_leaf_count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_prefers_the_start_leaf_and_falls_back_to_the_minimum() {
        let mut tree = MinTree::new(5);
        for (leaf_index, value) in [7, 3, 9, 5, 5].into_iter().enumerate() {
            tree.set_value(leaf_index, value);
        }
        assert_eq!(
            [0, 1, 2, 3, 4].map(|start_index| tree.find_leaf(start_index, 9)),
            [0, 1, 2, 3, 4]
        );
        assert_eq!([0, 1, 2, 3, 4].map(|start_index| tree.find_leaf(start_index, 0)), [1; 5]);
    }
}
