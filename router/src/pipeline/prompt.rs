//! Turns a prompt into one text, and takes its images out of it.

use serde_json::{Value, json};

use crate::text::Tokenizer;
use crate::types::proto::Vision;
use crate::types::{Conversation, Error, Prompt, ValidationError};

#[derive(Debug, PartialEq)]
enum Part<'a> {
    Text(&'a str),
    Image(&'a str),
}

/// With the model's markup in the place of each image.
pub struct RenderedPrompt {
    pub text: String,
    pub image_urls: Vec<String>,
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
            take_images(&urls.iter().map(|url| Part::Image(url)).collect::<Vec<_>>(), vision, &mut image_urls)?;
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
            Part::Image(url) => json!({"type": "image_url", "image_url": url}),
        };
        let parts = parts_of(content, true)?;
        if parts.iter().any(|part| matches!(part, Part::Image(_))) {
            *content = parts.into_iter().map(as_given).collect();
        }
    }
    let adaptation = tokenizer.chat.adapt(&mut chat, &tokenizer.template)?;
    let (mut messages, mut image_urls) = (Vec::new(), Vec::new());
    for mut message in std::mem::take(&mut chat.messages) {
        let parts = parts_of(&message["content"], false)?;
        let has_images = take_images(&parts, vision, &mut image_urls)?;
        let as_part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(_) => json!({"type": "image"}),
        };
        message["content"] = match vision {
            Some(vision) if vision.template_needs_parts || (has_images && vision.template_takes_parts) => {
                parts.iter().map(as_part).collect()
            }
            _ => Value::from(join(&parts, vision)),
        };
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
        let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
        match (part["type"].as_str(), part["text"].as_str(), url) {
            (Some("text"), Some(text), _) => parts.extend(split(text, markdown)),
            (Some("image_url"), _, Some(url)) => parts.push(Part::Image(url)),
            _ => {
                return Err(ValidationError::parameter(
                    "messages[].content[]",
                    "a `text` or an `image_url` part",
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
            parts.push(Part::Image(url));
            taken = text.len() - after.len();
        }
    }
    parts.extend((taken < text.len() || parts.is_empty()).then(|| Part::Text(&text[taken..])));
    parts
}

/// Whether there were any.
fn take_images(parts: &[Part], vision: Option<&Vision>, urls: &mut Vec<String>) -> Result<bool, ValidationError> {
    let before = urls.len();
    urls.extend(
        parts.iter().filter_map(|part| if let Part::Image(url) = part { Some((*url).to_owned()) } else { None }),
    );
    match vision.map_or(Some("this is a model of text alone"), |vision| vision.error.as_deref()) {
        Some(error) if urls.len() > before => {
            Err(ValidationError::Refused(format!("images cannot be served: {error}")))
        }
        _ => Ok(urls.len() > before),
    }
}

fn join(parts: &[Part], vision: Option<&Vision>) -> String {
    let markup = vision.map_or("", |vision| &vision.markup);
    parts.iter().map(|part| if let Part::Text(text) = part { text } else { markup }).collect()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::Part::{Image, Text};
    use super::{has_markdown_images, split};

    #[test]
    fn a_result_has_no_markdown_images_whatever_its_role_is_called() {
        let roles = ["system", "user", "assistant", "tool", "ipython", "observation"];
        assert_eq!(roles.map(|role| has_markdown_images(&role.into())), [true, true, false, false, false, false]);
    }

    #[test]
    fn only_an_image_with_a_known_scheme_and_an_end_is_taken_out() {
        let text = "a![](http://x/![](data:y))![](b.png)![](data:z)![](https://open";
        let expected =
            [Text("a"), Image("http://x/![](data:y"), Text(")![](b.png)"), Image("data:z"), Text("![](https://open")];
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
                Image(url) => format!("![]({url})"),
            });
            assert_eq!(formatted.collect::<String>(), text);
        }
    }
}
