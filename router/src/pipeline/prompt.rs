//! Turns a prompt into one text, and takes its images and videos out of it.

use serde_json::{Value, json};

use crate::text::Tokenizer;
use crate::types::proto::Vision;
use crate::types::{Conversation, Error, MediaKind, MediaUrl, Prompt, ValidationError};

#[derive(Debug, PartialEq)]
enum Part<'a> {
    Text(&'a str),
    Media(MediaKind, &'a str),
}

/// With the model's markup in the place of each image.
pub struct RenderedPrompt {
    pub text: String,
    pub image_urls: Vec<MediaUrl>,
}

pub fn render(
    prompt: Prompt,
    tokenizer: &Tokenizer,
    vision: Option<&Vision>,
    markdown: bool,
) -> Result<RenderedPrompt, Error> {
    let mut image_urls = Vec::new();
    let text = match prompt {
        Prompt::Text(inputs) => {
            let parts = split(&inputs, markdown);
            take_images(&parts, vision, &mut image_urls)?;
            join(&parts, vision)
        }
        Prompt::Tokens(tokens) => tokenizer.decode(&tokens),
        Prompt::Chat(chat) => return from_chat(chat, tokenizer, vision, markdown),
        Prompt::WithImages(prompt, urls) => {
            take_images(
                &urls.iter().map(|(kind, url)| Part::Media(*kind, url)).collect::<Vec<_>>(),
                vision,
                &mut image_urls,
            )?;
            render(*prompt, tokenizer, None, false)?.text
        }
    };
    Ok(RenderedPrompt { text, image_urls })
}

fn from_chat(
    mut chat: Conversation,
    tokenizer: &Tokenizer,
    vision: Option<&Vision>,
    markdown: bool,
) -> Result<RenderedPrompt, Error> {
    let written = chat.messages.iter_mut().filter(|message| markdown && has_markdown_images(&message["role"]));
    for content in written.map(|message| &mut message["content"]) {
        let as_given = |part: Part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Media(MediaKind::Image, url) => json!({"type": "image_url", "image_url": url}),
            Part::Media(MediaKind::Video, url) => json!({"type": "video_url", "video_url": url}),
        };
        let parts = parts_of(content, true)?;
        if parts.iter().any(|part| matches!(part, Part::Media(..))) {
            *content = parts.into_iter().map(as_given).collect();
        }
    }
    let adaptation = tokenizer.chat.adapt(&mut chat, &tokenizer.template)?;
    let (mut messages, mut image_urls) = (Vec::new(), Vec::new());
    for mut message in std::mem::take(&mut chat.messages) {
        let parts = parts_of(&message["content"], false)?;
        take_images(&parts, vision, &mut image_urls)?;
        let in_template = |kind: MediaKind| kind.of(vision).is_ok_and(|own| own.in_template);
        let as_part = |part: &Part| match *part {
            Part::Media(kind, _) if in_template(kind) => json!({"type": kind.name()}),
            _ => json!({"type": "text", "text": join(std::slice::from_ref(part), vision)}),
        };
        let as_parts = vision.is_some_and(|vision| vision.template_needs_parts)
            || parts.iter().any(|part| matches!(*part, Part::Media(kind, _) if in_template(kind)));
        message["content"] = if as_parts { parts.iter().map(as_part).collect() } else { join(&parts, vision).into() };
        adaptation.spell(&mut message);
        messages.push(message.into());
    }
    Ok(RenderedPrompt { text: tokenizer.template.render(messages, &chat)?, image_urls })
}

/// Only what people write. The model's own words must not make the server fetch anything, nor must a tool's result,
/// for whose role templates have many names.
fn has_markdown_images(role: &Value) -> bool {
    matches!(role.as_str(), Some("system" | "developer" | "user"))
}

fn parts_of(content: &Value, markdown: bool) -> Result<Vec<Part<'_>>, ValidationError> {
    let Some(given) = content.as_array() else { return Ok(split(content.as_str().unwrap_or_default(), markdown)) };
    let mut parts = Vec::new();
    for part in given {
        let kind = part["type"].as_str().unwrap_or_default();
        match (kind, part[kind]["url"].as_str().or(part[kind].as_str())) {
            ("text", Some(text)) => parts.extend(split(text, markdown)),
            ("image_url", Some(url)) => parts.push(Part::Media(MediaKind::Image, url)),
            ("video_url", Some(url)) => parts.push(Part::Media(MediaKind::Video, url)),
            _ => {
                return Err(ValidationError::parameter(
                    "messages[].content[]",
                    "a `text`, `image_url` or `video_url` part",
                    "another",
                ));
            }
        }
    }
    Ok(parts)
}

/// At each `![](URL)` whose URL is http, https or data, if `markdown` is read at all.
fn split(text: &str, markdown: bool) -> Vec<Part<'_>> {
    let (mut parts, mut taken) = (Vec::new(), 0);
    for (start, opening) in text.match_indices("![](").filter(|_| markdown) {
        let rest = &text[start + opening.len()..];
        if start >= taken && ["http://", "https://", "data:"].iter().any(|scheme| rest.starts_with(scheme)) {
            let Some((url, after)) = rest.split_once(')') else { break };
            parts.extend((start > taken).then(|| Part::Text(&text[taken..start])));
            parts.push(Part::Media(MediaKind::Image, url));
            taken = text.len() - after.len();
        }
    }
    parts.extend((taken < text.len() || parts.is_empty()).then(|| Part::Text(&text[taken..])));
    parts
}

fn take_images(parts: &[Part], vision: Option<&Vision>, urls: &mut Vec<MediaUrl>) -> Result<(), ValidationError> {
    let refused =
        |kind: MediaKind, why: &str| ValidationError::Refused(format!("{}s cannot be served: {why}", kind.name()));
    for part in parts {
        let Part::Media(kind, url) = *part else { continue };
        kind.of(vision).map_err(|why| refused(kind, why))?;
        for kind in urls.first().map(|first| [first.0, kind]).into_iter().flatten() {
            if let Some(why) = kind.of(vision).ok().and_then(|own| own.only_alone.as_ref()) {
                return Err(refused(
                    kind,
                    &format!("a prompt for this model can have only one image or video, because {why}"),
                ));
            }
        }
        urls.push((kind, url.to_owned()));
    }
    Ok(())
}

fn join(parts: &[Part], vision: Option<&Vision>) -> String {
    let spelled = parts.iter().map(|part| match *part {
        Part::Text(text) => text,
        Part::Media(kind, _) => kind.of(vision).map_or("", |own| &own.markup),
    });
    spelled.collect()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::MediaKind::Image;
    use super::Part::{Media, Text};
    use super::{has_markdown_images, split};

    #[test]
    fn a_result_has_no_markdown_images_whatever_its_role_is_called() {
        let roles = ["system", "user", "assistant", "tool", "ipython", "observation"];
        assert_eq!(roles.map(|role| has_markdown_images(&role.into())), [true, true, false, false, false, false]);
    }

    #[test]
    fn only_an_image_with_a_known_scheme_and_an_end_is_taken_out() {
        let text = "a![](http://x/![](data:y))![](b.png)![](data:z)![](https://open";
        let expected = [
            Text("a"),
            Media(Image, "http://x/![](data:y"),
            Text(")![](b.png)"),
            Media(Image, "data:z"),
            Text("![](https://open"),
        ];
        assert_eq!(split(text, true), expected);
        assert_eq!(split(text, false), [Text(text)]);
    }

    #[test]
    fn the_parts_of_any_text_join_to_it() {
        let (mut random, pieces) = (StdRng::seed_from_u64(0), ["![](", "data:", "http://", ")", "!", "é", "("]);
        for _ in 0..3000 {
            let text: String = (0..12).map(|_| pieces[random.random_range(0..pieces.len())]).collect();
            let formatted = split(&text, true).into_iter().map(|part| match part {
                Text(text) => text.to_owned(),
                Media(_, url) => format!("![]({url})"),
            });
            assert_eq!(formatted.collect::<String>(), text);
        }
    }
}
