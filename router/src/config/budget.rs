//! Token budgets: from the flags, else from the model's context length, lowered by nothing but memory.

use super::state_budget::{StateBudget, count_slots};
use crate::types::proto::{CacheGroup, CacheLayout, Model};
use crate::types::{Problem, format_bytes};

/// The KV cache takes this fraction of spare memory; the rest is for other processes and the page cache.
const DEFAULT_MEMORY_FRACTION: f64 = 0.5;
/// It takes up to this fraction to hold one whole context, or when a flag asks for it.
const MAX_MEMORY_FRACTION: f64 = 0.9;
/// A state that grows with its sequence is held twice while it is read from a checkpoint or saved to one.
const STATE_COPIES: usize = 2;

/// What the user set.
#[derive(Clone, Debug, Default)]
pub struct BudgetFlags {
    pub max_total_tokens: Option<usize>,
    pub max_input_tokens: Option<usize>,
    pub max_batch_prefill_tokens: Option<usize>,
    pub max_batch_total_tokens: Option<usize>,
    pub max_batch_size: Option<usize>,
    pub max_concurrent_requests: usize,
}

impl BudgetFlags {
    pub fn rows(&self) -> usize {
        self.max_batch_size.unwrap_or(usize::MAX).min(self.max_concurrent_requests)
    }
}

#[derive(Clone, Debug)]
pub struct Budget {
    pub tokens: usize,
    pub source: String,
}

impl Budget {
    fn new(tokens: usize, source: impl Into<String>) -> Self {
        Self { tokens, source: source.into() }
    }
}

#[derive(Clone, Debug)]
pub struct Budgets {
    pub total: Budget,
    pub input: Budget,
    pub prefill: Budget,
    pub cache: Budget,
    pub lowered_by_memory: bool,
    /// Cache that one sequence of `total` tokens takes.
    pub context_bytes: u64,
    /// Of the whole cache: pages and states.
    pub cache_bytes: u64,
    pub pages: usize,
    /// For a model with recurrent layers.
    pub states: Option<StateBudget>,
    pub rows: usize,
}

impl Budgets {
    pub fn new(flags: &BudgetFlags, model: &Model, layout: &CacheLayout) -> Result<Self, Problem> {
        let prefill = match flags.max_batch_prefill_tokens {
            Some(tokens) => Budget::new(tokens, "--max-batch-prefill-tokens"),
            None => Budget::new(model.prefill_tokens as usize, "the back end's default"),
        };
        let prefill = match model.vision.as_ref().map(|vision| vision.bidirectional_tokens as usize) {
            Some(image) if image > prefill.tokens => {
                Budget::new(image, format!("raised from {} to hold an image whole", prefill.tokens))
            }
            _ => prefill,
        };
        if model.pooling.as_ref().is_some_and(|pooling| pooling.whole_inputs) {
            return Self::without_cache(flags, requested_total(flags, model)?, prefill);
        }
        let paged = layout.as_paged();
        let mut sizer = CacheSizer { layout: &paged, chunk: prefill.tokens, state_bytes: 0 };
        let mut total = requested_total(flags, model)?;
        // A GPU is ours alone, as far as --cuda-memory-fraction says.
        let fraction = if model.device.starts_with("cuda") { MAX_MEMORY_FRACTION } else { DEFAULT_MEMORY_FRACTION };
        let slots = (layout.state_bytes > 0).then(|| sizer.state_slots(flags, total.tokens, fraction)).transpose()?;
        sizer.state_bytes = slots.unwrap_or(0) as u64 * layout.state_bytes;
        let (pages, cache) = sizer.size_cache(flags, total.tokens, fraction)?;

        let lowered = sizer.pages_for(total.tokens) > pages;
        if lowered {
            total = sizer.lower(flags, total.tokens, pages)?;
        }
        let input = match flags.max_input_tokens {
            asked if model.pooling.is_some() => pooled_input(asked, &total)?,
            Some(tokens) if tokens >= total.tokens => {
                return Err(Problem::new(
                    format!(
                        "--max-input-tokens {tokens} must be less than max total tokens, {} ({})",
                        total.tokens, total.source
                    ),
                    "Lower it, or leave it out",
                ));
            }
            Some(tokens) => Budget::new(tokens, "--max-input-tokens"),
            None => Budget::new(total.tokens - 1, "one less than max total tokens"),
        };
        let rows = flags.rows();
        let lowered_by_memory = lowered && flags.max_batch_total_tokens.is_none();
        let context_bytes = sizer.pages_for(total.tokens) as u64 * paged.page_bytes + layout.state_bytes;
        let cache_bytes = pages as u64 * paged.page_bytes + sizer.state_bytes;
        let has_pages = !layout.groups.is_empty();
        let counts_tokens = !has_pages && (layout.state_token_bytes > 0 || flags.max_batch_total_tokens.is_some());
        let tokens = counts_tokens.then_some(STATE_COPIES * pages * layout.page_tokens as usize);
        let (pages, states) = (if has_pages { pages } else { 0 }, slots.map(|slots| StateBudget { slots, tokens }));
        Ok(Self { total, input, prefill, cache, lowered_by_memory, context_bytes, cache_bytes, pages, states, rows })
    }

    /// For a model that reads each input whole, in one step.
    fn without_cache(flags: &BudgetFlags, total: Budget, prefill: Budget) -> Result<Self, Problem> {
        if flags.max_batch_total_tokens.is_some() {
            return Err(Problem::new(
                "--max-batch-total-tokens sizes the KV cache, and this model has none",
                "Set a step's size with --max-batch-prefill-tokens",
            ));
        }
        let input = pooled_input(flags.max_input_tokens, &total)?;
        let prefill = match input.tokens > prefill.tokens {
            true => Budget::new(input.tokens, format!("raised from {} to hold an input whole", prefill.tokens)),
            false => prefill,
        };
        Ok(Self {
            cache: Budget::new(prefill.tokens, "one step, as this model has no KV cache"),
            total,
            input,
            prefill,
            lowered_by_memory: false,
            context_bytes: 0,
            cache_bytes: 0,
            pages: 0,
            states: None,
            rows: flags.rows(),
        })
    }

    pub fn named(&self) -> [(&'static str, &Budget); 4] {
        [
            ("max total tokens", &self.total),
            ("max input tokens", &self.input),
            ("max batch prefill tokens", &self.prefill),
            ("max batch total tokens", &self.cache),
        ]
    }
}

/// A model that generates nothing needs no room for an answer.
fn pooled_input(asked: Option<usize>, total: &Budget) -> Result<Budget, Problem> {
    match asked {
        Some(tokens) if tokens > total.tokens => Err(Problem::new(
            format!("--max-input-tokens {tokens} is beyond max total tokens, {} ({})", total.tokens, total.source),
            "Lower it, or leave it out",
        )),
        Some(tokens) => Ok(Budget::new(tokens, "--max-input-tokens")),
        None => Ok(total.clone()),
    }
}

/// Max total tokens, before free memory lowers it.
pub fn requested_total(flags: &BudgetFlags, model: &Model) -> Result<Budget, Problem> {
    match (flags.max_total_tokens, &model.context) {
        (Some(tokens), Some(context)) if tokens > context.limit as usize => Err(Problem::new(
            format!(
                "--max-total-tokens {tokens} is beyond the model's {} positions ({})",
                context.limit, context.source
            ),
            "Lower it, or extend a rotary model with --rope-scaling and --rope-factor",
        )),
        (Some(tokens), _) => Ok(Budget::new(tokens, "--max-total-tokens")),
        (None, Some(context)) => Ok(match flags.max_input_tokens {
            Some(input) if model.pooling.is_some() => match input <= context.limit as usize {
                true => Budget::new(input, "--max-input-tokens"),
                false => Budget::new(context.limit as usize, "the model's positions"),
            },
            Some(input) if (context.length..context.limit).contains(&(input as u32)) => {
                Budget::new(context.limit as usize, "what the rope scaling covers, to fit --max-input-tokens")
            }
            _ => Budget::new(context.length as usize, &context.source),
        }),
        (None, None) => Err(Problem::new(
            "config.json gives no context length: no max_position_embeddings, nor another name for it",
            "Add it there, or pass --max-total-tokens",
        )),
    }
}

struct CacheSizer<'a> {
    layout: &'a CacheLayout,
    chunk: usize,
    /// Set aside for state slots.
    state_bytes: u64,
}

impl CacheSizer<'_> {
    /// States take half of the cache's memory, or what the pages have no use for, but none that a flag asks for.
    fn state_slots(&self, flags: &BudgetFlags, total: usize, fraction: f64) -> Result<usize, Problem> {
        let spare = |fraction| (self.layout.spare_bytes as f64 * fraction) as u64;
        let bytes = |pages: usize| self.layout.page_bytes.saturating_mul(pages as u64);
        let batch = flags.max_batch_total_tokens.map(|tokens| self.pages_for_all(tokens));
        let useful = batch.unwrap_or(self.pages_for_all(total).saturating_mul(flags.max_concurrent_requests));
        let asked = batch.or(flags.max_total_tokens.map(|tokens| self.pages_for(tokens))).unwrap_or(0);
        let share = (spare(fraction) / 2).max(spare(fraction).saturating_sub(bytes(useful)));
        let limit = spare(MAX_MEMORY_FRACTION);
        count_slots(self.layout, flags.rows(), share.min(limit.saturating_sub(bytes(asked))), limit)
    }

    fn pages_for(&self, tokens: usize) -> usize {
        self.layout.peak_pages(tokens, self.chunk)
    }

    /// Pages for `tokens` in every group, windows aside.
    fn pages_for_all(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.layout.page_tokens as usize).saturating_mul(self.layout.groups.len())
    }

    fn pages_in(&self, fraction: f64) -> usize {
        let bytes = ((self.layout.spare_bytes as f64 * fraction) as u64).saturating_sub(self.state_bytes);
        bytes.checked_div(self.layout.page_bytes).unwrap_or(u64::MAX).min(u32::MAX.into()) as usize
    }

    fn size_of(&self, pages: usize) -> String {
        format_bytes(self.layout.page_bytes.saturating_mul(pages as u64))
    }

    fn at_most(&self) -> String {
        format!("{} is left for it", self.size_of(self.pages_in(MAX_MEMORY_FRACTION)))
    }

    fn size_cache(&self, flags: &BudgetFlags, total: usize, fraction: f64) -> Result<(usize, Budget), Problem> {
        let largest = self.pages_in(MAX_MEMORY_FRACTION);
        if let Some(tokens) = flags.max_batch_total_tokens {
            let pages = self.pages_for_all(tokens);
            if pages > largest {
                let (needed, left) = (self.size_of(pages), self.at_most());
                return Err(Problem::new(
                    format!("Too little memory: --max-batch-total-tokens {tokens} needs {needed} of cache and {left}"),
                    "Lower it, or leave it out",
                ));
            }
            return Ok((pages, Budget::new(tokens, "--max-batch-total-tokens")));
        }
        let useful = self.pages_for_all(total).saturating_mul(flags.max_concurrent_requests);
        let pages = self.pages_in(fraction).min(useful).max(self.pages_for(total)).min(largest);
        let tokens = pages / self.layout.groups.len() * self.layout.page_tokens as usize;
        let source = format!(
            "a cache of {}, from {} of spare memory",
            format_bytes(self.layout.page_bytes * pages as u64 + self.state_bytes),
            format_bytes(self.layout.spare_bytes)
        );
        Ok((pages, Budget::new(tokens, source)))
    }

    /// The longest sequence that fits `pages`, where `wanted` does not.
    fn lower(&self, flags: &BudgetFlags, wanted: usize, pages: usize) -> Result<Budget, Problem> {
        let page_tokens = self.layout.page_tokens as usize;
        let lengths = (1..=wanted / page_tokens).map(|count| count * page_tokens);
        let fits = lengths.take_while(|&tokens| self.pages_for(tokens) <= pages).last();
        let shortage =
            format!("{wanted} tokens need {} of cache and {}", self.size_of(self.pages_for(wanted)), self.at_most());
        match (flags.max_total_tokens, flags.max_batch_total_tokens, fits) {
            (Some(_), Some(batch), _) => Err(Problem::new(
                format!("--max-total-tokens {wanted} does not fit --max-batch-total-tokens {batch}"),
                "Lower the first or raise the second",
            )),
            (None, Some(_), Some(fits)) => Ok(Budget::new(fits, "all that fits --max-batch-total-tokens")),
            (None, None, Some(fits)) => Ok(Budget::new(
                fits,
                format!(
                    "lowered by memory: {shortage}; for more, free some or use a 16-bit --dtype, or choose a length \
                     with --max-total-tokens"
                ),
            )),
            (_, _, fits) => Err(Problem::new(
                format!("Too little memory: {shortage}"),
                match fits {
                    Some(fits) => format!("Lower --max-total-tokens to {fits}, or leave it out"),
                    None => "Free some, raise the container's limit, or serve a smaller model".into(),
                },
            )),
        }
    }
}

impl CacheLayout {
    /// A model without pages is budgeted as if it had one group, which takes what its states grow by.
    fn as_paged(&self) -> Self {
        if !self.groups.is_empty() {
            return self.clone();
        }
        let page_bytes = STATE_COPIES as u64 * self.state_token_bytes * u64::from(self.page_tokens);
        Self { groups: vec![CacheGroup::default()], page_bytes, ..self.clone() }
    }

    /// The most pages that a sequence holds at once, up to `tokens` long and read `chunk` tokens at a time.
    pub(crate) fn peak_pages(&self, tokens: usize, chunk: usize) -> usize {
        let pages = |tokens: usize| tokens.div_ceil(self.page_tokens as usize);
        // A window need not start where a page does.
        let in_window = |window: u32| pages(window as usize + chunk) + 1;
        self.groups.iter().map(|group| group.window.map_or(usize::MAX, in_window).min(pages(tokens))).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::proto::Context;

    const MIB: u64 = 1 << 20;

    /// A model of 128,000 positions whose pages of 32 tokens take 1 MiB in each group.
    fn resolve(flags: BudgetFlags, spare_mib: u64, windows: &[Option<u32>]) -> Result<Budgets, Problem> {
        with_states(flags, spare_mib, windows, (0, 0))
    }

    fn with_states(
        flags: BudgetFlags,
        spare_mib: u64,
        windows: &[Option<u32>],
        (state_bytes, state_token_bytes): (u64, u64),
    ) -> Result<Budgets, Problem> {
        let context = Context { length: 128_000, source: "max_position_embeddings".into(), limit: 128_000 };
        let model = Model { context: Some(context), prefill_tokens: 256, ..Model::default() };
        let groups = windows.iter().map(|&window| CacheGroup { window }).collect();
        let spare_bytes = spare_mib * MIB;
        let layout =
            CacheLayout { page_tokens: 32, page_bytes: MIB, groups, spare_bytes, state_bytes, state_token_bytes };
        Budgets::new(&BudgetFlags { max_concurrent_requests: 128, ..flags }, &model, &layout)
    }

    #[test]
    fn with_no_flags_the_budgets_are_the_context() {
        let budgets = resolve(BudgetFlags::default(), 20_000, &[None]).unwrap();
        assert_eq!((budgets.total.tokens, budgets.input.tokens, budgets.pages), (128_000, 127_999, 10_000));
    }

    #[test]
    fn the_cache_grows_past_its_usual_share_to_hold_one_context() {
        let budgets = resolve(BudgetFlags::default(), 5_000, &[None]).unwrap();
        assert_eq!((budgets.total.tokens, budgets.pages), (128_000, 4_000));
    }

    #[test]
    fn memory_lowers_the_default_and_gives_the_numbers() {
        let budgets = resolve(BudgetFlags::default(), 1_000, &[None]).unwrap();
        assert_eq!((budgets.total.tokens, budgets.input.tokens), (900 * 32, 900 * 32 - 1));
        assert!(budgets.lowered_by_memory);
        for part in ["128000 tokens need 3.9 GiB", "900.0 MiB", "--max-total-tokens"] {
            assert!(budgets.total.source.contains(part), "{}", budgets.total.source);
        }
    }

    #[test]
    fn windows_let_a_long_context_fit_little_memory() {
        assert_eq!(resolve(BudgetFlags::default(), 200, &[Some(4096)]).unwrap().total.tokens, 128_000);
    }

    #[test]
    fn states_and_pages_share_the_memory_and_a_flag_comes_first() {
        let hybrid = |flags, spare| with_states(flags, spare, &[None], (50 * MIB, 0));
        let sizes = |budgets: Budgets| (budgets.states.unwrap().slots, budgets.pages, budgets.cache_bytes / MIB);
        assert_eq!(sizes(hybrid(BudgetFlags::default(), 20_000).unwrap()), (100, 5_000, 10_000));
        let batch = |tokens| BudgetFlags { max_batch_total_tokens: Some(tokens), ..BudgetFlags::default() };
        assert_eq!(sizes(hybrid(batch(3_200), 20_000).unwrap()), (198, 100, 10_000));
        assert_eq!(sizes(hybrid(batch(25_600), 1_000).unwrap()), (2, 800, 900));
        assert!(hybrid(BudgetFlags::default(), 100).unwrap_err().cause.contains("states need 100.0 MiB"));
    }

    #[test]
    fn a_model_without_pages_has_its_whole_context_unless_its_states_grow() {
        let fixed = with_states(BudgetFlags::default(), 1_000, &[], (50 * MIB, 0)).unwrap();
        let states = Some(StateBudget { slots: 10, tokens: None });
        assert_eq!((fixed.total.tokens, fixed.pages, fixed.states), (128_000, 0, states));
        let growing = with_states(BudgetFlags::default(), 1_000, &[], (50 * MIB, MIB / 32)).unwrap();
        let states = Some(StateBudget { slots: 5, tokens: Some(650 * 32) });
        assert_eq!((growing.total.tokens, growing.pages, growing.states), (325 * 32, 0, states));
    }

    #[test]
    fn a_flag_is_refused_rather_than_lowered() {
        let refusal = |flags| resolve(flags, 1_000, &[None]).unwrap_err().to_string();
        let none = BudgetFlags::default;
        assert!(refusal(BudgetFlags { max_total_tokens: Some(100_000), ..none() }).contains("to 28800"));
        assert!(refusal(BudgetFlags { max_total_tokens: Some(128_001), ..none() }).contains("128000 positions"));
        assert!(refusal(BudgetFlags { max_input_tokens: Some(50_000), ..none() }).contains("28800"));
        assert!(refusal(BudgetFlags { max_batch_total_tokens: Some(64_000), ..none() }).contains("2.0 GiB"));
        let both = BudgetFlags { max_total_tokens: Some(4096), max_batch_total_tokens: Some(2048), ..none() };
        assert!(refusal(both).contains("4096 does not fit --max-batch-total-tokens 2048"));
    }

    #[test]
    fn a_model_without_a_context_length_gets_none_made_up() {
        assert!(
            requested_total(&BudgetFlags::default(), &Model::default())
                .unwrap_err()
                .remedy
                .contains("--max-total-tokens")
        );
    }
}
