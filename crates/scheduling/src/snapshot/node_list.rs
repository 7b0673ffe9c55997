//! A list of nodes that can be cloned and scanned without accessing each node. Nodes are stored in copy-on-write
//! blocks, and each block computes its [`BlockSummary`] on first use.
//!
//! They lie in blocks that copies share until one changes. A block makes its [`BlockSummary`] when a plan first asks for it.

use std::{
    ops::{Index, IndexMut},
    sync::{Arc, OnceLock},
};

use itertools::Itertools;

use super::block_summary::BlockSummary;
use crate::{NodeInfo, Usage};

/// Summarising this many nodes costs about as much as parsing the pods of one node.
const MAX_BLOCK_SIZE: usize = 64;

/// A list of nodes.
#[derive(Clone, Debug, Default)]
pub struct NodeList {
    /// Each block with the index of its first node. No block is empty.
    blocks: Vec<(usize, Arc<Block>)>,
}

#[derive(Debug)]
struct Block {
    nodes: Vec<Arc<NodeInfo>>,
    summary: OnceLock<BlockSummary>,
}

/// A block is cloned only to be modified, which invalidates its summary.
impl Clone for Block {
    fn clone(&self) -> Self {
        Self::new(self.nodes.clone())
    }
}

impl Block {
    fn new(nodes: Vec<Arc<NodeInfo>>) -> Self {
        Self { nodes, summary: OnceLock::new() }
    }

    /// All modifications go through this function, which invalidates the summary.
    fn get_nodes_mut(block: &mut Arc<Self>) -> &mut Vec<Arc<NodeInfo>> {
        let block = Arc::make_mut(block);
        block.summary.take();
        &mut block.nodes
    }
}

impl NodeList {
    pub fn len(&self) -> usize {
        self.blocks.last().map_or(0, |(start, block)| start + block.nodes.len())
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&Arc<NodeInfo>> {
        let (start, block) = self.blocks.get(self.find_block(index))?;
        block.nodes.get(index - start)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<NodeInfo>> + Clone {
        self.blocks.iter().flat_map(|(_, block)| &block.nodes)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Arc<NodeInfo>> {
        self.blocks.iter_mut().flat_map(|(_, block)| Block::get_nodes_mut(block))
    }

    /// Binary search for `name`, as [`slice::binary_search`]. The nodes must be sorted by name.
    pub fn search(&self, name: &str) -> Result<usize, usize> {
        let block_index = self.blocks.partition_point(|(_, block)| *block.nodes[0].name <= *name).saturating_sub(1);
        let (start, block) = self.blocks.get(block_index).ok_or(0usize)?;
        block
            .nodes
            .binary_search_by(|node| (*node.name).cmp(name))
            .map(|offset| start + offset)
            .map_err(|offset| start + offset)
    }

    pub fn push(&mut self, node: Arc<NodeInfo>) {
        self.insert(self.len(), node);
    }

    pub fn insert(&mut self, index: usize, node: Arc<NodeInfo>) {
        let block_index = self.find_block(index);
        let Some(((start, block), later_blocks)) = self.blocks[block_index..].split_first_mut() else {
            return self.blocks.push((0, Block::new(vec![node]).into()));
        };
        later_blocks.iter_mut().for_each(|(start, _)| *start += 1);
        let nodes = Block::get_nodes_mut(block);
        nodes.insert(index - *start, node);
        if nodes.len() > MAX_BLOCK_SIZE {
            let upper_half = (*start + MAX_BLOCK_SIZE / 2, Block::new(nodes.split_off(MAX_BLOCK_SIZE / 2)).into());
            self.blocks.insert(block_index + 1, upper_half);
        }
    }

    pub fn remove(&mut self, index: usize) -> Arc<NodeInfo> {
        let block_index = self.find_block(index);
        self.blocks[block_index + 1..].iter_mut().for_each(|(start, _)| *start -= 1);
        let (start, block) = &mut self.blocks[block_index];
        let node = Block::get_nodes_mut(block).remove(index - *start);
        if block.nodes.is_empty() {
            self.blocks.remove(block_index);
        }
        node
    }

    /// What berth's nodes count against the limits.
    pub fn get_usage(&self) -> Usage {
        self.iter_blocks().map(|(_, _, summary)| summary.usage).sum()
    }

    /// Iterates over each block's start index, nodes and summary.
    pub(crate) fn iter_blocks(&self) -> impl Iterator<Item = (usize, &[Arc<NodeInfo>], &BlockSummary)> {
        self.blocks.iter().map(|(start, block)| {
            (*start, &block.nodes[..], block.summary.get_or_init(|| BlockSummary::from_nodes(&block.nodes)))
        })
    }

    fn find_block(&self, index: usize) -> usize {
        self.blocks.partition_point(|(start, _)| *start <= index).saturating_sub(1)
    }
}

impl Index<usize> for NodeList {
    type Output = Arc<NodeInfo>;

    fn index(&self, index: usize) -> &Arc<NodeInfo> {
        let (start, block) = &self.blocks[self.find_block(index)];
        &block.nodes[index - start]
    }
}

impl IndexMut<usize> for NodeList {
    fn index_mut(&mut self, index: usize) -> &mut Arc<NodeInfo> {
        let block_index = self.find_block(index);
        let (start, block) = &mut self.blocks[block_index];
        &mut Block::get_nodes_mut(block)[index - *start]
    }
}

impl FromIterator<Arc<NodeInfo>> for NodeList {
    fn from_iter<I: IntoIterator<Item = Arc<NodeInfo>>>(nodes: I) -> Self {
        let chunks = nodes.into_iter().chunks(MAX_BLOCK_SIZE);
        let blocks = chunks.into_iter().map(|nodes| Arc::new(Block::new(nodes.collect())));
        Self { blocks: (0..).step_by(MAX_BLOCK_SIZE).zip(blocks).collect() }
    }
}

impl IntoIterator for NodeList {
    type Item = Arc<NodeInfo>;
    type IntoIter = std::vec::IntoIter<Arc<NodeInfo>>;

    fn into_iter(self) -> Self::IntoIter {
        self.blocks.into_iter().flat_map(|(_, block)| Arc::unwrap_or_clone(block).nodes).collect_vec().into_iter()
    }
}
