//! Every tuning constant of the engine, with its unit and its reason.

use pagefit_types::Bytes;
use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The due time of what is not due.
pub const NEVER: Duration = Duration::MAX;

// Which processes are watched.

/// The TLB reaches about this far with base pages, so a smaller process has nothing to gain.
pub const WORTH_WATCHING: Bytes = Bytes::mib(8);
/// A process with less than this of files in its page tables has mostly code there.
pub const LEAST_IN_FILES: Bytes = Bytes::mib(32);
/// A new process is left alone this long, since it may be between `vfork` and `exec`.
pub const SETTLE: Duration = ms(10);
/// Watching a process that ends before it reaches either of these costs more than it could gain.
pub const BRIEF: (Duration, Bytes) = (ms(1000), Bytes::mib(64));
/// So many samples in memory that no scan has found are kept for the next.
pub const MAX_LEADS: usize = 4096;
/// A report lists the largest this many processes, and this many mappings of each.
pub const MAX_REPORTS: usize = 256;
pub const MAX_REPORTED_MAPPINGS: usize = 32;

// How often.

/// The wait after a task: `least`, or `ratio` times the CPU time that it took.
#[derive(Clone, Copy)]
pub struct Rest {
    pub least: Duration,
    pub ratio: u32,
}

impl Rest {
    const fn new(least: u64, ratio: u32) -> Self {
        Self { least: ms(least), ratio }
    }

    pub fn after(self, cost: Duration) -> Duration {
        self.least.max(cost.saturating_mul(self.ratio))
    }
}

pub struct Pace {
    pub discover: Rest,
    /// A scan after a change of size, and one without.
    pub scan: Rest,
    pub routine_scan: Rest,
    pub inspect: Rest,
    /// An estimate that found no new waste. One that did is followed by a starting program's rest.
    pub estimate: Rest,
    pub hint: Rest,
    /// The most that sampling slows down.
    pub slowest: u32,
}

/// A starting program faults memory in at gigabytes a second, so delay costs more than work.
pub const STARTING: Pace = Pace {
    discover: Rest::new(10, 50),
    scan: Rest::new(1, 8),
    routine_scan: Rest::new(400, 200),
    inspect: Rest::new(2, 20),
    estimate: Rest::new(2, 20),
    hint: Rest::new(10, 20),
    slowest: 16,
};
/// Each of these takes 1% of a core at most while a service changes, and a tenth of that at rest.
pub const RUNNING: Pace = Pace {
    discover: Rest::new(320, 1000),
    scan: Rest::new(100, 100),
    routine_scan: Rest::new(400, 2000),
    inspect: Rest::new(160, 100),
    estimate: Rest::new(160, 1000),
    hint: Rest::new(250, 200),
    slowest: 256,
};
/// These read each process's `status`, `maps` and `smaps`. The last holds its mmap lock.
pub const READ_SHARED: Rest = Rest::new(500, 200);
pub const LIST_SEGMENTS: Rest = Rest::new(5000, 2000);
pub const READ_FLAGS: Rest = Rest::new(20, 100);
/// The checks before a batch of changes read `maps`, and may need `smaps` too.
pub const CHECK: Rest = Rest::new(2, 10);

/// A starting program is polled each time that it should have grown by this much, or by this share if
/// that is more, within these times.
pub const GROWTH_PER_POLL: (Bytes, f64) = (Bytes::mib(1), 1.0 / 128.0);
pub const POLL_STARTING: (Duration, Duration) = (Duration::from_micros(200), ms(25));
/// The same while it has only brief jobs, and the bounds for a running service.
pub const POLL_JOBS: Duration = ms(100);
pub const POLL_RUNNING: (Duration, Duration) = (ms(160), ms(2560));
/// Where no core is idle, pagefit's time is the program's, and it watches this many times less.
pub const CROWDED: f64 = 32.0;
/// At the full rate, samples are taken this often. The samplers' rings hold twice as much.
pub const SAMPLE_PERIOD: Duration = ms(40);
/// Sampling slows down by one for each such time in which nothing changed. So a change is noticed
/// within an eighth of the calm before it. A large service needs longer to show what is hot, and
/// has this time for each 16 pools.
pub const CALM: Duration = ms(320);
/// With less memory than this to decide on, fewer samples will do.
pub const FULL_RATE: Bytes = Bytes::mib(256);
/// More processes than this share the full rate, since each costs a look.
pub const FULL_RATE_PROCESSES: usize = 16;
/// The least and the most wait between plans, for each block. Planning one takes about 20 ns.
pub const PLAN_REST: (Duration, Duration) = (Duration::from_micros(2), ms(10));
/// However large a service is, a change in it is noticed within this time.
pub const LONGEST_PLAN_REST: Duration = ms(60_000);

// Evidence.

/// Samples lose half their weight in this time, so that a new phase takes over.
pub const HALF_LIFE: Duration = ms(4000);
/// The same where services compete, so that none loses its pages in a lull.
pub const SHARED_HALF_LIFE: Duration = ms(16_000);
/// Samples are too few to judge a block alone, so this many neighbours share theirs.
pub const POOL: usize = 32;
/// A larger process has larger pools, or each would need minutes to draw a few samples.
pub const MAX_POOLS: usize = 256;
/// A rate is taken over this many seconds at least, or the first few samples would look like a high one.
pub const LEAST_WATCHED: f64 = 0.25;
/// So many samples in one place may be chance, or misread addresses.
pub const CHANCE: f64 = 2.0;
/// With fewer seconds of recent CPU time for each pool, a worker has too few samples to be judged alone.
pub const LEAST_JUDGED: f64 = 0.125;
/// Without samples, a block that is this full is collapsed. The budget pays for the rest of it.
pub const DENSE: f64 = 7.0 / 8.0;
/// It must have lasted this long first, for each busy thread that its collapse holds up. By then a
/// fill has moved on, and memory that is freed soon has gone.
pub const SETTLED: Duration = ms(300);
/// A process is expected to run for the first time yet, plus the second figure times its age.
pub const HORIZON: (Duration, f64) = (ms(2000), 6.0);
/// The time that it ran before it was watched counts up to this.
pub const MAX_PRIOR_AGE: Duration = ms(600_000);
/// A process's files fit the page cache once it has taken no major fault for this long. Until then a
/// huge page could keep cold pages there in place of hot ones, and the disk hides any gain.
pub const CACHED: Duration = ms(1000);
/// A huge page that exists counts this much more, so that near equals do not take turns.
pub const INCUMBENCY: f64 = 2.0;

/// A collapse is taken to cost the calibration's time again, by half in each such time without one.
pub const COST_HALF_LIFE: Duration = ms(60_000);

// Changes.

/// The stall limit is for each period of this length.
pub const STALL_PERIOD: Duration = ms(250);
/// Huge pages may take the first share of a command's CPU time, which leaves the other half of 1% for watching it,
/// and the second of what they seem to have saved. That estimate can be 15% where nothing is saved, so
/// trusting it can cost another 3% until all is huge.
pub const TIME_BUDGET: (f64, f64) = (0.005, 0.2);
/// Without a stall limit, a batch ends after this long, so that other work gets its turn.
pub const BATCH: Duration = ms(8);
/// No batch holds more changes. It is what the largest stall limit allows on a fast machine.
pub const MAX_BATCH: usize = 256;
/// A change that takes this long has waited for compaction.
pub const SLOW: Duration = ms(100);
/// The first wait after a failure of a block and of a process. Each further one doubles it.
pub const RETRY_BLOCK: Duration = ms(250);
pub const RETRY_PROCESS: Rest = Rest::new(100, 20);
/// The most memory that is prefaulted ahead of a fill, and the most fills that are followed.
pub const MAX_LEAD: Bytes = Bytes::mib(64);
pub const MAX_FILLS: usize = 16;
/// A loop's range is taken in aligned parts of this size, which bounds the work of each step.
pub const LOOP_SPAN: Bytes = Bytes::mib(1024);
/// A fill that has passed its lead is looked for in this many blocks at a time.
pub const LOOK_AHEAD: i64 = 8;
/// A fill has ended when it has not moved for the time of this many blocks.
pub const STALLED: u32 = 8;
/// A prefaulted block that still holds zeros after this long must earn its place as any other.
pub const LOAN: Duration = ms(2000);
/// `apply` gives up after this long without progress.
pub const PATIENCE: Duration = ms(2000);

// Waste in the huge pages of others.

/// This many sparse blocks are read again before their mapping is stopped.
pub const RECHECKED: usize = 8;
/// Zeros count as unused once so many samples should have fallen on them, and under this share has.
pub const AVOIDED: (f64, f64) = (8.0, 0.25);
/// The most sampled pages that one estimate looks at.
pub const MAX_SAMPLED_PAGES: usize = 256;
/// The rest after an estimate while a limit is near.
pub const URGENT: Rest = Rest::new(2, 1);

// Measuring the gain.

/// One hot block in this many is held back, and together they must be so many times the TLB's reach.
pub const CONTROLS: (u32, u64) = (8, 2);
/// How far a program's gain may be from the calibration's, as a share of the stall.
pub const PRIOR_ERROR: f64 = 0.15;
/// Huge pages that remove less than this share of a stall are no help. No less is assumed, since
/// one measurement must not end all tuning.
pub const NO_HELP: f64 = 0.05;

// Services that share budgets.

/// A restart is over once the service has not grown for the first time, or after the second.
pub const RESTART: (Duration, Duration) = (ms(10_000), ms(600_000));
/// The stall limit until then, while it has few requests to be late for. A service that is near its
/// memory limit has it too.
pub const RESTART_STALL: Duration = ms(100);
/// A service is judged once it has not grown for this many intervals.
pub const PROBATION: u32 = 6;
/// Its gain is remembered for about so many, and it has so many to give its pages back.
pub const MEMORY: u32 = 60;
/// Less than this share of a core to gain is not worth the sampling.
pub const LEAST_GAIN: f64 = 0.002;

// The pagefit kernel.

/// A block that the kernel is copying looks empty, so it is gone only after this long.
pub const IN_TRANSIT: Duration = ms(250);
/// A block counts as full from this share, since pages that are being moved do not show.
pub const FULL: f64 = 15.0 / 16.0;
/// The time between clearing access bits and reading them.
pub const ROUND: Duration = ms(1000);
/// A group is demoted below the first average use, and may be promoted again above the second.
pub const COLD_AND_WARM: (f64, f64) = (0.1, 0.7);
/// The most groups to probe, and to demote, in one round.
pub const PER_ROUND: (usize, usize) = (64, 2);
/// Huge pages that a demotion left, as pinned ones, wait this long for the next.
pub const RETRY_DEMOTION: Duration = ms(20_000);

/// Into how many pools so many blocks are divided.
pub fn pools(blocks: usize) -> usize {
    blocks.div_ceil(POOL).clamp(1, MAX_POOLS)
}

/// `first`, doubled for each failure, up to about a thousand times.
pub fn back_off(first: Duration, failures: u32) -> Duration {
    first * (1 << failures.min(10))
}
