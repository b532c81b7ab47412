//! The numbers of `plan`, held to what the lab then accepts.

use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::{
    bench::Bench,
    layouts::{Layout, even_layouts, layouts, spread_layouts},
    seeded,
};
use crate::{
    lab::kube::{Flavour, Write},
    model::{
        base::units::Bytes,
        plan::fitting::VmSize,
        views::planning::{Answer, Question},
    },
};

const FIRST: &str = "group-0";

fn settle(bench: &mut Bench) {
    bench.lab.settle();
    bench.read_pve();
}

/// Grows a group one VM at a time. Returns how many the lab made before it refused one, up to `most`.
fn accepted(bench: &mut Bench, group: &str, most: u32) -> u32 {
    for made in 0..most {
        let before = bench.lab.clone();
        bench.lab.grow(group, 1);
        bench.lab.settle();
        if !bench.lab.controllers.refused.is_empty() {
            bench.lab = before;
            return made;
        }
    }
    most
}

fn check_room(layout: &Layout, memory_gib: Option<u64>) -> Result<(), TestCaseError> {
    let mut bench = layout.bench();
    settle(&mut bench);
    let size = VmSize {
        memory: memory_gib.map(Bytes::gib),
        vcpus: None,
    };
    let answer = Answer::new(
        &bench.world,
        &Question {
            taken: Default::default(),
            size,
            without_host: None,
        },
    );
    let planned = answer.room.iter().find(|room| room.name == FIRST).unwrap().fits;

    if let Some(gib) = memory_gib {
        let spec = match layout.flavour {
            Flavour::Cappx => json!({"hardware": {"memory": gib * 1024}}),
            _ => json!({"memoryMiB": gib * 1024}),
        };
        let patch = json!({"spec": {"template": {"spec": spec}}});
        bench.lab.write(&Write::patch("proxmoxmachinetemplates", FIRST, patch));
    }
    let made = accepted(&mut bench, FIRST, planned + 1);
    // CAPPX's choice of host cannot be foreseen, so there the plan is a lower bound.
    let may_leave_room = layout.groups[0].is_spread && layout.flavour == Flavour::Cappx;
    prop_assert!(
        made == planned || (may_leave_room && made > planned),
        "planned {planned}, made {made}"
    );
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn as_many_fit_as_it_says_and_no_more(
        layout in prop_oneof![layouts(vec![1024, 2048, 4096]), spread_layouts(vec![1024, 2048, 4096])],
        memory_gib in select(vec![None, Some(2), Some(5)]),
    ) {
        check_room(&layout, memory_gib)?;
    }

    #[test]
    fn a_lost_hosts_workers_fit_where_it_says_and_the_stranded_fit_nowhere(layout in even_layouts(), size in 1..6u32) {
        let mut bench = layout.bench();
        settle(&mut bench);
        let workers = accepted(&mut bench, FIRST, size);
        settle(&mut bench);
        let question = Question { without_host: Some("pv1-1".into()), ..Question::default() };
        let loss = Answer::new(&bench.world, &question).losses.remove(0);
        prop_assert_eq!(loss.evacuation.workers, workers);
        let among_all = Answer::new(&bench.world, &Question::default()).losses.remove(0);
        prop_assert_eq!(&among_all.evacuation, &loss.evacuation);

        let others = Vec::from_iter((1..layout.hosts.len()).map(|index| (format!("group-{index}"), format!("pv1-{}", index + 1))));
        for (group, host) in &others {
            let planned = loss.evacuation.moved_to.get(host.as_str()).copied().unwrap_or(0);
            prop_assert_eq!(accepted(&mut bench, group, planned), planned);
        }
        prop_assert!(loss.fits || others.iter().all(|(group, _)| bench.would_refuse(group)), "{loss:?}");
    }
}
