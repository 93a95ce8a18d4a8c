//! What the launcher's flags say to the router: settings, request limits and token budgets.

pub mod budget;
mod json_size;
mod limits;
mod settings;
mod state_budget;

pub use budget::Budgets;
pub use json_size::JsonSize;
pub use limits::{ImageLimits, Limit, Limits};
pub use settings::{ApiKey, ParserFlags, Settings, TokenGap};
pub use state_budget::StateBudget;
