//! A request's images. They are taken out of its body and shown to a shard before the prompt is made, since the
//! tokens that stand for an image follow from its size. The launcher itself decodes no pixel.

mod fetch;
mod hosts;
mod sources;

use super::{
    Accepted, Job, Service,
    body::Body,
    conversation::Place,
    error::{ApiError, Result},
    fields::{self, Routes},
    validate,
    workers::LONG_BODY,
};
use crate::{
    driver::{Image, PlacedImage, Unanswered},
    proto::shard,
    scheduler::Salt,
    text::conversation::{self, Part, Role},
};
use bytes::Bytes;
pub use hosts::ImageHosts;
use sha2::{Digest, Sha256};
pub use sources::{Content, Source, TAKEN_IMAGE};
use std::{borrow::Cow, sync::Arc};

/// Anthropic allows as many in a request.
const MAX_IMAGES: usize = 600;
/// On its way to a shard, a file is in the launcher's buffer and in two of the shard's.
const COPIES_FOR_EACH_SHARD: usize = 3;

impl Service {
    /// Refuses the image at this path, unless the model takes images.
    fn check_takes_images(&self, path: &str) -> Result<()> {
        let complaint = match (&self.images, self.tower_left_out.as_str()) {
            (Some(_), _) => return Ok(()),
            (None, "") => "is an image, and this model takes only text",
            // The reason may hold a path, so it stays in the log.
            (None, _) => {
                "is an image, and this server runs the model without its vision tower. Its log says why"
            }
        };
        Err(ApiError::invalid(path, complaint))
    }
}

impl Accepted {
    /// Takes the images out of the body. `must_fit` is false for a request that only counts tokens.
    pub(super) async fn take_images(
        &mut self,
        mut body: Body,
        route: Routes,
        must_fit: bool,
    ) -> Result<Body> {
        let (length, takes_images) = (body.size.bytes, self.service.images.is_some());
        let take = move || {
            let sources = match route {
                // For other models this is Markdown like any other, as in TGI.
                fields::TGI if takes_images => sources::in_markdown(&body.json),
                fields::CHAT | fields::RESPONSES | fields::MESSAGES => sources::take_parts(&mut body.json)?,
                _ => Vec::new(),
            };
            if !sources.is_empty() {
                body.measure_again();
            }
            Ok::<_, ApiError>((sources, body))
        };
        let (sources, mut body) =
            self.service.workers.for_body(length).run_if(length > LONG_BODY, take).await??;
        self.receive_images(sources, must_fit).await?;
        body.give_back_spare_memory();
        Ok(body)
    }

    pub(super) async fn receive_images(&mut self, sources: Vec<Source>, must_fit: bool) -> Result<()> {
        let Some(first) = sources.first() else { return Ok(()) };
        self.service.check_takes_images(&first.path)?;
        if let Some(excess) = sources.get(MAX_IMAGES) {
            return Err(ApiError::invalid(
                &excess.path,
                format!("is one more than the {MAX_IMAGES} images of a request"),
            ));
        }
        self.outwait_recovery().await?;
        let (count, mut images) = (sources.len(), Vec::new());
        let (mut tokens, mut fetchable) = (0, self.service.options.payload_limit);
        for Source { path, content } in sources {
            let data = match content {
                Content::Url(url) if !sources::is_data_url(&url) => {
                    let data = fetch::fetch(self, &path, &url, fetchable).await?;
                    fetchable -= data.len();
                    Content::File(data)
                }
                content => content,
            };
            let image = self.describe(&path, data).await?;
            tokens += image.layout.image_tokens as usize;
            images.push(Arc::new(image));
            // This also bounds the pixels that one request can have decoded.
            if must_fit && tokens > self.service.max_input_tokens {
                return Err(validate::too_long(
                    &self.service,
                    "images",
                    "about ",
                    tokens * count / images.len(),
                ));
            }
        }
        self.given_images = images.into();
        Ok(())
    }

    async fn describe(&self, path: &str, content: Content) -> Result<Image> {
        let refuse = |complaint: &str| ApiError::invalid(path, format!("is an image that {complaint}"));
        let (service, length) = (&self.service, content.len());
        let mut lease =
            self.account.take(length * (1 + COPIES_FOR_EACH_SHARD * service.shards as usize)).await?;
        let decode = move || {
            let file = content.into_file().map(|data| (Sha256::digest(&data), data));
            (file, lease)
        };
        let file;
        (file, lease) = service.workers.for_body(length).run_if(length > LONG_BODY, decode).await?;
        let (digest, data): (_, Bytes) = file.ok_or_else(|| refuse("is not valid base64"))?;
        lease.shrink_to(data.len() * (1 + COPIES_FOR_EACH_SHARD * service.shards as usize));
        lease.keep();

        let key = Salt::new(0, "image file", (&self.salts, &digest[..]));
        let question = shard::Image { key: key.to_bytes(), data: data.clone(), ..Default::default() };
        let layout = service.driver.describe_image(question).await.map_err(|why| match why {
            Unanswered::Closed(closed) => closed.into(),
            Unanswered::Failed => refuse("makes the decoder fail"),
        })?;
        if layout.problem.is_empty() { Ok(Image { key, data, layout }) } else { Err(refuse(&layout.problem)) }
    }
}

impl Job {
    /// The part of a conversation that stands for the request's image with this index.
    pub(super) fn image_part(&self, index: usize) -> Option<Part> {
        let text = self.given_images.get(index)?.layout.text.as_str().into();
        Some(Part::Image(conversation::Image { index, text }))
    }

    /// Reads a part of a message's content, if an image has been taken out of it and the role can show one.
    pub(super) fn image_at(&self, part: &Place, role: &Role) -> Option<Part> {
        self.image_part(sources::index_of(part.value).filter(|_| *role == Role::User || role.is_tool())?)
    }

    /// What the images add to a prompt's text.
    pub(super) fn image_text_bytes(&self) -> usize {
        self.given_images.iter().map(|image| image.layout.text.len()).sum()
    }

    /// TGI's `inputs`, with each image's tokens in place of its Markdown.
    pub(super) fn with_image_tokens<'a>(&self, inputs: &'a str) -> Result<Cow<'a, str>> {
        let Some(spelling) = self.images.as_ref().filter(|_| !self.given_images.is_empty()) else {
            return Ok(inputs.into());
        };
        self.keep(inputs.len() + 2 * self.image_text_bytes())?;
        let mut texts = self
            .given_images
            .iter()
            .map(|image| spelling.marker.replace(&spelling.placeholder, &image.layout.text));
        Ok(sources::MARKDOWN.replace_all(inputs, |_: &regex::Captures| texts.next().unwrap_or_default()))
    }

    /// Finds these of the request's images in a prompt, which has them in this order.
    pub(super) fn place_images(
        &self,
        field: &str,
        order: impl Iterator<Item = usize>,
        prompt: impl Iterator<Item = u32>,
    ) -> Result<Arc<[PlacedImage]>> {
        let Some(spelling) = self.images.as_ref().filter(|_| !self.given_images.is_empty()) else {
            return Ok(Arc::default());
        };
        let mut positions =
            prompt.enumerate().filter(|&(_, id)| id == spelling.token_id).map(|(position, _)| position);
        let placed = order.map(|index| {
            let (image, own) = (self.given_images[index].clone(), positions.by_ref());
            let first = own.next()?;
            let last = (1..image.layout.image_tokens).try_fold(first, |_, _| own.next())?;
            Some(PlacedImage { image, positions: first..last + 1 })
        });
        match (placed.collect::<Option<Arc<[_]>>>(), positions.next()) {
            (Some(placed), None) if placed.len() == self.given_images.len() => Ok(placed),
            (_, Some(_)) => {
                Err(ApiError::invalid(field, "spells the model's image token, beside its images"))
            }
            _ => Err(ApiError::invalid(
                field,
                "would lose an image, or a part of one, as it is cut or rendered",
            )),
        }
    }
}
