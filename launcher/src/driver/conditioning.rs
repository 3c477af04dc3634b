//! What an admission carries beside tokens and sampling settings. The launcher holds all of it until the sequence
//! ends, so that new shards can compute the sequence again.

use crate::{
    proto::shard,
    scheduler::{Salt, TwoWayRuns},
};
use bytes::Bytes;
use std::{fs::File, ops::Range, sync::Arc};

/// A token takes about so many bytes of a shard's memory.
const BYTES_PER_TOKEN: usize = 8;

#[derive(Clone, Default)]
pub struct Conditioning {
    pub adapter: Option<Arc<Adapter>>,
    /// In the order of their positions.
    pub images: Arc<[PlacedImage]>,
    /// See `Admission` in `shard.proto` for these two.
    pub pool_from: usize,
    pub second_from: usize,
}

pub struct Adapter {
    pub message: shard::Adapter,
    /// The shards read an adapter that was loaded at run time through these descriptors.
    pub _files: Vec<File>,
}

/// An image file that a shard has decoded.
pub struct Image {
    /// It stands for the file's bytes and for the caller, so that no caller can tell what another has sent.
    pub key: Salt,
    pub data: Bytes,
    pub layout: shard::ImageLayout,
}

pub struct PlacedImage {
    pub image: Arc<Image>,
    /// From its first image token to its last.
    pub positions: Range<usize>,
}

impl Conditioning {
    /// An adapter is known by its contents, since a name can be given to another one.
    pub fn adapter_salt(&self) -> Option<Salt> {
        self.adapter.as_ref().map(|adapter| Salt::new(0, "adapter", &adapter.message.digest))
    }

    /// All images have the same token, so only these keep their blocks apart.
    pub fn image_salts(&self) -> impl Iterator<Item = Salt> {
        self.images.iter().map(|placed| Salt::new(placed.positions.start, "image", placed.image.key))
    }

    pub fn image_runs(&self) -> TwoWayRuns {
        self.images.iter().map(|placed| placed.positions.clone()).collect()
    }

    pub(super) fn size_in_tokens(&self) -> usize {
        self.images.iter().map(|placed| placed.image.data.len()).sum::<usize>() / BYTES_PER_TOKEN
    }

    /// Gives its part of the admission of a sequence that is computed from `start` on.
    pub(super) fn admission(&self, start: usize) -> shard::Admission {
        let image = |PlacedImage { image, positions }: &PlacedImage| shard::Image {
            key: image.key.to_bytes(),
            data: if start < positions.end { image.data.clone() } else { Bytes::new() },
            width: image.layout.width,
            height: image.layout.height,
            position: positions.start as u32,
        };
        shard::Admission {
            adapter: self.adapter.as_ref().map(|adapter| adapter.message.clone()),
            images: self.images.iter().map(image).collect(),
            pool_from: self.pool_from as u32,
            second_from: self.second_from as u32,
            ..Default::default()
        }
    }
}
