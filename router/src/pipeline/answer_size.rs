//! Estimates of the router's memory for an answer, from its job to the JSON of its response.

use crate::types::Job;

/// Its place in the scheduler, its channel, its parsers and its trace.
const ANSWER_BYTES: usize = 16 << 10;
/// Each answer has a copy of the prompt's ids, and the scheduler keeps their hashes and pages.
const PROMPT_TOKEN_BYTES: usize = 12;
const BIAS_BYTES: usize = 32;
/// Of a prompt that the response repeats: a copy for each choice, and the JSON with its escapes.
const ECHO_COPIES: usize = 3;
const KEPT_TOKEN_BYTES: usize = 512;
const TOP_TOKEN_BYTES: usize = 256;

/// Of a token that is kept for a whole response, with so many top logprobs.
pub fn kept_token_bytes(top_tokens: usize) -> usize {
    KEPT_TOKEN_BYTES + top_tokens * TOP_TOKEN_BYTES
}

/// What one answer to `job` takes before its first token. `echoed_bytes` are of the prompt's text.
pub fn initial_bytes(job: &Job, echoed_bytes: usize) -> usize {
    let scored = if job.wants_prompt_logprobs { kept_token_bytes(job.sampling.prompt_top_n as usize) } else { 0 };
    ANSWER_BYTES
        + job.prompt.len() * (PROMPT_TOKEN_BYTES + scored)
        + job.sampling.logit_bias.len() * BIAS_BYTES
        + echoed_bytes * ECHO_COPIES
}
