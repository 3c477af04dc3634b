//! Puts images into a prompt. The template writes a placeholder for each, which then gives way to the tokens that
//! the image's size calls for.

use super::shape::ImageForm;
use crate::{
    proto::control,
    text::conversation::{Image, Message},
};

/// Templates take images as parts of a message, but most not in a tool's result, and some not at all. Where they
/// do not, the image's marker goes into the message's text.
const FORMS: [fn(&str) -> ImageForm; 3] =
    [|_| ImageForm::Parts, |marker| ImageForm::InlineInResults(marker), |marker| ImageForm::Inline(marker)];

/// `render` applies the template to the messages. The result has the images in the order of the prompt.
pub fn render_with_images(
    spelling: Option<&control::Images>,
    messages: &[Message],
    render: impl Fn(ImageForm) -> Result<String, String>,
) -> Result<(String, Vec<Image>), String> {
    let images: Vec<_> = messages.iter().flat_map(Message::images).cloned().collect();
    let Some(spelling) = spelling.filter(|_| !images.is_empty()) else {
        return Ok((render(ImageForm::Parts)?, images));
    };
    let mut refusal = None;
    for form in FORMS {
        match render(form(&spelling.marker)) {
            // A user's text is guarded, and so cannot spell the placeholder.
            Ok(text) if text.matches(&spelling.placeholder).count() == images.len() => {
                let layouts = images.iter().map(|image| &*image.text).chain([""]);
                let pieces = text.split(&spelling.placeholder).zip(layouts).flat_map(<[_; 2]>::from);
                return Ok((pieces.collect(), images));
            }
            Ok(_) => {}
            Err(error) => _ = refusal.get_or_insert(error),
        }
    }
    Err(refusal.unwrap_or_else(|| "it does not write each image once".into()))
}
