//! Names the memory of a recording by who made it.
//!
//! An address is named by the first of these that is known: its variable or named mapping, the code that
//! first touched it, the runtime of its process, and its mapping.
//!
//! Memory that `realloc` moves has no first touch, so it is named by its mapping, or by the array
//! that was there before. Huge faults give fewer touches, so a boundary is then less exact, and a
//! small table can go unnamed.

mod landmarks;
mod makers;
mod owners;

pub use landmarks::Landmarks;

use crate::perf_data::stacks::Touches;
use landmarks::Known;
use owners::Owners;
use pagefit_types::Address;
use pagefit_types::allocation::{Maker, Provider};
use pagefit_types::profile::{Name, Profile, Region};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// Two makers cannot be told apart if their touches alternate so often, and for this share of the rarer one's.
const ALTERNATIONS: (usize, f64) = (8, 0.25);

/// The distinct makers of the stacks, and each stack's place among them.
fn makers_of(touches: &mut Touches) -> (Vec<Maker>, Vec<Option<u32>>) {
    let (frames, mut numbers) = (std::mem::take(&mut touches.sites).into_frames(), HashMap::new());
    let number = |stack: &Vec<u32>| {
        let maker = makers::maker_of(stack.iter().flat_map(|&site| &frames[site as usize]))?;
        let count = numbers.len() as u32;
        Some(*numbers.entry(maker).or_insert(count))
    };
    let of_stack = touches.stacks.iter().map(number).collect();
    let mut makers = Vec::from_iter(numbers);
    makers.sort_by_key(|maker| maker.1);
    (makers.into_iter().map(|maker| maker.0).collect(), of_stack)
}

/// Plays the touches back in order of time, so that memory which is used again has each owner in turn.
struct Playback<'a> {
    touches: &'a Touches,
    of_stack: &'a [Option<u32>],
    /// How many touches and new address spaces it has passed.
    done: (usize, usize),
    spaces: HashMap<u32, Owners>,
}

impl<'a> Playback<'a> {
    fn new(touches: &'a Touches, of_stack: &'a [Option<u32>]) -> Self {
        Self { touches, of_stack, done: (0, 0), spaces: HashMap::new() }
    }

    fn until(&mut self, end: u64) {
        loop {
            let touch = self.touches.all.get(self.done.0).filter(|touch| touch.time <= end);
            let next = touch.map_or(end, |touch| touch.time);
            match (self.touches.starts.get(self.done.1).filter(|start| start.0 <= next), touch) {
                (Some(&(_, pid, parent)), _) => {
                    let copy = parent.and_then(|parent| self.spaces.get(&parent)).cloned();
                    self.spaces.insert(pid, copy.unwrap_or_default());
                    self.done.1 += 1;
                }
                (None, Some(touch)) => {
                    let owner = self.of_stack[touch.stack as usize].unwrap_or(UNKNOWN);
                    self.spaces.entry(touch.pid).or_default().add(touch.address, owner);
                    self.done.0 += 1;
                }
                (None, None) => return,
            }
        }
    }
}

/// The owner of a touch whose stack shows none of the program's own code.
const UNKNOWN: u32 = u32::MAX;

/// Gives the makers whose memory is interleaved the name of the most common one, as "and others".
fn merge_interleaved(makers: &mut [Maker], spaces: &HashMap<u32, Owners>, regions: &[Region]) {
    let (mut counts, mut turns) = (vec![0; makers.len()], BTreeMap::<(usize, usize), usize>::new());
    for (region, space) in
        regions.iter().filter_map(|region| Some((region, spaces.get(&region.pid)?)))
    {
        let known = space.within(region.range).filter(|touch| touch.1 != UNKNOWN);
        let owners = Vec::from_iter(known.map(|touch| touch.1 as usize));
        owners.iter().for_each(|&owner| counts[owner] += 1);
        for pair in owners.windows(2).filter(|pair| pair[0] != pair[1]) {
            *turns.entry((pair[0].min(pair[1]), pair[0].max(pair[1]))).or_default() += 1;
        }
    }
    let mut leaders = Vec::from_iter(0..makers.len());
    let leader = |leaders: &[usize], of: usize| {
        std::iter::successors(Some(of), |&i| (leaders[i] != i).then(|| leaders[i]))
            .last()
            .unwrap_or(of)
    };
    for ((a, b), turns) in turns {
        if turns >= ALTERNATIONS.0
            && turns as f64 >= ALTERNATIONS.1 * counts[a].min(counts[b]) as f64
        {
            let mut both = [leader(&leaders, a), leader(&leaders, b)];
            both.sort_by_key(|&i| counts[i]);
            leaders[both[0]] = both[1];
        }
    }
    let function =
        |maker: &Maker| Vec::from_iter(maker.stack.iter().map(|frame| frame.function.clone()));
    let groups = Vec::from_iter((0..makers.len()).map(|i| (i, leader(&leaders, i))));
    for &(i, first) in &groups {
        makers[first].is_mixed |= function(&makers[i]) != function(&makers[first]);
    }
    groups.into_iter().for_each(|(i, first)| makers[i] = makers[first].clone());
}

fn maker(known: &Known, region: &Region, at: Address, toucher: Option<&Maker>) -> Maker {
    let by_mapping = region.maker();
    let mut maker = match (known.at(at), toucher) {
        _ if by_mapping.provider == Provider::Shared => by_mapping.clone(),
        (Some((_, name, provider)), _) => {
            let stack = toucher.map(|maker| maker.stack.clone()).unwrap_or_default();
            Maker { provider: *provider, name: name.clone(), stack, ..Maker::default() }
        }
        // Without stacks, nothing tells a library's memory from the runtime's.
        (None, None) => {
            Maker { provider: known.provider.unwrap_or(by_mapping.provider), ..by_mapping.clone() }
        }
        (None, Some(Maker { provider: Provider::Generated, .. }))
            if known.provider == Some(Provider::Jvm) =>
        {
            makers::heap_of(Provider::Jvm).unwrap_or_default()
        }
        (None, Some(toucher)) => toucher.clone(),
    };
    if maker.provider == Provider::Mapping {
        let allocator =
            known.provider.filter(|own| [Provider::Jemalloc, Provider::Mimalloc].contains(own));
        maker.provider = allocator
            .or((region.name == Name::Heap).then_some(Provider::Malloc))
            .unwrap_or_default();
    }
    Maker { program: by_mapping.program, ..maker }
}

/// Forgets the processes that have no regions and are no ancestors of one, since each fork copies its parent's touches.
fn keep_recorded(touches: &mut Touches, regions: &[Region]) {
    let mut needed = HashSet::<u32>::from_iter(regions.iter().map(|region| region.pid));
    for &(_, pid, parent) in touches.starts.iter().rev() {
        needed.extend(parent.filter(|_| needed.contains(&pid)));
    }
    touches.starts.retain(|start| needed.contains(&start.1));
    touches.all.retain(|touch| needed.contains(&touch.pid));
}

/// Lists the profile's allocations, and points its samples at them. Its times count from `began`, on the touches' clock.
pub fn name(profile: &mut Profile, mut touches: Touches, began: Duration, landmarks: &Landmarks) {
    touches.all.sort_by_key(|touch| touch.time);
    touches.starts.sort();
    keep_recorded(&mut touches, &profile.regions);
    let (mut makers, of_stack) = makers_of(&mut touches);
    let mut playback = Playback::new(&touches, &of_stack);
    let nothing = Known::default();
    let names_in = |region: &Region| landmarks.processes.get(&region.pid).unwrap_or(&nothing);
    // A variable is one allocation, whichever code touched its parts.
    let owner = |spaces: &HashMap<u32, Owners>, region: &Region, at: Address, is_a_start: bool| {
        let space = spaces.get(&region.pid)?;
        match names_in(region).at(at) {
            Some(&(range, _, Provider::Static)) => {
                space.at(range.start + range.size().scale(0.5), range)
            }
            Some(&(range, ..)) => space.at(at, range),
            None if is_a_start => space.from(at, region.range),
            None => space.at(at, region.range),
        }
    };
    let regions = profile.regions.iter().enumerate();
    let mut order = Vec::from_iter(regions.flat_map(|(r, region)| {
        region.samples.iter().enumerate().map(move |(s, sample)| (sample.time_us, r, s))
    }));
    order.sort_unstable();
    let mut touchers = HashMap::new();
    for (time_us, r, s) in order {
        playback.until(began.as_nanos() as u64 + 1000 * time_us);
        let (region, sample) = (&profile.regions[r], profile.regions[r].samples[s]);
        touchers.insert((r, s), owner(&playback.spaces, region, sample.address, sample.inexact));
    }
    playback.until(u64::MAX);
    merge_interleaved(&mut makers, &playback.spaces, &profile.regions);
    profile.name_memory(|r, region, at, sample| {
        let toucher = sample
            .map_or_else(|| owner(&playback.spaces, region, at, false), |s| touchers[&(r, s)]);
        maker(names_in(region), region, at, toucher.and_then(|i| makers.get(i as usize)))
    });
}
