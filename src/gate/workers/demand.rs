//! How many threads the clients should be on. On fewer, more reads meet in a batch, and a thread that
//! wakes finds more to do. Pure: time is passed in.

use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(200);
/// No thread is given up for so long after one was added.
const HOLD: Duration = Duration::from_secs(5);
/// With fewer requests under way there is nothing to share, and all threads are used.
const FEW_REQUESTS: f64 = 3.5;
/// What one thread is given: requests under way, and a share of a core.
const REQUESTS: f64 = 24.0;
const CPU: f64 = 0.8;
/// A thread that uses more of a core may be holding its clients up.
const FULL_CPU: f64 = 0.85;
/// A gate that uses less of a core stays as it is.
const IDLE_CPU: f64 = 0.1;

/// What a thread has done: the durations of its requests added up, and its CPU time.
#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    pub requests: Duration,
    pub cpu: Duration,
}

#[derive(Debug)]
pub struct Demand {
    /// That of each thread in this period.
    work: Vec<Work>,
    since: Instant,
    held_until: Instant,
    threads: usize,
}

impl Demand {
    pub fn new(now: Instant, threads: usize) -> Self {
        Self { work: vec![Work::default(); threads], since: now, held_until: now, threads }
    }

    /// Returns how many threads to use from now on.
    pub fn handle_work(&mut self, now: Instant, thread: usize, work: Work) -> usize {
        self.work[thread].requests += work.requests;
        self.work[thread].cpu += work.cpu;
        let period = now.saturating_duration_since(self.since);
        if period >= PERIOD {
            let wanted = self.wanted(period);
            if wanted > self.threads {
                (self.threads, self.held_until) = (wanted, now + HOLD);
            } else if now >= self.held_until {
                self.threads = wanted;
            }
            self.work.fill(Work::default());
            self.since = now;
        }
        self.threads
    }

    fn wanted(&self, period: Duration) -> usize {
        let cores = || self.work.iter().map(|work| work.cpu.div_duration_f64(period));
        let requests: Duration = self.work.iter().map(|work| work.requests).sum();
        let (requests, cpu) = (requests.div_duration_f64(period), cores().sum::<f64>());
        if cpu < IDLE_CPU {
            self.threads
        } else if requests < FEW_REQUESTS || cores().any(|own| own > FULL_CPU) {
            self.work.len()
        } else {
            ((requests / REQUESTS).max(cpu / CPU).ceil() as usize).min(self.work.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The threads in use, of eight, after each period. It has so many requests under way, and these
    /// loads of the first threads.
    fn threads_after(periods: &[(f64, &[f64])]) -> Vec<usize> {
        let mut now = Instant::now();
        let mut demand = Demand::new(now, 8);
        let run = |(requests, cores): &(f64, &[f64])| {
            for (thread, cpu) in cores.iter().enumerate() {
                let cpu = PERIOD.mul_f64(*cpu);
                demand.handle_work(now, thread, Work { cpu, ..Work::default() });
            }
            now += PERIOD;
            let requests = PERIOD.mul_f64(*requests);
            demand.handle_work(now, 0, Work { requests, ..Work::default() })
        };
        periods.iter().map(run).collect()
    }

    #[test]
    fn clients_move_together_as_far_as_their_requests_and_the_cpu_allow() {
        assert_eq!(threads_after(&[(10.0, &[0.09; 8])]), [1]);
        assert_eq!(threads_after(&[(60.0, &[0.09; 8])]), [3]);
        assert_eq!(threads_after(&[(10.0, &[0.35; 8])]), [4]);
        assert_eq!(threads_after(&[(2.0, &[0.09; 8]), (5000.0, &[0.5; 8])]), [8, 8]);
        assert_eq!(threads_after(&[(10.0, &[0.5]), (0.0, &[0.01])]), [1, 1]);
    }

    #[test]
    fn a_full_thread_brings_all_back_at_once_and_for_a_while() {
        let calm: (f64, &[f64]) = (10.0, &[0.5]);
        let threads = threads_after(&[[calm, (10.0, &[0.9])].as_slice(), &[calm; 25]].concat());
        assert_eq!(threads, [[1].as_slice(), &[8; 25], &[1]].concat());
    }
}
