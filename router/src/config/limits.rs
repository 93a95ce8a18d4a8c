//! What one request may bring. Each limit knows its flag, so that a refusal can name it.

use std::time::Duration;

use crate::types::ValidationError;

#[derive(Clone, Copy)]
pub struct Limit {
    pub max: usize,
    pub flag: &'static str,
}

impl Limit {
    pub fn check(self, what: &str, given: usize) -> Result<(), ValidationError> {
        match given > self.max {
            true => Err(ValidationError::Refused(format!(
                "{what} must be at most {} ({}). Given: {given}",
                self.max, self.flag
            ))),
            false => Ok(()),
        }
    }
}

#[derive(Clone)]
pub struct Limits {
    pub body_bytes: Limit,
    pub json_depth: Limit,
    pub json_values: Limit,
    pub prompts: Limit,
    pub pooled_inputs: Limit,
    pub choices: Limit,
    pub best_of: Limit,
    pub messages: Limit,
    pub tools: Limit,
    pub stops: Limit,
    pub stop_bytes: Limit,
    pub top_tokens: Limit,
    pub biases: Limit,
    pub grammar_bytes: Limit,
    /// Whether grammars may be used at all.
    pub grammars: bool,
    pub grammar_cost: Limit,
    pub template_steps: u64,
    /// For a client to send its headers, to send its body, and to take any of an answer that waits for it.
    pub client_timeout: Duration,
}

#[derive(Clone)]
pub struct ImageLimits {
    pub max_count: usize,
    pub max_bytes: usize,
    /// Also of one frame of a video.
    pub max_pixels: u64,
    pub allow_private_urls: bool,
    pub max_videos: usize,
    pub max_video_bytes: usize,
    pub max_video_frames: u32,
    pub max_video_pixels: u64,
}
