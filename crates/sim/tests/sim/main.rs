mod closed_form;
mod formats;
mod naive;
mod overlays;
mod placement;

use pagefit_sim::{Event, Geometry, Kind, Model, PageMap, Report};
use pagefit_types::Tlb;
use proptest::prelude::*;

fn map(text: &str) -> PageMap {
    PageMap::read(text.as_bytes()).unwrap()
}

fn preset(name: &str) -> Geometry {
    Geometry::preset(Tlb::preset(name).unwrap())
}

fn load(address: u64) -> Event {
    Event::new(Kind::Load, address, 0)
}

fn run(
    geometry: &Geometry,
    own: &str,
    host: Option<&str>,
    events: impl IntoIterator<Item = Event>,
) -> Report {
    let mut model = Model::new(geometry, &map(own), host.map(map).as_ref());
    events.into_iter().for_each(|event| _ = model.step(event));
    model.report()
}

fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
