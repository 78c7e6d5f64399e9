//! Models address translation, from a program's address trace and its real page tables.
#![deny(unsafe_code)]

mod cache;
mod code;
mod geometry;
mod layout;
mod lines;
mod memory;
mod model;
mod page_map;
mod placement;
mod report;
mod schemes;
mod spot;
mod tlb;
mod trace;
mod walk;

pub use code::{Promoted, Touches};
pub use geometry::{Array, Geometry, GeometryError, Size};
pub use lines::{ListError, read_ranges};
pub use model::Model;
pub use page_map::{Contiguity, PageMap, Run};
pub use placement::{Placement, place};
pub use report::{Counts, Report, Scheme, Unmapped};
pub use spot::Predictions;
pub use trace::{Event, HEADER, Kind, TraceError, convert, read_batches, read_trace};
