//! The one bound on the memory of all requests together, and each request's account with it.
//!
//! Whatever allocates in proportion to a request charges an estimate first. A request may hold no more than it leaves
//! free, so the largest are refused first and there is always room for smaller ones. A request's answer is counted
//! apart from the rest of it, so that a large prompt does not make its answer the first to be broken off.

use std::sync::{Arc, Mutex};

use super::error::{Error, ValidationError};
use super::problem::format_bytes;
use super::sync::lock;

/// Of each byte of input: the copies that last as long as the request, and those made while a worker reads it.
const KEPT_COPIES: usize = 2;
const WORKING_COPIES: usize = 6;

tokio::task_local! {
    static CURRENT: Account;
}

pub struct MemoryBudget {
    max_bytes: usize,
    used: Mutex<usize>,
}

impl MemoryBudget {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self { max_bytes, used: Mutex::new(0) })
    }

    pub fn used(&self) -> usize {
        *lock(&self.used)
    }
}

#[derive(Clone, Copy)]
enum Part {
    Request,
    Answer,
}

#[derive(Default)]
struct Balance {
    /// By `Part`.
    held: [usize; 2],
    input: usize,
}

struct Holder {
    budget: Arc<MemoryBudget>,
    balance: Mutex<Balance>,
}

impl Drop for Holder {
    fn drop(&mut self) {
        *lock(&self.budget.used) -= lock(&self.balance).held.iter().sum::<usize>();
    }
}

/// What one HTTP request holds. All of it is given back with the last clone.
#[derive(Clone)]
pub struct Account(Arc<Holder>);

/// Memory that is given back when this is dropped.
#[must_use]
pub struct Reservation {
    account: Account,
    part: Part,
    bytes: usize,
}

impl Reservation {
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Error> {
        if bytes > self.bytes {
            self.account.take(self.part, bytes - self.bytes)?;
            self.bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.release(self.part, self.bytes);
    }
}

impl Account {
    pub fn new(budget: Arc<MemoryBudget>) -> Self {
        Self(Arc::new(Holder { budget, balance: Mutex::default() }))
    }

    /// Outside any request, one without a bound.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| Self::new(MemoryBudget::new(usize::MAX)))
    }

    pub async fn scope<T>(self, work: impl Future<Output = T>) -> T {
        CURRENT.scope(self, work).await
    }

    /// Runs `work` on the request's input, with room for the copies that it makes.
    pub fn work<T>(self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let _copies = self.reserve(WORKING_COPIES * self.input_bytes())?;
        CURRENT.sync_scope(self, work)
    }

    pub fn input_bytes(&self) -> usize {
        lock(&self.0.balance).input
    }

    /// For the body, and for what it only names, such as a stored conversation.
    pub fn add_input(&self, bytes: usize) -> Result<(), Error> {
        self.charge(KEPT_COPIES * bytes)?;
        lock(&self.0.balance).input += bytes;
        Ok(())
    }

    /// For input of which no copy is left.
    pub fn remove_input(&self, bytes: usize) {
        let mut balance = lock(&self.0.balance);
        let bytes = bytes.min(balance.input);
        balance.input -= bytes;
        drop(balance);
        self.release(Part::Request, KEPT_COPIES * bytes);
    }

    /// Until the request ends.
    pub fn charge(&self, bytes: usize) -> Result<(), Error> {
        self.take(Part::Request, bytes)
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Error> {
        self.take(Part::Request, bytes).map(|()| Reservation { account: self.clone(), part: Part::Request, bytes })
    }

    pub fn charge_answer(&self, bytes: usize) -> Result<(), Error> {
        self.take(Part::Answer, bytes)
    }

    pub fn reserve_answer(&self, bytes: usize) -> Result<Reservation, Error> {
        self.take(Part::Answer, bytes).map(|()| Reservation { account: self.clone(), part: Part::Answer, bytes })
    }

    /// Once nothing is left of the request but a response of so many bytes.
    pub fn settle(&self, bytes: usize) {
        let (mut balance, mut used) = (lock(&self.0.balance), lock(&self.0.budget.used));
        *used = *used - balance.held.iter().sum::<usize>() + bytes;
        *balance = Balance { held: [0, bytes], input: 0 };
    }

    fn take(&self, part: Part, bytes: usize) -> Result<(), Error> {
        let (mut balance, mut used) = (lock(&self.0.balance), lock(&self.0.budget.used));
        let (max, held) = (self.0.budget.max_bytes, balance.held[part as usize].saturating_add(bytes));
        let fits_beside = |used: usize| held <= max.saturating_sub(used.saturating_add(bytes));
        if fits_beside(*used) {
            (balance.held[part as usize], *used) = (held, *used + bytes);
            return Ok(());
        }
        let [needed, max] = [held, max].map(|bytes| format_bytes(bytes as u64));
        let what = ["the request", "the answer"][part as usize];
        Err(match fits_beside(balance.held.iter().sum()) {
            true => Error::Overloaded(format!(
                "{what} needs {needed} of memory, and others hold too much of the {max} of --max-request-memory"
            )),
            false => Error::Validation(ValidationError::TooLarge(format!(
                "{what} needs at least {needed} of memory, and one request may have half of the {max} of \
                 --max-request-memory"
            ))),
        })
    }

    fn release(&self, part: Part, bytes: usize) {
        let (mut balance, mut used) = (lock(&self.0.balance), lock(&self.0.budget.used));
        // A reservation can outlast `settle`.
        let bytes = bytes.min(balance.held[part as usize]);
        balance.held[part as usize] -= bytes;
        *used -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn large_requests_leave_room_for_small_ones_and_for_their_own_answers() {
        let budget = MemoryBudget::new(1000);
        let account = || Account::new(budget.clone());
        assert!(matches!(account().charge(501), Err(Error::Validation(ValidationError::TooLarge(_)))));
        let large = [account(), account(), account()];
        large[..2].iter().for_each(|each| each.charge(300).unwrap());
        assert!(matches!(large[2].charge(300), Err(Error::Overloaded(_))));
        let small = account();
        small.charge(150).unwrap();
        assert!(large[0].charge(1).is_err());
        large[0].charge_answer(100).unwrap();
        assert_eq!(budget.used(), 850);
    }

    #[test]
    fn any_order_of_charges_keeps_the_bound_and_gives_everything_back() {
        let (budget, mut random) = (MemoryBudget::new(10_000), StdRng::seed_from_u64(0));
        let mut accounts = [(); 8].map(|()| Account::new(budget.clone()));
        let (mut reservations, mut refusals) = (Vec::new(), 0);
        for _ in 0..20_000 {
            let (account, bytes) = (&mut accounts[random.random_range(0..8)], random.random_range(0..1500));
            match random.random_range(0..8) {
                0 => refusals += usize::from(account.add_input(bytes).is_err()),
                1 => refusals += usize::from(account.charge_answer(bytes).is_err()),
                2 => reservations.extend(account.reserve(bytes)),
                3 => account.remove_input(bytes),
                4 => account.settle(0),
                5 => *account = Account::new(budget.clone()),
                _ => drop(reservations.pop()),
            }
            assert!(budget.used() <= 10_000);
        }
        drop((accounts, reservations));
        assert_eq!((budget.used(), refusals > 100), (0, true));
    }
}
