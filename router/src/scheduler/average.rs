//! A moving average of measured times.

/// Of the latest samples. One that is over twice the average, as when the machine stalls, counts as twice.
#[derive(Clone, Copy)]
pub struct Average {
    /// Of the latest sample.
    weight: f64,
    mean: Option<f64>,
}

impl Average {
    pub fn new(weight: f64) -> Self {
        Self { weight, mean: None }
    }

    /// `None` before the first sample.
    pub fn get(&self) -> Option<f64> {
        self.mean
    }

    pub fn add(&mut self, sample: f64) {
        self.mean = Some(self.mean.map_or(sample, |mean| mean + self.weight * (sample.min(2.0 * mean) - mean)));
    }

    pub fn scale(&mut self, factor: f64) {
        self.mean = self.mean.map(|mean| mean * factor);
    }
}
