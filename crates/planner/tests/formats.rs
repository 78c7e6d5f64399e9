use pagefit_planner::{Request, plan_profile};
use pagefit_types::plan::Plan;
use pagefit_types::profile::{ProcessId, Profile};
use pagefit_types::{Budget, Bytes, Percent, Tlb};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PROFILE: &[u8] = include_bytes!("../../pagefit/tests/data/profile-v1.json");
const PLAN: &[u8] = include_bytes!("../../pagefit/tests/data/plan-v1.json");

#[test]
fn saved_files_lose_nothing_when_read() {
    let value = |json: &[u8]| serde_json::from_slice::<serde_json::Value>(json).unwrap();
    assert_eq!(serde_json::to_value(Profile::from_json(PROFILE).unwrap()).unwrap(), value(PROFILE));
    assert_eq!(serde_json::to_value(Plan::from_json(PLAN).unwrap()).unwrap(), value(PLAN));
}

#[test]
fn a_plan_tells_its_own_process_from_another_with_that_pid() {
    let mut profile = Profile::from_json(PROFILE).unwrap();
    profile.regions.iter_mut().for_each(|region| region.instance = Some("first".into()));
    let (old, new) =
        (Plan::from_json(PLAN).unwrap(), plan_profile(&profile, &Request::for_tlb(Tlb::GENERIC)));
    for (plan, names_instance) in [(old, false), (new, true)] {
        let (pid, program) = (plan.regions[0].pid, &*plan.regions[0].program);
        let own = ProcessId { pid, program, instance: Some("first") };
        let is_for = |process| plan.is_for(process, |_| true);
        assert!(is_for(own));
        assert!(!is_for(ProcessId { program: "/bin/another", ..own }));
        assert_eq!(is_for(ProcessId { instance: Some("second"), ..own }), !names_instance);
    }
}

#[test]
fn sizes_and_percentages_are_read_as_people_write_them() {
    for text in ["2M", "2m", "2 MiB", "2MB", "2048k", "2097152"] {
        assert_eq!(text.parse(), Ok(Bytes::mib(2)));
    }
    for text in ["", "M", "-1", "2X", "1e3", "99999999999T"] {
        assert!(text.parse::<Bytes>().is_err(), "{text}");
    }
    assert_eq!("99.9".parse::<Percent>().unwrap().of(1000), 999);
    assert_eq!("25%".parse::<Budget>().unwrap().of(Bytes::mib(8)), Bytes::mib(2));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_file_cut_anywhere_is_refused(at in 0..PLAN.len() - 2) {
        prop_assert!(Plan::from_json(&PLAN[..at]).unwrap_err().to_string().contains("cut short"));
    }

    #[test]
    fn a_damaged_profile_is_refused_or_planned_soundly(changes in prop::collection::vec((0..1200usize, "[0-9a-f]"), 1..3)) {
        let mut json = PROFILE.to_vec();
        changes.iter().for_each(|(at, digit)| json[*at] = digit.as_bytes()[0]);
        if let Ok(profile) = Profile::from_json(&json) {
            let plan = plan_profile(&profile, &Request::for_tlb(Tlb::GENERIC));
            prop_assert!(Plan::from_json(&serde_json::to_vec(&plan).unwrap()).is_ok());
        }
    }
}
